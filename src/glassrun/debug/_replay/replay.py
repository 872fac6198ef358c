"""A program that can be put at any step of a run, and led on from there."""

import logging
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from glassrun._core.batch import Batch
from glassrun._core.journal import JOURNAL, Entries, read_journal
from glassrun._data.readers.reader import InputReader
from glassrun._runs.checkpoints import Checkpoint, Checkpoints, verified
from glassrun._runs.history import History
from glassrun._runs.retention import Earlier
from glassrun._runs.run import Run
from glassrun._runs.store import Store
from glassrun._torch.devices import pick_device
from glassrun._torch.distributed.processes import ALONE, Processes
from glassrun._torch.seeding import globals_preserved
from glassrun._training import config, restoring
from glassrun._training.program import Program, assemble
from glassrun._training.progress import Progress
from glassrun._training.recorder import hook_bits, row_of
from glassrun._training.reporting import Silent
from glassrun._training.skips import skipping
from glassrun._training.step import Step, restored_step
from glassrun._training.trainer import Trainer
from glassrun._util.errors import GlassrunError, GlassrunWarning, log, warn
from glassrun._util.files import DamagedFileError, StrPath
from glassrun.debug._replay.fidelity import WITHOUT_REPLAY, Fidelity
from glassrun.debug._replay.loan import Loan
from glassrun.debug._replay.past import take_past_rates, trainer_then
from glassrun.debug._replay.snapshot import write_snapshot
from glassrun.summary._step import current_step

Subject = Trainer | Run | StrPath
_STEPS_WORTH_A_BAR = 30


def store_of(run: Subject) -> Store:
    if not isinstance(run, Trainer | Run | str | os.PathLike):
        raise GlassrunError(f"Expected a Trainer or a Run, and got a {type(run).__name__}.")
    if isinstance(run, Run):
        return run._store
    return Store(run.run_dir if isinstance(run, Trainer) else run)


def can_rebuild(run: Subject) -> bool:
    return isinstance(run, Trainer) or "model" in store_of(run).read_config()


def trainer_of(run: Subject) -> Trainer:
    store = store_of(run)
    if not can_rebuild(run):
        raise GlassrunError(
            f"{store.location} was trained by a script, and a run directory holds no code. Give "
            "the command that script and its arguments, or in Python pass the Trainer."
        )
    return run if isinstance(run, Trainer) else Run(store.location).trainer()


def journal_of(store: Store) -> Entries:
    """An entry for every step that the run is known to have tried, the one that stopped it too."""
    store.read_config()  # It raises if there is no run.
    journal = read_journal(store.path, max(store.checkpoints.steps(), default=0))
    if any((store.path / "nonfinite").glob(f"{len(journal) + 1:08}*")):
        journal = read_journal(store.path, len(journal) + 1)
        journal["step"][-1], journal["factor"][-1] = len(journal), journal["factor"][-2:][0] or 1
    return journal


@dataclass
class Nowhere:
    """What hooks write in a replay is dropped."""

    run_dir: Path

    def writer(self, folder: str) -> Any:
        return Silent()

    def record(self, *results: Any) -> None:
        pass

    def record_monitored(self, *results: Any) -> None:
        pass


@contextmanager
def replaying(run: Subject, processes: Processes = ALONE) -> Iterator["Replay"]:
    """A replay of `run`. Whatever casts doubt on it is reported once, when the block ends."""
    trainer = trainer_of(run)
    with ExitStack() as cleanup:
        # Training has given its notices and warnings already.
        cleanup.enter_context(warnings.catch_warnings(action="ignore", category=GlassrunWarning))
        log.addFilter(quiet := lambda record: record.levelno > logging.INFO)
        cleanup.callback(log.removeFilter, quiet)
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        cleanup.callback(current_step.set, current_step.get())
        cleanup.enter_context(torch.enable_grad())
        cleanup.enter_context(globals_preserved(pick_device(trainer.device)))
        yield (replay := Replay(trainer, processes, cleanup))
    for note in replay.notes():
        if note == _FROM_0_1:
            log.info(note)
        else:
            warn(note)


class Replay:
    """`number` steps have been taken, and `program` is set up as it was for the next."""

    program: Program

    def __init__(self, trainer: Trainer, processes: Processes, cleanup: ExitStack) -> None:
        self.trainer, self.processes, self.store = trainer, processes, store_of(trainer)
        self.journal, self.history = journal_of(self.store), History.read(self.store.path)
        self.last, self.fidelity = len(self.journal), Fidelity()
        data = trainer.data
        self.has_position = isinstance(data, InputReader) or hasattr(data, "load_state_dict")
        if isinstance(data, Iterator) and not self.has_position:
            raise GlassrunError(
                f"The data, a {type(data).__name__}, can be read only once, so its batches cannot "
                "be replayed. Give the Trainer an InputReader, or an iterable that starts again "
                f"or has a state_dict. {WITHOUT_REPLAY}"
            )
        self._scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self._marks = Checkpoints(self._scratch / "marks")
        self._loan = Loan(trainer)
        cleanup.callback(self._loan.give_back)
        self._open = cleanup.enter_context(ExitStack())
        self._share: Batch | None = None
        self._compared: set[int] = set()
        self._on_course = False

    @property
    def number(self) -> int:
        return self.program.state.number

    def notes(self) -> list[str]:
        notes = [doubt] if (doubt := self.fidelity.doubt()) else []
        if unchecked := self.fidelity.unchecked:
            is_old = self.history.sitting_of(unchecked[0]) is None
            cut = (
                f"{self.store.path / JOURNAL} is cut or damaged, so steps {min(unchecked)} to "
                f"{max(unchecked)} cannot be verified. They were replayed all the same, under the "
                "present schedule."
            )
            notes.append(_FROM_0_1 if is_old else cut)
        return notes

    def check_step(self, step: object, first: int = 1) -> int:
        if isinstance(step, bool) or not hasattr(step, "__index__"):
            raise GlassrunError(f"A step is a whole number, and this is {step!r}.")
        if not first <= (number := int(step.__index__())) <= self.last:
            had = f"Choose one from {first} to {self.last}." if self.last else "It has taken none."
            had += _STILL_TRAINING * (number > self.last and self.store.has_trainer())
            raise GlassrunError(f"The run in {self.store.location} has no step {number}. {had}")
        return number

    def starts(self) -> dict[int, Path]:
        """The checkpoints that a replay can start from."""
        places = (self._marks, Earlier(self.store.path), self.store.checkpoints)
        return {step: place.path(step) for place in places for step in place.steps()}

    def seek(self, number: int) -> None:
        """Go to the state after that step and its hooks."""
        unusable: set[Path] = set()
        while True:
            usable = {k: v for k, v in self.starts().items() if k <= number and v not in unusable}
            start = max(usable, default=0)
            if self._on_course and start <= self.number <= number:
                break
            try:
                self._start_from(verified(usable[start]) if usable else None)
                break
            except (DamagedFileError, FileNotFoundError):  # A trainer may have just pruned it.
                if not usable:
                    raise
                unusable.add(usable[start])
        with ExitStack() as shown:
            progress = Progress(self.number, replace(self.program.stopping, steps=number))
            if is_far := number - self.number >= _STEPS_WORTH_A_BAR:
                shown.enter_context(progress)
            while self.number < number:
                step = self.advance()
                if is_far:
                    progress.show(step)

    def mark(self) -> None:
        """Make the present step quick to come back to."""
        if self.number not in self.starts():
            write_snapshot(self.program, self._marks.path(self.number), {})

    def stray(self) -> None:
        """What follows is no longer the run, until the next `seek`."""
        self._on_course = False

    def batch(self) -> Batch:
        """The next step's batch."""
        self._share = self._share or self.program.feed.batch(self.number + 1)
        if self._share is None:
            raise GlassrunError(
                f"The data ends before step {self.number + 1}, so it has changed. {WITHOUT_REPLAY}"
            )
        return self._share

    def peek(self) -> Step:
        """Take the next step and undo it, which leaves the model as it entered."""
        step = self._take(self.batch()._replace(skipped=True))
        self.stray()
        return step

    def advance(self, share: Batch | None = None) -> Step:
        """Take the next step, with its own batch or another, and run its hooks."""
        step, hooks = self._take(share or self.batch()), self.program.hooks
        if step.number <= self.last and (entry := self.journal[step.number - 1])["step"]:
            due = {name: entry["hooks"] & bit for name, bit in self._bits.items()}
            hooks.owed = [name for name in hooks.hooks if due.get(name, name in hooks.owed)]
        hooks.run_owed(step)
        if (sitting := self.history.sitting_of(step.number + 1)) is not self._sitting:
            if sitting and sitting.follows_an_end:
                hooks.run_at_end(step)
            # The run was saved and resumed here, so the replay is too.
            write_snapshot(self.program, folder := self._scratch / "between", {})
            on_course = self._on_course
            self._start_from(verified(folder))
            self._on_course = on_course
        return step

    def _take(self, share: Batch) -> Step:
        self._share = None
        current_step.set(self.number + 1)
        step = self.program.step(share)
        if self._on_course:
            self.fidelity.compare_step(row_of(step, self.program), self.journal)
        return step

    def _start_from(self, checkpoint: Checkpoint | None) -> None:
        self._on_course, self._share = False, None
        self._open.close()
        self._take_loan(checkpoint)
        number = checkpoint.state["step"] if checkpoint else 0
        self._sitting = sitting = self.history.sitting_of(number + 1)
        settings = sitting.settings if sitting else self.store.read_config()
        self._bits = hook_bits(settings["trainer"]["hooks"])
        if threads := settings.get("definition", {}).get("threads"):
            torch.set_num_threads(threads)
        options = trainer_then(self.trainer, sitting, self.store)
        self.program = program = assemble(
            options,
            self._open,
            processes=self.processes,
            device=pick_device(self.trainer.device),
            outlet=Nowhere(self._scratch),
            checkpoint=checkpoint,
        )
        if id(sitting) not in self._compared:
            self._compared.add(id(sitting))
            self.fidelity.compare_settings(settings, config.describe(options, program, settings))
        take_past_rates(program, sitting, self.journal)
        program.feed = skipping(program.feed, self.history.forks, self.processes)
        if checkpoint:
            self._restore(checkpoint, settings)
        self._on_course = True

    def _restore(self, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
        program, sitting = self.program, self._sitting
        last, share = restoring.restore(program, checkpoint, settings), None
        if not self.has_position:  # Such data started again with the sitting.
            after, position = (sitting.after, {"epoch": sitting.epoch}) if sitting else (0, {})
            program.feed.go_on_after(after, [position] * self.processes.size)
            for number in range(after + 1, self.number + 1):
                share = program.feed.batch(number)
        if last and program.hooks.owed and (share := share or program.feed.batch(self.number)):
            program.hooks.run_owed(restored_step(program.scene, share, last))

    def _take_loan(self, checkpoint: Checkpoint | None) -> None:
        self._loan.give_back()
        kept = {k: v for k, v in self.starts().items() if v.parent != self._marks.folder}
        if checkpoint is None and self._loan.trained_steps:
            raise GlassrunError(
                "The run kept no checkpoint from before that step, and the Trainer's module has "
                "been trained, so its first weights are gone. Give it a function that builds them."
                + (f" Steps from {min(kept) + 1} on can be replayed as it is." if kept else "")
            )
        if self._loan.model is not None and kept:
            self._loan.untrain(*(verified(kept[pick(kept)], only=()) for pick in (min, max)))


_STILL_TRAINING = (
    " It is training, and its latest steps are not written yet. Try again in a moment, or after "
    "the loop over iterate()."
)
_FROM_0_1 = (
    "These steps were taken before glassrun kept a journal, so the replay cannot be verified. It "
    "uses the run's latest settings."
)
