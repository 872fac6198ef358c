"""A model's parts by the user's own names, and its modes."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

Modes = list[tuple[nn.Module, bool]]


def plain_name(name: str) -> str:
    """A name without the level that `torch.compile` adds."""
    return f"{name}.".replace("_orig_mod.", "").removesuffix(".")


def named_state(model: nn.Module) -> dict[str, Any]:
    return {plain_name(name): value for name, value in model.state_dict(keep_vars=True).items()}


def named_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {plain_name(name): weight for name, weight in model.named_parameters()}


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """A compiled module's wrapper gives way to the module itself."""
    return {plain_name(path): module for path, module in model.named_modules()}


def all_modules(model: nn.Module) -> list[nn.Module]:
    """As `model.modules()`, in a fifth of the time, for what runs in every step."""
    found, seen = [model], {id(model), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


def own_weights(module: nn.Module) -> dict[str, Any]:
    """The module's own table of parameters, which may hold None. Writing to it changes them."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """As `own_weights`, for buffers."""
    return module._buffers


def unsaved_buffers(module: nn.Module) -> set[str]:
    """The names of the module's own buffers that `state_dict` leaves out."""
    return module._non_persistent_buffers_set


def is_on_meta(model: nn.Module) -> bool:
    return any(one.is_meta for one in (*model.parameters(), *model.buffers()))


def modes_of(model: nn.Module) -> Modes:
    return [(module, module.training) for module in model.modules()]


def set_modes(modes: Modes) -> None:
    for module, training in modes:
        module.training = training


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Each submodule then gets its own mode back."""
    modes = modes_of(model)
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        set_modes(modes)


@contextmanager
def buffers_preserved(model: nn.Module) -> Iterator[None]:
    """Let a forward pass write to copies of the buffers, such as batch norm's statistics."""
    originals = [(own_buffers(module), dict(own_buffers(module))) for module in model.modules()]
    try:
        for buffers, original in originals:
            buffers.update({name: one.clone() for name, one in original.items() if one is not None})
        yield
    finally:
        for buffers, original in originals:
            buffers.update(original)


@contextmanager
def method_replaced(module: nn.Module, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """For this one module. Copies and pickles of it get the method that it had."""
    vars(module)[name] = _Replacement(module, name, method, vars(module).get(name))
    try:
        yield
    finally:
        restore_methods(module, name)


def restore_methods(module: nn.Module, *names: str) -> None:
    """Those that are named, or all."""
    for name in names or list(vars(module)):
        if isinstance(replaced := vars(module).get(name), _Replacement):
            del vars(module)[name]
            if replaced.own is not None:
                vars(module)[name] = replaced.own


class _Replacement:
    def __init__(self, module: nn.Module, name: str, method: Callable[..., Any], own: Any) -> None:
        self.module, self.name, self.method, self.own = module, name, method, own

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.method(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        original = getattr(type(self.module), self.name)
        return functools.partial, (self.own,) if self.own else (original, self.module)


class GradientsOnDemand:
    """Runs a loss without gradients, or with them if it takes some itself, as a penalty does."""

    def __init__(self) -> None:
        self._needed = False

    def __call__(self, run: Callable[[], Any]) -> Any:
        if not self._needed:
            try:
                with torch.no_grad():
                    return run()
            except RuntimeError as error:
                if not re.search(r"requires? grad", str(error)):
                    raise
            self._needed = True
        with torch.enable_grad():
            return run()
