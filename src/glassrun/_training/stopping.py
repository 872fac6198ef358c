"""The reasons for training to end, and the state behind them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from glassrun._runs.directory import Monitor
from glassrun._training.hooks import Step
from glassrun._util.errors import unknown_name

TOLERANCE_WINDOW = 50

# Processes agree on an ending by its position here, and 0 is none.
ENDINGS = (
    "",
    "the time is up",
    "it was asked to stop",
    "the loss has settled",
    "the monitored metric has stopped improving",
    "the data has run out",
    "all steps are done",
)
_NONE, _TIME, _ASKED, _SETTLED, _PATIENCE, DATA_RAN_OUT, _STEPS = range(len(ENDINGS))


@dataclass
class _State:
    best_merit: float = -math.inf
    evaluations_since_best: int = 0
    window_total: float = 0.0
    last_window_mean: float = math.inf


@dataclass(kw_only=True)
class Stopping:
    steps: int | None
    seconds: float | None
    tolerance: float | None
    patience: int | None
    monitor: Monitor
    state: _State = field(default_factory=_State)

    def is_new_best(self, hook: str, results: object) -> bool:
        """Take in what a hook returned."""
        if hook != self.monitor.hook or not isinstance(results, Mapping):
            return False
        if self.monitor.metric not in results:
            raise unknown_name(f"metric to monitor in {hook!r}:", self.monitor.metric, results)
        state, merit = self.state, self.monitor.merit(results)
        improved = merit > state.best_merit
        state.best_merit = max(merit, state.best_merit)
        state.evaluations_since_best = 0 if improved else state.evaluations_since_best + 1
        return improved

    def ending(self, step: Step, seconds: float) -> int:
        settled = self.tolerance is not None and self._loss_change(step) < self.tolerance
        if self.steps is not None and step.number >= self.steps:
            return _STEPS
        if self.patience is not None and self.state.evaluations_since_best >= self.patience:
            return _PATIENCE
        if settled or step._stopped:
            return _SETTLED if settled else _ASKED
        return _TIME if self.seconds is not None and seconds >= self.seconds else _NONE

    def limits(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("steps", "seconds", "tolerance", "patience")}

    def _loss_change(self, step: Step) -> float:
        """Between the means of two windows, since one batch's loss is mostly noise."""
        state = self.state
        state.window_total += step.metrics["loss"]
        if step.number % TOLERANCE_WINDOW:
            return math.inf
        mean, before = state.window_total / TOLERANCE_WINDOW, state.last_window_mean
        state.window_total, state.last_window_mean = 0.0, mean
        return abs(mean - before)
