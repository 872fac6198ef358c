"""PyTorch's own learning-rate schedulers, as a part of the state."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from glassrun._runs.store import Monitor
from glassrun._torch.nested import cloned
from glassrun._training.optimizers import by_name
from glassrun._util.errors import GlassrunError, warn


class Schedulers:
    """Each moves once a step, but for `ReduceLROnPlateau`, which moves at each evaluation."""

    def __init__(self, built: Any, monitor: Monitor, is_evaluated: bool) -> None:
        self.all = [] if built is None else list(by_name(built).values())
        if not all(
            hasattr(one, k) for one in self.all for k in ("step", "state_dict", "optimizer")
        ):
            raise GlassrunError(
                f"`scheduler` must return a scheduler, or a list or dict of them, and returned "
                f"{built!r}. A function of the step goes in `schedule`."
            )
        self._on_plateau = [one for one in self.all if isinstance(one, ReduceLROnPlateau)]
        self._by_step = [one for one in self.all if one not in self._on_plateau]
        self._initial = cloned([one.state_dict() for one in self.all])
        self._groups = {id(one): len(one.optimizer.param_groups) for one in self._by_step}
        wanted = "max" if monitor.sign > 0 else "min"
        if self._on_plateau and not is_evaluated:
            raise GlassrunError(
                f"ReduceLROnPlateau follows {monitor.metric!r} of the hook {monitor.hook!r}, and "
                f'there is none. Add hooks={{"{monitor.hook}": every(500, evaluator)}}.'
            )
        if any(one.mode != wanted for one in self._on_plateau):
            raise GlassrunError(
                f"ReduceLROnPlateau follows {monitor.metric!r}, so it needs mode={wanted!r}. "
                "`monitor` chooses the metric."
            )

    def after_step(self, *, applied: bool) -> None:
        """They keep to the step's number, so they move after a skipped step too."""
        if self._by_step and not applied:
            with warnings.catch_warnings(action="ignore"):  # Of moving before the optimizer has.
                self.after_step(applied=True)
            return
        for scheduler in self._by_step:
            try:
                scheduler.step()
            except (ValueError, KeyError, IndexError) as error:
                if len(scheduler.optimizer.param_groups) == self._groups[id(scheduler)]:
                    raise
                raise GlassrunError(
                    f"{type(scheduler).__name__} cannot follow a parameter group that was added "
                    "later. Give the optimizer that group from the start, with its weights frozen."
                ) from error

    def after_evaluation(self, value: float) -> None:
        for scheduler in self._on_plateau:
            scheduler.step(value)

    def state_dict(self) -> dict[str, Any]:
        states = [one.state_dict() for one in self.all]
        return {"kinds": self._kinds(), "initial": self._initial, "states": states}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if saved["kinds"] != self._kinds():
            warn(
                f"The schedulers were {saved['kinds']} and are now {self._kinds()}. They start "
                "from their first step, and from the rates that the run has reached."
            )
            return
        sides = zip(self.all, saved["initial"], self._initial, saved["states"], strict=True)
        for scheduler, then, now, last in sides:
            if _lengths(then) != _lengths(now) and repr(last) != repr(then):
                warn(
                    f"{type(scheduler).__name__} has a new length, but PyTorch computes each rate "
                    "from the last, so a decay that had ended stays at its lowest rate. To "
                    "stretch one over more steps, use `schedule` in its place."
                )
            scheduler.load_state_dict(_merged(then, now, last))

    def start_from(self, initial: list[Any]) -> None:
        """Be as an earlier attempt built them. `initial` is from that attempt's `state_dict()`."""
        if len(initial) == len(self.all):
            for scheduler, then in zip(self.all, initial, strict=True):
                scheduler.load_state_dict(_merged(now := scheduler.state_dict(), then, now))
            self._initial = initial

    def _kinds(self) -> list[str]:
        return [type(one).__name__ for one in self.all]


def _lengths(state: Any) -> list[Any]:
    """Of the schedulers that decay to a floor, with those inside a sequence or a chain."""
    if not isinstance(state, dict):
        return []
    inner = map(_lengths, state.get("_schedulers", ()))
    return [state.get("T_max"), state.get("total_iters"), *inner]


def _merged(then: Any, now: Any, last: Any) -> Any:
    """The `last` state, with the settings that the user has changed between `then` and `now`."""
    sides = then, now, last
    if all(isinstance(side, dict) for side in sides) and then.keys() == now.keys():
        return {k: _merged(then[k], now[k], v) if k in now else v for k, v in last.items()}
    if all(isinstance(side, list) for side in sides) and len(then) == len(now) == len(last):
        return list(map(_merged, then, now, last))
    return last if repr(then) == repr(now) else now
