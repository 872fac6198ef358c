"""What is checked of the weights before they are saved."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from glassrun._core.program import State
from glassrun._torch.digests import signatures
from glassrun._torch.distributed.processes import Processes
from glassrun._torch.modules import named_state
from glassrun._torch.shards import is_sharded, local_part
from glassrun._training.nonfinite import NonFiniteError
from glassrun._util.errors import log, warn


class Soundness:
    def __init__(self, model: nn.Module, tolerant: bool) -> None:
        self._tolerant = tolerant
        # Those that start so, such as a mask of -inf, are meant to be.
        self._meant = _not_finite(weights := named_state(model))
        self._shapes = _shapes(weights)

    def check(self, state: State, processes: Processes) -> list[str]:
        """Refuse weights that are not finite, or where that is tolerated, name a few."""
        weights = state.model
        self._warn_if_rebuilt(_shapes(weights))
        copied = {
            k: w for k, w in weights.items() if isinstance(w, nn.Parameter) and not is_sharded(w)
        }
        marks = signatures(list(copied.values())) if processes.size > 1 else []
        reports = processes.gather((_not_finite(weights) - self._meant, marks))
        columns = zip(copied, *(marks for _, marks in reports), strict=False)
        if apart := [name for name, *each in columns if len(set(each)) > 1]:
            warn(
                f"The processes hold different values of {apart[:3]}, and the first one's are "
                "saved. Hooks and update rules must change weights and rates alike on all."
            )
        spoiled = sorted(set().union(*(names for names, _ in reports)))[:5]
        told = f"After step {state.step} these weights are not finite: {spoiled}."
        if spoiled and not self._tolerant:
            raise NonFiniteError(
                f"{told} They are not saved, and earlier checkpoints are kept. An update or a hook "
                "overflowed: lower the learning rate, or set clip_norm."
            )
        if spoiled:
            log.warning(f"{told} They are saved, and marked as such.")
        return spoiled

    def _warn_if_rebuilt(self, shapes: dict[str, Any]) -> None:
        then, self._shapes = self._shapes, shapes
        resized = {k for k in then.keys() & shapes.keys() if then[k] not in (None, shapes[k])}
        if changed := sorted((then.keys() ^ shapes.keys()) | resized):
            warn(
                f"Training has added, removed or resized {changed[:5]}. The run is saved, but can "
                "be resumed or loaded only into a model that is built with them as they are now."
            )


def _shapes(weights: Mapping[str, Any]) -> dict[str, Any]:
    """None where there is no shape, or none yet."""
    return {
        name: one.shape if isinstance(one, Tensor) and not nn.parameter.is_lazy(one) else None
        for name, one in weights.items()
    }


def _not_finite(weights: Mapping[str, Any]) -> set[str]:
    floats = {
        name: local_part(one.detach())
        for name, one in weights.items()
        if isinstance(one, Tensor) and not nn.parameter.is_lazy(one)
        if one.layout is torch.strided and one.is_floating_point() and one.itemsize > 1
    }
    # A sum is quick and needs no memory. It may overflow by itself, so a suspect is then read.
    sums = {name: values.sum() for name, values in floats.items()}
    suspects = (name for name, total in sums.items() if not math.isfinite(total))
    return {name for name in suspects if not all(map(math.isfinite, floats[name].aminmax()))}
