"""Tells whether a scheduler that has lost its place will give other rates.

Some will not: `ExponentialLR` needs only the present rate, which the optimizer's state has.
"""

import copy
import math
import warnings
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from glassrun._recording.resuming.readings import key_of

_HORIZON = 10_000


class _Unforeseeable(Exception):
    """It would run the user's code, which may have a state."""


def by_name(schedulers: Iterable[LRScheduler]) -> dict[str, LRScheduler]:
    """Of two alike, the one that is further, since a script may have replaced the other."""
    placed = [one for one in schedulers if isinstance(getattr(one, "last_epoch", None), int)]
    placed.sort(key=lambda one: one.last_epoch)
    return {f"{type(one).__name__} {key_of(one.optimizer)}": one for one in placed}


def numbers_of(scheduler: LRScheduler) -> dict[str, Any]:
    numbers = {name: one for name, one in vars(scheduler).items() if type(one) in (int, float)}
    # A function may add an offset to the scheduler's count, so only its result tells.
    if hasattr(scheduler, "lr_lambdas") and type(rate := scheduler.get_last_lr()[0]) is float:
        numbers["result"] = rate
    return numbers


def has_lost_its_place(
    scheduler: LRScheduler, had: dict[str, Any], first: dict[str, Any], has_varied: bool
) -> bool:
    """`had` and `first` are its numbers at the checkpoint, and at the recording's first step."""
    if scheduler.last_epoch >= had["last_epoch"]:
        return False
    if isinstance(scheduler, ReduceLROnPlateau):
        return True
    if "result" in had:
        result = numbers_of(scheduler).get("result")
        return result == first.get("result") and (has_varied or result != had["result"])
    try:
        with warnings.catch_warnings(action="ignore"):
            pairs = zip(_forecast(scheduler, {}), _forecast(scheduler, had), strict=False)
            return not all(math.isclose(now, then, rel_tol=1e-6) for now, then in pairs)
    except (_Unforeseeable, ValueError):  # `OneCycleLR` refuses to go past its end.
        return False


def _forecast(scheduler: LRScheduler, numbers: dict[str, Any]) -> Iterator[float]:
    groups = [
        {name: _copied(value, None) for name, value in group.items() if name != "params"}
        for group in scheduler.optimizer.param_groups
    ]
    optimizer = SimpleNamespace(param_groups=groups, step=None)
    twin = _copied(scheduler, optimizer)
    vars(twin).update(numbers)
    for _ in range(_HORIZON):
        twin.step()
        yield float(groups[0]["lr"])


def _copied(value: Any, optimizer: Any) -> Any:
    if isinstance(value, Optimizer):
        return optimizer
    if isinstance(value, list | tuple):
        return [_copied(one, optimizer) for one in value]
    if isinstance(value, LRScheduler) and type(value).__module__ == LRScheduler.__module__:
        twin = copy.copy(value)
        vars(twin).update({name: _copied(one, optimizer) for name, one in vars(value).items()})
        return twin
    if isinstance(value, LRScheduler) or callable(value):
        raise _Unforeseeable
    return value.tolist() if isinstance(value, Tensor) else value
