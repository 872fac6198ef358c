"""The exponential moving average of a model's weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from glassrun._torch import private
from glassrun._torch.modules import named_state
from glassrun._torch.shards import local_part


def share_in_average(decay: float, number: int) -> float:
    """A short memory at first lets the average forget the initial weights."""
    return 1 - min(decay, number / (9 + number))


class MovingAverage:
    """Follows the floating-point buffers, and each weight from the step at which it first trains.

    It is kept in float32 at least, since in bfloat16 a small move rounds to none.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model, self.decay = model, decay
        self.weights: dict[str, Tensor] = {}
        self._in_place = False
        self._has_lazy = True
        self.follow_thawed()

    def follow_thawed(self) -> None:
        for name, one in self._live().items():
            frozen = isinstance(one, nn.Parameter) and not one.requires_grad
            if name not in self.weights and not frozen:
                self.weights[name] = _wide(one.detach(), copy=True)
        self._has_lazy = any(map(nn.parameter.is_lazy, named_state(self.model).values()))

    def update(self, number: int) -> None:
        if self._has_lazy:
            self.follow_thawed()
        share = share_in_average(self.decay, number)
        averages, live = self._pairs()
        pairs = list(zip(averages, live, strict=True))
        alike = [pair for pair in pairs if pair[0].dtype == pair[1].dtype]
        private.foreach_lerp_([a for a, _ in alike], [w for _, w in alike], share)
        for average, weight in pairs:
            if average.dtype != weight.dtype:
                average.lerp_(_wide(weight), share)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Put the averages in the model for a block."""
        if self._in_place:
            yield
            return
        averages, live = self._pairs()
        held = [weight.clone() for weight in live]
        self._in_place = True
        try:
            _overwrite(live, averages)
            yield
        finally:
            self._in_place = False
            _overwrite(self._pairs()[1], held)

    def state_dict(self) -> dict[str, Tensor]:
        """The averages under every name of the model's, tied weights' second names included."""
        first_names = {id(one): name for name, one in self._live().items()}
        state = named_state(self.model).items()
        names = {name: first_names.get(id(one)) for name, one in state}
        return {name: self.weights[first] for name, first in names.items() if first in self.weights}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name, one in self._live().items():
            if name in saved:
                self.weights[name] = _wide(one.detach(), copy=True).copy_(saved[name])

    def _live(self) -> dict[str, Tensor]:
        unique: dict[int, tuple[str, Tensor]] = {}
        for name, one in named_state(self.model).items():
            if (
                isinstance(one, Tensor)
                and one.is_floating_point()
                and not nn.parameter.is_lazy(one)
            ):
                unique.setdefault(id(one), (name, one))
        return dict(unique.values())

    def _pairs(self) -> tuple[list[Tensor], list[Tensor]]:
        live = named_state(self.model)
        averages = [local_part(one) for one in self.weights.values()]
        return averages, [local_part(live[name].detach()) for name in self.weights]


def _overwrite(weights: list[Tensor], values: list[Tensor]) -> None:
    private.foreach_copy_(weights, values)
    torch.clear_autocast_cache()  # An enclosing autocast would go on using its old 16-bit copies.


def _wide(tensor: Tensor, copy: bool = False) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=copy)
