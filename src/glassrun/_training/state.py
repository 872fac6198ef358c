"""Everything that a step reads."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from glassrun._runs.weights import load_fitting
from glassrun._torch import private
from glassrun._torch.modules import (
    all_modules,
    named_state,
    own_buffers,
    own_weights,
    unsaved_buffers,
)
from glassrun._torch.nested import cloned
from glassrun._torch.shards import local_part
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


class UsersPart:
    """A loss, a rule or a hook that has a `state_dict`. A module's frozen weights are not state."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def state_dict(self) -> Any:
        if not isinstance(self.owner, nn.Module):
            return self.owner.state_dict()
        state = self.owner.state_dict(keep_vars=True).items()
        return {k: v for k, v in state if not isinstance(v, nn.Parameter) or v.requires_grad}

    def load_state_dict(self, saved: Any) -> None:
        lenient = {"strict": False} if isinstance(self.owner, nn.Module) else {}
        self.owner.load_state_dict(saved, **lenient)


@dataclass(kw_only=True)
class State:
    """`number` steps have been taken. Each process has its own `parts`."""

    model: nn.Module
    optimizers: Optimizers
    schedulers: Schedulers
    average: MovingAverage | None
    scale: LossScale | None
    parts: dict[str, Part] = field(default_factory=dict)
    number: int = 0
    skipped: int = 0
    is_whole: bool = True  # False while an update that cannot be undone is under way.

    def state_dict(self) -> dict[str, Any]:
        """It refers to the live tensors. `cloned` makes a copy to come back to."""
        return {
            "number": self.number,
            "skipped": self.skipped,
            "model": named_state(self.model),
            "optimizer": self.optimizers.state_dict(),
            "average": self.average and self.average.state_dict(),
            "parts": {name: part.state_dict() for name, part in self.parts.items()},
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Without `"model"`, the weights are taken to be in place already."""
        self.number, self.skipped, self.is_whole = saved["number"], saved["skipped"], True
        if "model" in saved:
            load_fitting(self.model, saved["model"])
        for name, part in self.parts.items():
            if name in saved["parts"]:
                part.load_state_dict(saved["parts"][name])
        self.optimizers.load_state_dict(saved["optimizer"], scale_rates=bool(self.schedulers.all))
        if self.average is not None and saved["average"] is not None:
            self.average.load_state_dict(saved["average"])


class Undo:
    """Takes back a step that failed.

    A forward pass changes only buffers and attributes, which are cheap to copy. With `deep`, for a
    rule that may change anything before it fails, the trained weights and the optimizers' state
    are copied too.
    """

    def __init__(self, state: State, deep: bool) -> None:
        self._tables: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._tensors: list[Tensor] = []
        weights = {}  # Each once, in an order that is the same on every process.
        for module in all_modules(state.model):
            self._tables.append((table := module.__dict__, table.copy()))
            for weight in own_weights(module).values():
                if weight is not None:
                    weights[id(weight)] = weight
            if buffers := own_buffers(module):
                self._tables.append((buffers, buffers.copy()))
                unsaved = unsaved_buffers(module)
                self._tensors += [
                    b for k, b in buffers.items() if b is not None and k not in unsaved
                ]
        for optimizer in state.optimizers.all:
            for group in optimizer.param_groups:
                for weight in group["params"]:
                    weights[id(weight)] = weight
        self.weights: list[Tensor] = list(weights.values())
        self.trained = [weight.requires_grad for weight in self.weights]
        if deep:
            self._tensors += [weight for weight in self.weights if weight.requires_grad]
            self._tables += [(group, group.copy()) for group in state.optimizers.groups()]
            self._tables += [(one.state, cloned(one.state)) for one in state.optimizers.holders]
        self._values: list[Tensor] = []
        if self._tensors:
            made = (tensor for tensor in self._tensors if not nn.parameter.is_lazy(tensor))
            self._tensors = [local_part(tensor.detach()) for tensor in made]
            self._values = [tensor.clone() for tensor in self._tensors]
        self._parts = []
        for name in ("loss", "update"):
            if part := state.parts.get(name):
                self._parts.append((part, cloned(part.state_dict())))

    def __call__(self) -> None:
        for table, before in self._tables:
            table.clear()
            table.update(before)
        private.foreach_copy_(self._tensors, self._values)
        for weight, trained in zip(self.weights, self.trained, strict=True):
            weight.requires_grad = trained
        for part, before in self._parts:
            part.load_state_dict(before)
