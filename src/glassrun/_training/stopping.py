"""The reasons for training to end, and the state behind them."""

import math
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, SupportsFloat

from glassrun._runs.store import Monitor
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
_NONE, _TIME, _ASKED, _SETTLED, _PATIENCE, _DATA_RAN_OUT, _STEPS = range(len(ENDINGS))


@dataclass
class _State:
    best_merit: float = -math.inf
    best_step: int = 0
    evaluations_since_best: int = 0
    window_total: float = 0.0
    last_window_mean: float = math.inf
    settled: bool = False
    asked: bool = False
    ran_out: bool = False


@dataclass(kw_only=True)
class Stopping:
    steps: int | None
    seconds: float | None
    tolerance: float | None
    patience: int | None
    monitor: Monitor
    state: _State = field(default_factory=_State)

    def __post_init__(self) -> None:
        self.start_clock(0.0)

    def start_clock(self, earlier_seconds: float) -> None:
        self._started = time.monotonic() - earlier_seconds

    @property
    def elapsed(self) -> float:
        """Time spent training, over all attempts."""
        return time.monotonic() - self._started

    def note_loss(self, number: int, loss: SupportsFloat) -> None:
        """Two windows are compared, since one batch's loss is mostly noise."""
        if self.tolerance is None:
            return
        state = self.state
        state.window_total += float(loss)
        if number % TOLERANCE_WINDOW == 0:
            mean, before = state.window_total / TOLERANCE_WINDOW, state.last_window_mean
            state.window_total, state.last_window_mean = 0.0, mean
            state.settled = abs(mean - before) < self.tolerance

    def note_results(self, number: int, results: Mapping[str, Any]) -> None:
        """Take in what the monitored hook returned."""
        if self.monitor.metric not in results:
            what = f"metric to monitor in {self.monitor.hook!r}:"
            raise unknown_name(what, self.monitor.metric, results)
        state, merit = self.state, self.monitor.merit(results)
        state.evaluations_since_best += 1
        if merit > state.best_merit:
            state.best_merit, state.best_step, state.evaluations_since_best = merit, number, 0

    def ending(self, number: int) -> int:
        state = self.state
        if self.steps is not None and number >= self.steps:
            return _STEPS
        if state.ran_out:
            return _DATA_RAN_OUT
        if self.patience is not None and state.evaluations_since_best >= self.patience:
            return _PATIENCE
        if state.settled or state.asked:
            return _SETTLED if state.settled else _ASKED
        return _TIME if self.seconds is not None and self.elapsed >= self.seconds else _NONE

    def exhausted(self, number: int) -> str:
        """The limit to raise, for a run that has ended to go on."""
        return {_TIME: "seconds", _PATIENCE: "patience"}.get(self.ending(number), "steps")

    def limits(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("steps", "seconds", "tolerance", "patience")}

    def reopen(self) -> None:
        """Forget why the run ended, now that its limits have changed."""
        self.state = replace(self.state, settled=False, asked=False, ran_out=False)

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": asdict(self.monitor), "state": asdict(self.state)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.state = _State(**saved["state"])
        if saved["monitor"] != asdict(self.monitor):
            self.state = replace(self.state, best_merit=-math.inf, evaluations_since_best=0)
