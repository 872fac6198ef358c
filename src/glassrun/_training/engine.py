"""Takes one step: from a state and a batch to the next state. It knows of no files or hooks."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from glassrun._core.batch import Batch
from glassrun._core.metrics import Mean
from glassrun._core.snapshot import Snapshot
from glassrun._torch import private
from glassrun._torch.clock import clock
from glassrun._torch.seeding import seed_globals, step_seed
from glassrun._training.gradients import Gradients
from glassrun._training.state import State
from glassrun._training.update import NotFinite, Settings, Update
from glassrun._util.errors import GlassrunError, warn


class Outcome(NamedTuple):
    metrics: dict[str, Mean]
    rates: list[Any]
    gradient_norm: Callable[[], Tensor | float]  # Before clipping, over each optimizer that moved.
    applied: bool


class StepNotFiniteError(Exception):
    """The step has been undone."""


@dataclass(kw_only=True)
class Engine:
    """A step is all or nothing: if any part of the rule fails, the parts before it are undone."""

    state: State
    rule: Callable[[Update], Any]
    settings: Settings
    skip_nonfinite: bool
    seed: int

    def __post_init__(self) -> None:
        self.forward, self.device = self.settings.backward.forward, self.settings.backward.device
        self._trained: list[bool] = []

    def step(self, share: Batch) -> Outcome:
        undo, update = self._begin(self.settings, share, deep=share.skipped)
        try:
            self.rule(update)
            if update._first_loss is None:
                raise GlassrunError("The update rule must call update.backward() in every step.")
            if update.number == 1 and self.state.is_whole:
                warn("The update rule did not call update.apply(), so no optimizer has moved.")
        except NotFinite as trouble:
            self._undo(undo, deep=share.skipped)
            if not share.skipped:
                self._pass_over(trouble)
            return self._finish(update, applied=False, ran_through=False)
        except BaseException:
            self._undo(undo)
            raise
        if share.skipped:
            self._undo(undo, deep=True)
        return self._finish(update, applied=not share.skipped, ran_through=True)

    @contextmanager
    def rehearsal(
        self, share: Batch, inspect: Callable[[Mean, Gradients], None] | None = None
    ) -> Iterator[Callable[[], None]]:
        """A function that runs the next step's rule without the compiler. Leaving undoes it."""
        backward = replace(self.settings.backward, inspect=inspect)
        undo, update = self._begin(replace(self.settings, backward=backward), share, deep=True)

        def run() -> None:
            with torch.compiler.set_stance("force_eager"), suppress(NotFinite):
                self.rule(update)

        try:
            yield run
        finally:
            self._undo(undo, deep=True)

    def _begin(
        self, settings: Settings, share: Batch, deep: bool = False
    ) -> tuple[Snapshot, Update]:
        state = self.state
        undo = state.snapshot(deep or settings.custom)
        weights = list(undo.weights.values())
        for weight in weights if settings.custom else ():
            weight.grad = None
        if state.average is not None and undo.trained != self._trained:
            state.average.follow_thawed()
            self._trained = undo.trained
        clock.set(state.number + 1)
        seed_globals(step_seed(self.seed, state.number), self.device)
        return undo, Update(settings, state, share, weights)

    def _undo(self, undo: Snapshot, deep: bool = False) -> None:
        self.forward.reshard()
        undo.restore()
        self.state.is_whole |= deep or self.settings.custom
        clock.set(self.state.number)

    def _pass_over(self, trouble: NotFinite) -> None:
        scale = self.state.scale
        if scale is not None and scale.value > 1 and math.isfinite(trouble.loss):
            scale.update(overflowed=True)  # float16 does this as a matter of course.
        elif self.skip_nonfinite:
            self.state.skipped += 1
        else:
            raise StepNotFiniteError

    def _finish(self, update: Update, applied: bool, ran_through: bool) -> Outcome:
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
        assert update._first_loss and update._last
        gradients = [*update._applied.values()] if ran_through else [update._last[3]]
        for part in gradients:
            part.release()
        norm = functools.partial(_joint_norm, gradients)
        return Outcome({"loss": update._first_loss} | update._metrics, rates, norm, applied)


def _joint_norm(parts: list[Gradients]) -> Tensor | float:
    if len(parts) == 1 and parts[0].checked_norm is not None:
        return parts[0].checked_norm
    norms = [gradients.norm() for gradients in parts] or [torch.zeros(())]
    return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))
