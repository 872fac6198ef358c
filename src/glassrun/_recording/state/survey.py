"""Walks from a script's frames to each number, tensor and generator that it holds."""

import functools
import re
import sys
import zlib
from argparse import Namespace
from collections import deque
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from types import FrameType, GeneratorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from glassrun._core.generators import is_generator
from glassrun._core.reachable import is_users
from glassrun._recording.state.frames import (
    is_function,
    is_scripts,
    module_of,
    name_of,
    variables_of,
)
from glassrun._torch.private import loops

Path = tuple[Any, ...]
NUMBERS = frozenset({bool, int, float, np.float32, np.float64, np.int32, np.int64, np.bool_})
# Longer containers are data.
_MOST_NUMBERS, _MOST_ITEMS, _MOST_ENTRIES, _MOST_OBJECTS, _DEEPEST = 20_000, 256, 2000, 100_000, 40
# Their numbers describe files, processes and screens, which a replay has of its own.
_OUTSIDE_WORLD = frozenset(
    {"glassrun", "tqdm", "rich", "tensorboard", "tensorboardX", "wandb", "mlflow", "fsspec"}
    | {"matplotlib", "pandas", "pyarrow", "datasets", "tokenizers", "psutil", "PIL"}
    | sys.stdlib_module_names
)
_BASES_WITHOUT_STATE = re.compile(
    r"^(tqdm|threading|multiprocessing|logging)|\.loggers\.|\.callbacks\.progress\."
)
_IN_TORCH = ("torch.distributed", "torch.utils.tensorboard", "torch._", "torch.profiler")
_HOOK_TABLES = frozenset(vars(nn.Module())) - {"training", "_modules", "_parameters", "_buffers"}


class Place(NamedTuple):
    holder: Any
    key: Any
    value: Any
    code: int  # The path's checksum


@dataclass
class Survey:
    """It holds the script's objects, so the recorder lets go of it within the step."""

    roots: dict[str, Any]
    places: dict[Path, Place] = field(default_factory=dict)
    codes: list[int] = field(default_factory=list)  # Of the paths that led to objects
    objects: dict[Path, Any] = field(default_factory=dict)

    def each(self, kind: type) -> dict[Path, Any]:
        return {path: one for path, one in self.objects.items() if issubclass(type(one), kind)}

    @functools.cached_property
    def optimizers(self) -> dict[Path, Optimizer]:
        """Without the wrappers of frameworks, which only point to one."""
        return {k: one for k, one in self.each(Optimizer).items() if "param_groups" in vars(one)}

    @property
    def loaders(self) -> dict[Path, DataLoader[Any]]:
        return self.each(DataLoader)


def roots_of(frames: Sequence[FrameType]) -> dict[str, Any]:
    roots: dict[str, Any] = {}
    for frame in frames:
        name = name_of(frame)
        while name in roots:
            name += "'"
        roots[name] = frame if is_function(frame) else frame.f_globals
    for frame in (one for one in frames if is_users(one.f_globals.get("__name__", "sys"))):
        roots.setdefault(f"{module_of(frame)}:<module>", frame.f_globals)
    return roots


def survey(roots: dict[str, Any], spare: Sequence[Any], known: Container[int]) -> Survey:
    """An object goes by a `known` path if it has one, and not by an alias that came later.

    The `spare` objects get a path of their own only if no other leads to them.
    """
    found, seen = Survey(roots | {"": list(spare)}), set[int]()
    first = deque([((name,), None, one, zlib.crc32(name.encode())) for name, one in roots.items()])
    later: deque[Any] = deque()
    last = deque([(("",), None, found.roots[""], 0)])
    while (queue := first or later or last) and len(seen) < _MOST_OBJECTS:
        path, holder, value, code = queue.popleft()
        if is_value(value):
            found.places[path] = Place(holder, path[-1], value, code)
        if type(value) in NUMBERS or value is None or id(value) in seen:
            continue
        if (parts := parts_of(value)) is None or len(path) > _DEEPEST:
            continue
        seen.add(id(value))
        found.objects[path] = value
        found.codes.append(code)
        for key, part in parts.items():
            if type(part) is not str:
                own = zlib.crc32(repr(key).encode(), code)
                (first if own in known else later).append(((*path, key), value, part, own))
    return found


def is_value(value: Any) -> bool:
    """Whether a snapshot can hold it. Text is left out, since it may be a secret."""
    kind: Any = type(value)
    if kind in NUMBERS or value is None:
        return True
    if kind in (list, tuple, deque):
        return len(value) <= _MOST_NUMBERS and set(map(type, value)) <= NUMBERS
    if kind in (Tensor, nn.Parameter, nn.Buffer):
        return value.layout is torch.strided and not (value.is_meta or value.is_nested)
    if kind is np.ndarray:
        return value.dtype.kind in "biuf"
    return _may_be_generator(kind) and is_generator(value)


def parts_of(value: Any) -> Mapping[Any, Any] | None:
    """What it holds, read without running any code of its own."""
    kind: Any = type(value)
    if issubclass(kind, dict):
        items = list(dict.items(value)) if dict.__len__(value) <= _MOST_ENTRIES else ()
        return {k: v for k, v in items if type(k) is int or (type(k) is str and k[:2] != "__")}
    if issubclass(kind, list | tuple | deque):
        return None if len(value) > _MOST_ITEMS or is_value(value) else dict(enumerate(value))
    if issubclass(kind, Tensor):
        return {"requires_grad": value.requires_grad} if kind is nn.Parameter else {}
    if kind is FrameType:
        return variables_of(value)
    if kind is GeneratorType:
        return (
            {"frame": value.gi_frame} if value.gi_suspended and is_scripts(value.gi_frame) else None
        )
    if kind is ModuleType:
        return parts_of(vars(value)) if is_users(value.__name__) else None
    if not _has_state(kind):
        return None
    attributes = object.__getattribute__(value, "__dict__")
    if issubclass(kind, DistributedDataParallel):
        return {"_modules": attributes["_modules"]}
    left_out = _HOOK_TABLES if issubclass(kind, nn.Module) else ()
    return {name: one for name, one in list(attributes.items()) if name not in left_out}


@functools.cache
def _may_be_generator(kind: type) -> bool:
    return any(base.__name__ in ("Generator", "RandomState", "Random") for base in kind.__mro__)


@functools.cache
def _has_state(kind: type) -> bool:
    if not kind.__dictoffset__ or issubclass(kind, type | Enum | loops.LoaderIterator):
        return False
    if kind in (Namespace, SimpleNamespace):
        return True
    modules = [str(base.__module__) for base in kind.__mro__]
    if any(_BASES_WITHOUT_STATE.search(one) for one in modules):
        return False
    return not (modules[0].partition(".")[0] in _OUTSIDE_WORLD or modules[0].startswith(_IN_TORCH))
