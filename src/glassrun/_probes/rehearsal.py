"""Running a model so that nothing shows afterwards, without copying its weights.

A stand-in takes the changes to Python's objects. It shares the model's memory, so each write to
that is seen coming, and undone.
"""

import copy
import dataclasses
import random
import weakref
from collections import UserDict, deque
from collections.abc import Hashable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from glassrun._torch import private
from glassrun._torch.modules import restore_methods
from glassrun._torch.nested import tensors_in

# The operators of batch normalisation write these without declaring it.
_STATISTICS = ("running_mean", "running_var")


def stand_in(value: Any, copies: dict[int, Any]) -> Any:
    """A copy of a model or its inputs, uncompiled and in evaluation mode, on the same memory.

    `deepcopy` fails on models that hold activations, locks or writers.
    """
    if id(value) not in copies:
        copies[id(value)] = _copy(value, copies)
    return copies[id(value)]


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    if isinstance(value, nn.Module):
        return _copy_module(value, copies)
    if type(value) is Tensor:
        return value.data.requires_grad_(value.requires_grad)
    if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
        return MethodType(value.__func__, stand_in(value.__self__, copies))
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return value if isinstance(value, random.SystemRandom) else copy.deepcopy(value)
    if isinstance(value, set | deque):
        return copy.copy(value)
    if isinstance(value, tuple) and (type(value) is tuple or hasattr(value, "_make")):
        return getattr(value, "_make", tuple)([stand_in(item, copies) for item in value])
    if isinstance(value, dict | list):
        twin = copies[id(value)] = copy.copy(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if (copied := stand_in(item, copies)) is not item:
                twin[key] = copied
        return twin
    record = isinstance(value, UserDict) or dataclasses.is_dataclass(type(value))
    return _copy_attributes(value, copies) if record and hasattr(value, "__dict__") else value


def _copy_module(module: nn.Module, copies: dict[int, Any]) -> Any:
    # A lazy module's first call removes a hook through a handle, which only deepcopy redirects,
    # and TorchScript keeps its attributes outside Python.
    if isinstance(module, torch.jit.ScriptModule | nn.modules.lazy.LazyModuleMixin):
        return copy.deepcopy(module).eval()
    if (uncompiled := dict(module.named_children()).get("_orig_mod")) is not None:
        return stand_in(uncompiled, copies)
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return stand_in(module.module, copies)
    twin = _copy_attributes(module, copies)
    vars(twin).pop("_compiled_call_impl", None)  # It is bound to the original.
    restore_methods(twin)
    twin.training = False
    return twin


def _copy_attributes(value: Any, copies: dict[int, Any]) -> Any:
    twin = copies[id(value)] = object.__new__(type(value))
    vars(twin).update({name: stand_in(item, copies) for name, item in vars(value).items()})
    return twin


def memory_of(tensor: Tensor) -> object:
    """What a tensor's views have in common."""
    try:
        return tensor.untyped_storage()
    except (RuntimeError, ValueError):  # Sparse and lazy tensors have none, nor those in vmap.
        return type(tensor)


class Undo(ExitStack):
    """On exit, puts back the tensors and generators that were there before and have changed."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        for weight in weights:
            if isinstance(weight, nn.Parameter) and not nn.parameter.is_lazy(weight):
                self.callback(setattr, weight, "grad", weight.grad)
                self.callback(setattr, weight, "requires_grad", weight.requires_grad)
        self._new: weakref.WeakSet[object] = weakref.WeakSet()
        self._kept: set[Hashable] = set()

    def before_function(self, function: Any, args: Any) -> None:
        """`weight.data = ...` reaches no operator."""
        if getattr(function, "__self__", None) is Tensor.data and function.__name__ == "__set__":
            self.callback(setattr, args[0], "data", args[0].data)

    def run(self, operator: Any, args: Any, kwargs: Any) -> tuple[Any, list[Tensor]]:
        """The operator's result, and the tensors that it wrote to."""
        written = _written(operator, args, kwargs)
        for tensor in written:
            self._keep(tensor)
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Generator):
                self.callback(value.set_state, value.get_state())
        given = [memory_of(tensor) for tensor in tensors_in((args, kwargs))]
        result = operator(*args, **kwargs)
        for memory in map(memory_of, tensors_in(result)):
            if isinstance(memory, torch.UntypedStorage) and memory not in given:
                self._new.add(memory)
        return result, written

    def _keep(self, tensor: Tensor) -> None:
        if (memory := memory_of(tensor)) in self._new:
            return
        place: Hashable = id(tensor)
        if isinstance(memory, torch.UntypedStorage):
            place = memory, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        if place not in self._kept:
            self._kept.add(place)
            self.callback(_put_back, tensor.detach(), tensor.detach().clone())


def _put_back(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values)


def _written(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    # Control flow has no tags and writes nothing; an in-place view changes only a shape.
    if not hasattr(operator, "tags") or torch.Tag.inplace_view in operator.tags:
        return []
    slots = private.member(operator, "_schema").arguments
    given = dict(zip((slot.name for slot in slots), args, strict=False)) | kwargs
    names = [slot.name for slot in slots if slot.alias_info and slot.alias_info.is_write]
    return tensors_in([given.get(name) for name in (*names, *_STATISTICS)])
