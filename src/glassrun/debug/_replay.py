"""Puts a program at any step of its run, and holds each step that it takes against the journal."""

import logging
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeAlias

import numpy as np
import torch

import glassrun
from glassrun._core.batch import Batch
from glassrun._core.journal import JOURNAL, Entries, entries_of
from glassrun._core.program import Hosted, Program, StepResult, Taken
from glassrun._core.snapshot import Snapshot
from glassrun._runs.checkpoints import Checkpoints, verified
from glassrun._runs.differences import DATA_DIGESTS
from glassrun._runs.history import History
from glassrun._runs.past import WITHOUT_REPLAY, all_checkpoints, journal_of
from glassrun._runs.recorded import is_recording
from glassrun._runs.run import Run, run_store
from glassrun._runs.states import read_state, write_state
from glassrun._runs.store import Store
from glassrun._torch.seeding import globals_preserved
from glassrun._util.errors import GlassrunError, GlassrunWarning, log, warn
from glassrun._util.files import DamagedFileError, StrPath
from glassrun._util.progress import Progress
from glassrun.debug._fidelity import Fidelity

Subject: TypeAlias = "glassrun.Trainer | Program | Hosted | Run | StrPath"
_STEPS_WORTH_A_BAR = 30


def store_of(run: Subject) -> Store:
    if isinstance(run, Run):
        return run_store(run)
    if isinstance(run, str | os.PathLike):
        return Store(run)
    if not isinstance(run, Program | Hosted | glassrun.Trainer):
        raise GlassrunError(f"Expected a Trainer or a Run, and got a {type(run).__name__}.")
    return Store(run.run_dir)


def can_rebuild(run: Subject) -> bool:
    return (
        isinstance(run, Program | Hosted | glassrun.Trainer)
        or "model" in store_of(run).read_config()
    )


def trainer_of(run: Subject) -> "glassrun.Trainer":
    if isinstance(run, glassrun.Trainer):
        return run
    if is_recording(config := (store := store_of(run)).read_config()):
        raise GlassrunError(
            f"{store.location} is the recording of a script, and a run directory holds no code. "
            "Ask about it with a command, and give that the script and its arguments."
        )
    if "model" not in config:
        raise GlassrunError(
            f"{store.location} was trained by a script, and a run directory holds no code. Give "
            "the command that script and its arguments, or in Python pass the Trainer."
        )
    return Run(store.location).trainer()


@contextmanager
def replaying(run: Subject, together: bool = False, quietly: bool = False) -> Iterator["Replay"]:
    """A replay of `run`, which gives the user's objects back as they were.

    With `together`, all the processes of a launch take part. When the block ends, the replay has
    its `notes`, and has reported them, unless it is to do so `quietly`.
    """
    program = run if isinstance(run, Program) else trainer_of(run)._replay_program(together)
    with ExitStack() as cleanup:
        # Training has given its notices and warnings already.
        cleanup.enter_context(warnings.catch_warnings(action="ignore", category=GlassrunWarning))
        log.addFilter(quiet := lambda record: record.levelno > logging.INFO)
        cleanup.callback(log.removeFilter, quiet)
        cleanup.enter_context(torch.enable_grad())
        cleanup.enter_context(globals_preserved(program.device))
        original = cleanup.enter_context(Snapshot())
        original.add_reachable(program.objects())
        modules = [one for one in original.objects if isinstance(one, torch.nn.Module)]
        for module in modules:  # A checkpoint overwrites frozen weights too.
            original.before_writes_to([*module.parameters(False), *module.buffers(False)])
        cleanup.enter_context(program.opened(original))
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        yield (replay := Replay(program, original, Store(program.run_dir), scratch))
        remarks, doubts = replay.judge()
    replay.notes = doubts + remarks
    for doubt in () if quietly else doubts:
        warn(doubt)
    for remark in () if quietly else remarks:
        log.info(remark)


def checked_step(store: Store, last: int, step: object, first: int = 1) -> int:
    if isinstance(step, bool) or not hasattr(step, "__index__"):
        raise GlassrunError(f"A step is a whole number, and this is {step!r}.")
    if not first <= (number := int(step.__index__())) <= last:
        had = f"Choose one from {first} to {last}." if last else "It has taken none."
        if number > last and store.has_trainer():
            had += (
                " It is training, and its latest steps are not written yet. Try again in a "
                "moment, or after the loop over iterate()."
            )
        raise GlassrunError(f"The run in {store.location} has no step {number}. {had}")
    return number


class Replay:
    """`number` steps have been taken, and `program` is as it was before the next."""

    def __init__(self, program: Program, original: Snapshot, store: Store, scratch: Path) -> None:
        self.program, self.original, self.store = program, original, store
        self.journal, self.history = journal_of(store), History.read(store.path)
        self.last, self.fidelity = len(self.journal), Fidelity(self.journal)
        self.number, self.notes = 0, list[str]()
        self._marks, self._origins_of_marks = Checkpoints(scratch), dict[int, int]()
        self._batch: Batch | None = None
        self.remarks: set[str] = set()  # A tool's own, for the notes
        # The checkpoint from which it follows the run, or None if it has taken another course.
        self.origin: int | None = None

    def check_step(self, step: object, first: int = 1) -> int:
        return checked_step(self.store, self.last, step, first)

    def seek(self, number: int) -> None:
        """Go to the state after that step and its hooks."""
        marks = {step: self._marks.path(step) for step in self._origins_of_marks}
        starts = {k: v for k, v in (marks | all_checkpoints(self.store)).items() if k <= number}
        if self.origin is None or not max(starts, default=0) <= self.number <= number:
            self._start_from_newest(starts)
        if self.number < number and (taken := self.program.follow(number)) is not None:
            self.note(taken)
            self.number, self._batch, self.origin = number, None, number
        with ExitStack() as shown:
            is_far = number - self.number >= _STEPS_WORTH_A_BAR
            progress = shown.enter_context(Progress(self.number, number)) if is_far else None
            while self.number < number:
                result = self.advance()
                if progress:
                    progress.show(self.number, result.loss)

    def note(self, taken: list[Taken]) -> None:
        """Steps that the program took by itself. All before the first of them were exact."""
        for one in taken:
            self.fidelity.add(entry_of(one.number, one.result), taken[0].number - 1)

    def mark(self) -> None:
        """Make the present step quick to come back to."""
        known = all_checkpoints(self.store).keys() | self._origins_of_marks
        if self.origin is not None and self.number not in known:
            write_state(self._marks.path(self.number), self.program.state())
            self._origins_of_marks[self.number] = self.origin

    def unmark(self, number: int) -> None:
        if self._origins_of_marks.pop(number, None) is not None:
            shutil.rmtree(self._marks.path(number))

    def diverge(self) -> None:
        """What follows is an experiment and not the run, until the next `seek`."""
        self.origin = None

    def batch(self) -> Batch:
        """The next step's."""
        self._batch = self._batch or self.program.batch(self.number + 1)
        if self._batch is None:
            raise GlassrunError(
                f"The data ends before step {self.number + 1}, so it has changed. {WITHOUT_REPLAY}"
            )
        return self._batch

    def peek(self) -> StepResult:
        """Take the next step for its figures, and leave the model as it entered."""
        batch = self.batch()._replace(skipped=True)
        with Snapshot.of_forward_pass(self.program.model):
            result = self.update(batch)
        self.diverge()
        return result

    def advance(self, batch: Batch | None = None) -> StepResult:
        """Take the next step, with its own batch or another, and whatever follows it."""
        result = self.update(batch or self.batch())
        self.program.between_steps()
        return result

    def update(self, batch: Batch) -> StepResult:
        result = self.program.step(batch)
        self.number, self._batch = self.number + 1, None
        if self.origin is not None:
            self.fidelity.add(entry_of(self.number, result), self.origin)
        return result

    def judge(self) -> tuple[list[str], list[str]]:
        """Remarks on the replay, and what casts doubt on it. This may take the steps again."""
        remarks, doubts = sorted(self.remarks), list[str]()
        fidelity, changed = self.fidelity, self.program.changes()
        if fidelity.has_parted and (rounding := fidelity.rounding(self._with_other_rounding)):
            remarks.append(rounding)
        elif fidelity.has_parted:
            doubts.append(
                f"{fidelity.difference(changed)} What follows describes the replay. The weights "
                "are still the run's own at a step that directly follows a checkpoint."
            )
        if not fidelity.has_parted:
            doubts += self.program.doubts()
        if not doubts and any(name.startswith(DATA_DIGESTS) for name in changed):
            doubts.append(
                "The data holds other rows than it did in training, so other steps may not replay "
                "as they ran. Give the run the data that it had, to be sure."
            )
        if fidelity.unchecked and self.history.attempt_of(fidelity.unchecked[0]) is None:
            remarks.append(
                "These steps were taken before glassrun kept a journal, so the replay cannot be "
                "verified. It uses the run's latest settings."
            )
        elif unchecked := fidelity.unchecked:
            doubts.append(
                f"{self.store.path / JOURNAL} is cut or damaged, so steps {min(unchecked)} to "
                f"{max(unchecked)} cannot be verified. They were replayed all the same, under the "
                "present schedule."
            )
        return remarks, doubts

    def _start_from_newest(self, starts: dict[int, Path]) -> None:
        self.origin, self._batch = None, None
        for step in sorted(starts, reverse=True):
            try:
                state = read_state(verified(starts[step]))
            except (DamagedFileError, FileNotFoundError):  # A trainer may have just pruned it.
                continue
            self.program.restore(state)
            self.number, self.origin = step, self._origins_of_marks.get(step, step)
            return
        self.program.restart()
        self.number = self.origin = 0

    def _with_other_rounding(self, after: int, last: int) -> Entries:
        self.diverge()
        self.seek(after)
        self.diverge()
        has_halves = self.program.setup.precision in ("bfloat16", "float16", "tf32")
        last_bit, generator = 2.0 ** (-11 if has_halves else -23), torch.Generator().manual_seed(0)
        for weight in (one for one in self.program.model.parameters() if one.requires_grad):
            signs = torch.randint(2, weight.shape, generator=generator) * 2 - 1
            weight.detach().mul_((1 + last_bit * signs).to(weight))
        return np.array([entry_of(n, self.advance()) for n in range(after + 1, last + 1)])


def entry_of(number: int, result: StepResult) -> Entries:
    figures = map(float, (result.loss, result.gradient_norm, result.rates[0]))
    entry: Entries = entries_of([(number, *figures, 1, 0, result.applied)])[0]
    return entry
