"""A model's weights by the user's own names: reading, loading and averaging them."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from glassrun._distributed.parallel import local_part, placed_like
from glassrun._runs.tensor_files import read_tree
from glassrun._util.errors import GlassrunError


def plain_name(name: str) -> str:
    """A name without the level that `torch.compile` adds."""
    return name.replace("_orig_mod.", "")


def named_state(model: nn.Module) -> dict[str, Any]:
    return {plain_name(name): value for name, value in model.state_dict(keep_vars=True).items()}


def read_weights(path: Path, model: nn.Module) -> dict[str, Any]:
    """A weights file, each tensor sharded as the model's own is."""
    state = named_state(model)
    weights: dict[str, Any] = read_tree(path, lambda at, one: placed_like(one, state.get(at[0])))
    return weights


def load_fitting(model: nn.Module, weights: Mapping[str, Any]) -> dict[str, str]:
    """Load the weights that fit the model, and say for each other name why it does not."""
    unfit = misfits(model, weights)
    own_names = {plain_name(name): name for name in model.state_dict(keep_vars=True)}
    fitting = {own_names[name]: value for name, value in weights.items() if name not in unfit}
    model.load_state_dict(fitting, strict=False)
    return unfit


def load_weights(model: nn.Module, path: Path, left_out: Collection[str] = ()) -> None:
    """Load a whole model, or change nothing. `left_out` names what was not saved on purpose."""
    weights = read_weights(path, model)
    if unfit := {k: why for k, why in misfits(model, weights).items() if k not in left_out}:
        raise GlassrunError(
            f"The model differs from the one in {path}:\n{list_misfits(unfit)}\n"
            "Use the model that was trained, or start a new run from this one with warm_start."
        )
    load_fitting(model, weights)


def misfits(model: nn.Module, weights: Mapping[str, Any]) -> dict[str, str]:
    state = named_state(model)
    unfit = {name: "only in the checkpoint" for name in weights if name not in state}
    for name, own in state.items():
        if name not in weights:
            unfit[name] = "only in the model"
        elif isinstance(own, Tensor) and not nn.parameter.is_lazy(own):
            saved = weights[name].shape
            if saved != own.shape:
                unfit[name] = f"{list(saved)} in the checkpoint, {list(own.shape)} in the model"
    return unfit


def list_misfits(unfit: Mapping[str, str], most: int = 20) -> str:
    lines = [f"  {name}: {why}" for name, why in unfit.items()]
    return "\n".join(lines[:most] + [f"  and {len(lines) - most} more"] * (len(lines) > most))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Each submodule then gets its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


class BufferBackup:
    """Undoes what a forward pass did to buffers, such as batch norm's running statistics."""

    def __init__(self, model: nn.Module) -> None:
        self._places = [
            (module._buffers, name)
            for module in model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]
        self._saved: list[tuple[Any, Any]] = []

    def save(self) -> None:
        buffers: list[Any] = [holder[name] for holder, name in self._places]
        self._saved = [(one, None if nn.parameter.is_lazy(one) else one.clone()) for one in buffers]

    def restore(self) -> None:
        for (holder, name), (buffer, copy) in zip(self._places, self._saved, strict=True):
            holder[name] = buffer if copy is None else buffer.detach().copy_(copy)


class MovingAverage:
    """An exponential moving average of the trained weights and the floating-point buffers."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model, self.decay = model, decay
        self.weights = {name: one.detach().clone() for name, one in self._live().items()}

    def update(self, step: int) -> None:
        # A short memory at first lets the average forget the initial weights.
        decay = min(self.decay, (1 + step) / (10 + step))
        with torch.no_grad():
            torch._foreach_lerp_(*self._pairs(), 1 - decay)

    def swap(self) -> None:
        """Exchange the model's weights with their averages."""
        with torch.no_grad():
            for average, live in zip(*self._pairs(), strict=True):
                held = live.clone()
                live.copy_(average)
                average.copy_(held)

    def state_dict(self) -> dict[str, Tensor]:
        """The averages under every name of the model's, tied weights' second names included."""
        first_names = {id(one): name for name, one in self._live().items()}
        state = named_state(self.model).items()
        names = {name: first_names.get(id(one)) for name, one in state}
        return {name: self.weights[first] for name, first in names.items() if first in self.weights}

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        for name in self.weights.keys() & saved.keys():
            self.weights[name].copy_(saved[name])

    def _live(self) -> dict[str, Tensor]:
        unique: dict[int, tuple[str, Tensor]] = {}
        for name, one in named_state(self.model).items():
            frozen = isinstance(one, nn.Parameter) and not one.requires_grad
            if isinstance(one, Tensor) and one.is_floating_point() and not frozen:
                unique.setdefault(id(one), (name, one))
        return dict(unique.values())

    def _pairs(self) -> tuple[list[Tensor], list[Tensor]]:
        live = named_state(self.model)
        averages = [local_part(one) for one in self.weights.values()]
        return averages, [local_part(live[name]) for name in self.weights]
