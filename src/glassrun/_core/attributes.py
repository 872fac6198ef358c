"""What hooks and losses change in a model besides its weights.

That is modes, which weights are frozen, and plain attributes, such as a dropout's `p`. Only what
has changed since the model was built is saved, so that the user's own edits still take effect.
"""

import zlib
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from glassrun._core.generators import is_generator
from glassrun._torch.digests import signatures
from glassrun._torch.modules import named_modules, named_weights, own_buffers, unsaved_buffers
from glassrun._torch.nested import tensors_in, to_device
from glassrun._util.errors import warn

SCALARS = (bool, int, float, str, type(None))
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_Key = tuple[str, str]  # The path of a module or a weight, and an attribute's name.


class _UnsavableError(Exception):
    pass


class _SavedElsewhereError(Exception):
    """The value refers to weights, modules or generators, which are saved under their own names."""


def own_attributes(module: nn.Module) -> dict[str, Any]:
    plain = {name: value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE}
    return plain | {name: own_buffers(module).get(name) for name in unsaved_buffers(module)}


class Attributes:
    def __init__(self, model: nn.Module, device: torch.device, modes_unknown: bool) -> None:
        """With `modes_unknown`, the model arrived in evaluation mode, and has lost its own."""
        self.model, self.device, self._modes_unknown = model, device, modes_unknown
        self._at_first = {key: mark for key, _, mark in self._survey()}
        self._tensors = {
            key: id(value) for key, value, _ in self._survey() if torch.is_tensor(value)
        }
        self._changed: set[_Key] = set()

    def state_dict(self) -> dict[str, Any]:
        values, unsaved, settings, evaluating = {}, [], list[_Key](), []
        for key, value, mark in self._survey():
            if key[1] == "training" and not value:
                evaluating.append(key[0])
            if key in self._changed or self._at_first.get(key, ...) != mark:
                if mark[0] == "setting" and key not in self._at_first:
                    continue
                if mark[0] in ("object", "setting"):
                    unsaved.append(key)
                    # One object in place of another, or of None, is usually a cache.
                    is_setting = mark[0] == "setting" == self._at_first.get(key, ("",))[0]
                    settings += [key] * is_setting
                else:
                    values[key] = value
        return {
            "values": values,
            "unsaved": unsaved,
            "unsaved_settings": settings,
            "evaluating": evaluating,
            "in_place": [key for key, one in values.items() if self._tensors.get(key) == id(one)],
            "on_device": [
                k for k, one in values.items() if any(not t.is_cpu for t in tensors_in(one))
            ],
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        holders: dict[str, Any] = {**named_modules(self.model), **named_weights(self.model)}
        values = {(path, "training"): False for path in saved["evaluating"] if self._modes_unknown}
        # A module's attributes may depend on each other, as a cache does on its length.
        partly = {path for path, _ in saved["unsaved"]}
        lost = [key for key in saved["values"] if key[0] in partly and key[1] != "training"]
        for key, value in {**values, **saved["values"]}.items():
            if key[0] in holders and key not in lost:
                self._changed.add(key)
                value = to_device(value, self.device) if key in saved["on_device"] else value
                _put(holders[key[0]], key[1], value, key in saved["in_place"])
        if lost or saved["unsaved_settings"]:
            warn(
                f"This resume may not be exact: training changed {_spelled(saved['unsaved'])}, "
                "which cannot be saved"
                + f", so {_spelled(lost)} start afresh too" * bool(lost)
                + ". Give the module get_extra_state and set_extra_state."
            )

    def _survey(self) -> Iterator[tuple[_Key, Any, Any]]:
        for name, weight in named_weights(self.model).items():
            yield (name, "requires_grad"), weight.requires_grad, _mark(weight.requires_grad)
        for path, module in named_modules(self.model).items():
            # A module that saves its own extra state knows best what that is.
            saves_itself = type(module).get_extra_state is not nn.Module.get_extra_state
            if not hasattr(module, "cls_to_become"):  # A lazy module changes its class by itself.
                yield (path, "class"), None, ("setting", type(module).__name__)
            for name, value in own_attributes(module).items():
                if name in ("train", "forward") or (saves_itself and name != "training"):
                    continue
                try:
                    yield (path, name), value, _mark(value)
                except _UnsavableError:
                    yield (path, name), value, _mark_of_object(value)
                except _SavedElsewhereError:
                    continue


def settings_in(saved: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """What `Run.load` puts back: the changes to modules in which only numbers and text changed."""
    changes = saved["values"].items()
    others = {path for (path, _), value in changes if not isinstance(value, SCALARS)}
    others |= {path for path, _ in saved["unsaved"]}
    settings: dict[str, dict[str, Any]] = {}
    for (path, name), value in changes:
        if path not in others and name not in ("training", "requires_grad"):
            settings.setdefault(path, {})[name] = value
    return settings


def _put(holder: Any, name: str, value: Any, in_place: bool) -> None:
    present = getattr(holder, name, None)
    if in_place and isinstance(present, Tensor) and present.shape == value.shape:
        present.detach().copy_(value)  # Others may share its memory.
    else:
        setattr(holder, name, value)


def _mark(value: Any) -> Any:
    """Something small that is equal for equal values."""
    if isinstance(value, nn.Parameter | nn.Module) or is_generator(value):
        raise _SavedElsewhereError
    if type(value) in SCALARS or isinstance(value, np.number):
        return "scalar", repr(value)
    if type(value) is Tensor and value.layout is torch.strided and not value.is_meta:
        return "tensor", value.shape, signatures([value])[0]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return "array", value.shape, zlib.crc32(np.ascontiguousarray(value).data)
    if type(value) in (list, tuple, dict):
        return "nest", hash(tuple(map(_mark, value.items() if type(value) is dict else value)))
    raise _UnsavableError


def _mark_of_object(value: Any) -> tuple[str, Any]:
    """A function, a set or a holder of settings cannot be put back, but a change to it shows."""
    if isinstance(value, set | deque):
        return "setting", hash(repr(value))
    if callable(value):
        return "setting", getattr(value, "__name__", None)
    if isinstance(value, SimpleNamespace | Namespace) or is_dataclass(value):
        fields = getattr(value, "__dict__", {}).items()
        return "setting", repr([(name, one) for name, one in fields if type(one) in SCALARS])
    return "object", id(value)


def _spelled(keys: list[_Key]) -> str:
    return ", ".join(f"{path}.{name}".lstrip(".") for path, name in keys[:5])
