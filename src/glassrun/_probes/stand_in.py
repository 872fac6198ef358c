"""A stand-in for a model, which takes the changes that a forward pass makes to Python's objects."""

import copy
import dataclasses
from collections import UserDict, deque
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from glassrun._torch.modules import restore_methods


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
