"""The step number that a loss or a model can ask for."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn


class _Clock:
    def __init__(self) -> None:
        self.number = 0
        self.was_read = False
        self.holders = 0
        # Compiled code reads the tensor, which shares the array's memory.
        self._array = np.zeros((), np.int64)
        self.tensor = torch.from_numpy(self._array)

    def set(self, number: int) -> None:
        self.number = self._array[()] = number


clock = _Clock()
_steps_of_weights: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
_handles: weakref.WeakKeyDictionary[nn.Module, tuple[Any, ...]] = weakref.WeakKeyDictionary()


def step_number() -> int:
    """The number of the training step that is being taken, from 1. Call it in a loss or a model.

        weight = min(1.0, glassrun.step_number() / 1000)

    In a hook, in evaluation and after `Run.load`, it is the last step that the weights have taken.
    Compiled code gets the number as a tensor with no axes, so that it is not recompiled each step.
    """
    clock.was_read = True
    return clock.tensor if torch.compiler.is_dynamo_compiling() else clock.number  # type: ignore[return-value]


@contextmanager
def at_step(number: int) -> Iterator[None]:
    """Set the clock for a block, within which loading another model does not move it."""
    before = clock.number
    clock.set(number)
    clock.holders += 1
    try:
        yield
    finally:
        clock.holders -= 1
        clock.set(before)


def step_of(model: nn.Module) -> int:
    return _steps_of_weights.get(model, clock.number)


def steps_trained(model: nn.Module) -> int:
    """0 for a module that no run has trained or loaded."""
    return _steps_of_weights.get(model, 0)


def stamp(model: nn.Module, number: int | None, *, reads_it: bool = False) -> None:
    """Say which step's weights a model holds, or with None, that they are about to change.

    One that `reads_it` sees that step whenever it is called, whatever is loaded later.
    """
    for handle in _handles.pop(model, ()):
        handle.remove()
    _steps_of_weights.pop(model, None)
    if number is None:
        return
    _steps_of_weights[model] = number
    if not clock.holders:
        clock.set(number)
    if reads_it:
        own = _OwnStep(number)
        _handles[model] = (
            model.register_forward_pre_hook(own.enter),
            model.register_forward_hook(own.leave, always_call=True),
        )


def stamp_restorer(model: nn.Module) -> Callable[[], None]:
    """To go with a snapshot, which puts the model's hooks back."""
    tables: list[Any] = [_steps_of_weights, _handles]
    before = [table.get(model) for table in tables]

    def restore() -> None:
        for table, value in zip(tables, before, strict=True):
            table.pop(model, None)
            table.update({} if value is None else {model: value})

    return restore


class _OwnStep:
    """Hooks that set the clock while one model runs."""

    def __init__(self, number: int) -> None:
        self.number = self.outer = number

    def enter(self, *_: Any) -> None:
        self.outer = clock.number
        clock.set(self.number)

    def leave(self, *_: Any) -> None:
        clock.set(self.outer)
