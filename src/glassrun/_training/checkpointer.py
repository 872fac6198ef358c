"""Saves a program's state in its run: as training goes on, at its end, and after trouble."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from glassrun._core.journal import sync_journal
from glassrun._core.journal_writer import JournalWriter
from glassrun._core.program import State
from glassrun._runs.building import Rebuildable
from glassrun._runs.checkpoints import CONFIG, PARTS
from glassrun._runs.retention import Earlier
from glassrun._runs.saver import Saver
from glassrun._runs.states import summary_of, trees_of
from glassrun._torch.distributed.processes import ALONE, Processes
from glassrun._torch.modules import named_state
from glassrun._training.left_out import LeftOut
from glassrun._training.program import TrainingProgram
from glassrun._training.reporting import Reporter
from glassrun._training.soundness import Soundness
from glassrun._util.errors import log
from glassrun._util.signals import Interrupted

_SECONDS_TO_MEET = 3.0


class Checkpointer:
    """The state that the program has when this is made counts as saved."""

    def __init__(
        self,
        program: TrainingProgram,
        reporter: Reporter,
        journal: JournalWriter,
        config: Mapping[str, Any],
    ) -> None:
        options, model = program.options, program.model
        self._program, self._reporter, self._journal = program, reporter, journal
        self._store, self._config = reporter.store, config
        self.earlier = Earlier(self._store.path, options.earlier_gb)
        self.saver = Saver(program.processes.aside, self._before_save, self.prune)
        rebuildable = Rebuildable(set(), []) if options.save_frozen else program.rebuildable
        self._left_out = LeftOut(model, rebuildable)
        self._soundness = Soundness(model, tolerant=options.nonfinite == "ignore")
        self._saved_at, self._is_uploading = program.progress(), False

    def prepare(self) -> None:
        """Call it once the optimizers have made their state."""
        trees = trees_of(self._without_left_out(self._program.state(ALONE)))
        self.saver.prepare({name: tree for name, tree in trees.items() if name != PARTS})

    def save_start(self) -> None:
        """A module that arrives built, or a stream's position, cannot be had again otherwise."""
        state = self._program.train_state
        tensors = [one for one in named_state(state.model).values() if isinstance(one, Tensor)]
        if any(map(nn.parameter.is_lazy, tensors)):
            return
        size = sum(one.numel() * one.itemsize for one in tensors)
        if size * (2 if state.average else 1) < self.earlier.most_bytes:
            self._save(self.earlier.path(0), self._program.processes.aside, None)
            self.saver.wait()

    def save(
        self, finished: Mapping[str, Any] | None = None, group: Processes | None = None
    ) -> None:
        """`finished` says why the run has ended, if it has."""
        self._store.confirm_restart()
        if finished or self._saved_at != self._program.progress():
            folder = self._store.checkpoints.path(self._program.number)
            self._save(folder, group or self._program.processes.aside, finished)

    def finish(self, group: Processes | None = None) -> None:
        """Wait until the last save is safe, in a bucket too. Raises if it is not."""
        group, mirror = group or self._program.processes.aside, self._store.mirror
        self._is_uploading = bool(mirror)
        self.saver.finish(group)
        if mirror:
            self._reporter.flush()
            group.on_first(mirror.finish)

    def is_busy(self) -> bool:
        return self.saver.is_busy() or self._is_uploading

    def prune(self) -> None:
        store, program = self._store, self._program
        store.prune(program.options.keep, program.stopping.monitor, self.earlier.adopt)
        self.earlier.thin(store.checkpoints.steps())
        if store.mirror:
            store.mirror.push_soon()

    @contextmanager
    def saving_after_trouble(self) -> Iterator[None]:
        """An error, or a signal that cuts an evaluation short, saves the last good step first."""
        try:
            yield
        except Interrupted:
            self.save()
            self.finish()
            raise self.interrupted() from None
        except (Exception, SystemExit):
            self._rescue()
            raise

    def interrupted(self) -> Interrupted:
        log.info(f"Stopped by a signal. Step {self._program.number} is saved: run again to go on.")
        return Interrupted()

    def _save(self, folder: Path, group: Processes, finished: Mapping[str, Any] | None) -> None:
        self.saver.wait()
        self._store.check_claim()
        self._journal.write()
        state = self._program.state(group)
        notes = {
            "finished": finished,
            "not_finite": self._soundness.check(state, group),
            "first_process_only": group.size < self._program.processes.size,
            **self._left_out.describe(group, self._store.path),
        }
        config = {CONFIG: json.dumps(self._config, indent=2).encode()}
        trees = trees_of(self._without_left_out(state))
        self.saver.save(folder, summary_of(state) | notes, trees, config)
        self._saved_at = self._program.progress()

    def _without_left_out(self, state: State) -> State:
        omitted = set(self._left_out.names())
        return replace(state, model={k: one for k, one in state.model.items() if k not in omitted})

    def _before_save(self) -> None:
        """No checkpoint is on the disk before its steps' curves and journal are."""
        self._reporter.flush()
        with suppress(OSError):
            sync_journal(self._store.path)

    def _rescue(self) -> None:
        """With the other processes if they have failed too, and otherwise alone, if that can be."""
        program, group = self._program, self._program.processes.aside
        # What fails at once is a mistake in the set-up, which a checkpoint would hold the run to.
        is_mistake = program.number == 1 and bool(program.hooks.pending)
        is_new = self._saved_at != program.progress() and not is_mistake
        can_save = is_new and program.train_state.is_whole
        try:
            self.saver.wait()
            if group.all_arrive(_SECONDS_TO_MEET):
                if set(group.gather((program.number, can_save))) == {(program.number, True)}:
                    self.save()
                self.finish()  # No process leaves before that, or a launcher ends them all.
            elif group.rank == 0:
                if can_save and self._has_whole_state():
                    self.save(group=ALONE)
                self.finish(ALONE)
        except Exception as error:  # The first error is the one to raise.
            log.warning(f"Step {program.number} could not be saved: {error}")
        else:
            if program.number in self._store.checkpoints.steps():
                log.info(f"Step {program.number} is saved.")

    def _has_whole_state(self) -> bool:
        """Not if the other processes have shards, or positions in streams of their own."""
        position = self._program.feed.state_after(self._program.number) or {}
        return not self._program.engine.forward.sharded and "digest" not in position
