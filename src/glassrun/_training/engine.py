"""Takes one step: from a state and a batch to the next state. It knows of no files or hooks."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from glassrun._core.batch import Batch
from glassrun._core.metrics import Mean
from glassrun._core.program import StepResult
from glassrun._core.snapshot import Snapshot
from glassrun._torch import private
from glassrun._torch.clock import clock
from glassrun._torch.seeding import seed_globals, step_seed
from glassrun._training.gradients import Gradients
from glassrun._training.state import TrainState
from glassrun._training.update import NotFinite, Passes, Settings, Update
from glassrun._util.errors import GlassrunError, warn


class StepNotFiniteError(Exception):
    """The step has been undone."""


@dataclass(kw_only=True)
class Engine:
    """A step is all or nothing: if any part of the rule fails, the parts before it are undone."""

    state: TrainState
    rule: Callable[[Update], Any] | None
    settings: Settings
    skip_nonfinite: bool
    seed: int

    def __post_init__(self) -> None:
        self.forward, self.device = self.settings.backward.forward, self.settings.backward.device
        self._trained: list[bool] = []

    def step(self, batch: Batch) -> StepResult:
        undo, passes = self._begin(self.settings, batch, deep=batch.skipped)
        try:
            self._run_rule(passes)
            if passes.last is None:
                raise GlassrunError("The update rule must call update.backward() in every step.")
            if self.state.number == 0 and self.state.is_whole:
                warn("The update rule did not call update.apply(), so no optimizer has moved.")
        except NotFinite as trouble:
            self._undo(undo, deep=batch.skipped)
            if not batch.skipped:
                self._skip(trouble)
            assert passes.last
            return self._finish(passes, [passes.last.gradients], applied=False)
        except BaseException:
            self._undo(undo)
            raise
        if batch.skipped:
            self._undo(undo, deep=True)
        return self._finish(passes, [*passes.applied.values()], applied=not batch.skipped)

    @contextmanager
    def rehearsal(
        self, batch: Batch, inspect: Callable[[Mean, Gradients], None]
    ) -> Iterator[Callable[[], None]]:
        """A function that runs the next step's rule without the compiler. Leaving undoes it."""
        backward = replace(self.settings.backward, inspect=inspect)
        undo, passes = self._begin(replace(self.settings, backward=backward), batch, deep=True)

        def run() -> None:
            with torch.compiler.set_stance("force_eager"), suppress(NotFinite):
                self._run_rule(passes)

        try:
            yield run
        finally:
            self._undo(undo, deep=True)

    def _run_rule(self, passes: Passes) -> None:
        if self.rule is None:
            passes.backward(passes.batch)
            passes.apply()
        else:
            self.rule(Update(passes))

    def _begin(self, settings: Settings, batch: Batch, deep: bool) -> tuple[Snapshot, Passes]:
        state = self.state
        undo = state.snapshot(deep or settings.custom)
        weights = list(undo.weights.values())
        for weight in weights if settings.custom else ():
            weight.grad = None
        if state.average is not None and undo.trained != self._trained:
            state.average.follow_thawed()
            self._trained = undo.trained
        if settings.backward.turns:
            settings.backward.turns.begin_step(undo)
        clock.set(state.number + 1)
        seed_globals(step_seed(self.seed, state.number), self.device)
        return undo, Passes(settings, state, batch, weights)

    def _undo(self, undo: Snapshot, deep: bool = False) -> None:
        self.forward.reshard()
        undo.restore()
        self.state.is_whole |= deep or self.settings.custom
        clock.set(self.state.number)

    def _skip(self, trouble: NotFinite) -> None:
        scale = self.state.scale
        if scale is not None and scale.value > 1 and math.isfinite(trouble.loss):
            scale.update(overflowed=True)  # float16 does this as a matter of course.
        elif self.skip_nonfinite:
            self.state.skipped += 1
        else:
            raise StepNotFiniteError

    def _finish(self, passes: Passes, gradients: list[Gradients], applied: bool) -> StepResult:
        state = self.state
        state.is_whole = False
        if applied and state.scale is not None:
            state.scale.update(overflowed=False)
        if applied and self.forward.processes.size > 1:
            # The first process's buffers are the ones that are saved.
            private.broadcast(list(state.model.buffers()))
        if applied and state.average is not None:
            state.average.update(state.number + 1)
        rates = state.optimizers.rates(state.number + 1)
        state.schedulers.after_step(applied=applied)
        state.number += 1
        state.is_whole = True
        clock.set(state.number)
        assert passes.first_loss
        loss, metrics = passes.first_loss.compute(), {"loss": passes.first_loss} | passes.metrics
        return StepResult(loss, _joint_norm(gradients), rates, applied, metrics)


def _joint_norm(parts: list[Gradients]) -> Tensor | float:
    """Before clipping, over each optimizer that moved."""
    if len(parts) == 1 and parts[0].checked_norm is not None:
        return parts[0].checked_norm
    norms = [gradients.norm() for gradients in parts] or [torch.zeros(())]
    return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))
