"""What a script changes between one update and the next forward pass.

Its scheduler, a moving average or a clamp act there. A rehearsal skips those lines, since they
also evaluate and save, and takes over their effects instead.
"""

from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from glassrun._recording.fingerprints import sum_on_device
from glassrun._recording.state.survey import Place, Survey, is_value
from glassrun._recording.state.variables import Baseline, Paths, Saved, is_same, mark_of
from glassrun._torch.nested import cloned


class Change(NamedTuple):
    place: Place
    saved: Saved
    before: Tensor | None  # Of a trained weight


class Gap(NamedTuple):
    changes: list[Change]
    cleared: list[Any]  # The optimizers whose state was thrown away

    def apply(self, baseline: Baseline) -> None:
        paths = Paths({})
        for (holder, key, *_), (how, value), before in self.changes:
            present = paths.parts(holder).get(key, ...)
            if isinstance(value, Tensor) and not value.isfinite().all():
                continue  # An experiment may have avoided that.
            if before is not None and present.shape == before.shape:
                own = present.detach()  # An experiment's weights are not the run's.
                own.copy_(torch.where(own == before, value, own + (value - before)))
            else:
                baseline.put(holder, key, present, (how, value))
        for optimizer in self.cleared:
            optimizer.state.clear()


class Before:
    """Made just after an update."""

    def __init__(self, found: Survey, baseline: Baseline) -> None:
        self._baseline, self._optimizers = (
            baseline,
            [one for one in found.optimizers.values() if one.state],
        )
        self._places: list[tuple[Place, Any]] = []
        seen: set[int] = set()
        for place in found.places.values():
            is_trained = isinstance(place.value, Tensor) and place.value.requires_grad
            if isinstance(place.holder, FrameType) or (
                is_trained and (place.value.grad_fn or id(place.value) in seen)
            ):
                continue
            seen.add(id(place.value))
            self._places.append((place, cloned(place.value) if is_trained else _mark(place.value)))

    def gap(self) -> Gap:
        paths, changes = Paths({}), []
        for place, before in self._places:
            now = paths.parts(place.holder).get(place.key, ...)
            if isinstance(before, Tensor):
                if now is place.value and not is_same(now, before):
                    changes.append(Change(place, ("", cloned(now)), before))
            elif (
                is_value(now) and not getattr(now, "requires_grad", False) and _differs(now, before)
            ):
                how, value = self._baseline.saved(now)
                changes.append(Change(place, (how, cloned(value)), None))
        return Gap(changes, [one for one in self._optimizers if not one.state])


def _mark(value: Any) -> Any:
    """Unlike the recorder, a replay may wait for the device."""
    is_away = isinstance(value, Tensor) and not value.is_cpu
    return float(sum_on_device([value])) if is_away else mark_of(value)


def _differs(value: Any, before: Any) -> bool:
    return bool((mark := _mark(value)) == -1 or mark != before)
