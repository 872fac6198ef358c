"""The live objects that a step reads and changes."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from torch import nn

from glassrun._core.generators import Generators
from glassrun._core.snapshot import Snapshot
from glassrun._training.moving_average import MovingAverage
from glassrun._training.optimizers import Optimizers
from glassrun._training.schedulers import Schedulers


class Part(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, saved: Any, /) -> Any: ...


@dataclass
class LossScale:
    """Keeps float16 gradients in range: halves after an overflow, doubles after 2,000 without."""

    value: float = 2.0**16
    good_steps: int = 0

    def update(self, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else (self.good_steps + 1) % 2000
        if self.good_steps == 0:
            self.value *= 0.5 if overflowed else 2

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        vars(self).update(saved)


@dataclass(kw_only=True)
class TrainState:
    """`number` steps have been taken. Each process has its own `parts`."""

    model: nn.Module
    optimizers: Optimizers
    schedulers: Schedulers
    average: MovingAverage | None
    scale: LossScale | None
    generators: Generators
    parts: dict[str, Part] = field(default_factory=dict)
    number: int = 0
    skipped: int = 0
    is_whole: bool = True  # False while an update that cannot be undone is under way.

    def snapshot(self, deep: bool) -> Snapshot:
        """A forward pass changes only buffers, attributes and generators, which are cheap to copy.

        With `deep`, for a rule that may change anything before it fails, the trained weights and
        the optimizers' state are copied too.
        """
        snapshot = Snapshot()
        snapshot.add_module(self.model)
        for weight in self.optimizers.weights():
            snapshot.add_flag(weight)
        for name in ("loss", "update"):
            if name in self.parts:
                snapshot.add_state(self.parts[name])
        if self.generators.found:
            snapshot.add_generators(self.generators.found.values())
        if deep:
            for weight in snapshot.weights.values():
                snapshot.add_values(weight if weight.requires_grad else None)
            for optimizer in self.optimizers.holders:
                snapshot.add_optimizer(optimizer)
        return snapshot
