"""PyTorch's own learning-rate schedulers, as a part of the state."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from glassrun._runs.store import Monitor
from glassrun._torch.nested import cloned
from glassrun._training.optimizers import Optimizers, by_name
from glassrun._util.errors import GlassrunError, warn

_LENGTHS = ("T_max", "total_iters", "total_steps", "_milestones")


class Schedulers:
    """Each moves once a step, but for `ReduceLROnPlateau`, which moves at each evaluation."""

    def __init__(
        self, built: Any, optimizers: Optimizers, monitor: Monitor, is_evaluated: bool
    ) -> None:
        self._optimizers = optimizers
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
                "`monitor` chooses the metric, and min: or max: before its name the direction."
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
        """Call it once the optimizers are loaded, since a new length gives them other rates."""
        if saved["kinds"] != self._kinds():
            warn(
                f"The schedulers were {saved['kinds']} and are now {self._kinds()}. They start "
                "from their first step, and from the rates that the run has reached."
            )
            return
        resized = {}
        sides = zip(self.all, saved["initial"], self._initial, saved["states"], strict=True)
        for scheduler, then, now, last in sides:
            scheduler.load_state_dict(_merged(then, now, last))
            if _lengths(then) != _lengths(now):
                resized[scheduler.optimizer] = _position(last) - _position(then)
        for optimizer, steps in resized.items():
            self._run_again(optimizer, steps)

    def _run_again(self, optimizer: Any, steps: int) -> None:
        """PyTorch computes each rate from the last, so a new curve is followed from its start."""
        own = [one for one in self._by_step if one.optimizer is optimizer]
        for scheduler in own:
            scheduler.load_state_dict(cloned(self._initial[self.all.index(scheduler)]))
        first_rates = {
            id(group): first.get("lr")
            for one, initial in zip(self._optimizers.all, self._optimizers.initial, strict=True)
            for group, first in zip(one.param_groups, initial, strict=False)
        }
        groups = optimizer.param_groups
        # A group that training added has no curve from the start, and keeps its rate.
        optimizer.param_groups = [group for group in groups if id(group) in first_rates]
        for group in optimizer.param_groups:
            rate, first = group["lr"], first_rates[id(group)]
            group["lr"] = rate.new_tensor(first) if isinstance(rate, Tensor) else first
        with warnings.catch_warnings(action="ignore"):  # Of moving before the optimizer has.
            for scheduler in own * steps:
                scheduler.step()
        optimizer.param_groups = groups

    def start_from(self, initial: list[Any]) -> None:
        """Be as an earlier attempt built them. `initial` is from that attempt's `state_dict()`."""
        if len(initial) == len(self.all):
            for scheduler, then in zip(self.all, initial, strict=True):
                scheduler.load_state_dict(_merged(now := scheduler.state_dict(), then, now))
            self._initial = initial

    def _kinds(self) -> list[str]:
        return [type(one).__name__ for one in self.all]


def _lengths(state: Any) -> list[Any]:
    """A scheduler's own, and those inside a sequence or a chain."""
    if not isinstance(state, dict):
        return []
    return [*map(state.get, _LENGTHS), *map(_lengths, state.get("_schedulers", ()))]


def _position(state: Mapping[str, Any]) -> int:
    """A chain keeps no count of its own."""
    inner = map(_position, state.get("_schedulers", ()))
    return int(state["last_epoch"]) if "last_epoch" in state else next(inner, 0)


def _merged(then: Any, now: Any, last: Any) -> Any:
    """The `last` state, with the settings that the user has changed between `then` and `now`."""
    sides = then, now, last
    if all(isinstance(side, dict) for side in sides) and then.keys() == now.keys():
        return {k: _merged(then[k], now[k], v) if k in now else v for k, v in last.items()}
    if all(isinstance(side, list) for side in sides) and len(then) == len(now) == len(last):
        return list(map(_merged, then, now, last))
    return last if repr(then) == repr(now) else now
