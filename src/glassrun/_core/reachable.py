"""Walks from a user's model, loss, hooks or data to the objects that they hold and use."""

import functools
import sys
import sysconfig
import weakref
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from torch import Tensor, nn
from torch.utils import data

from glassrun._torch import private

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_HOLDERS = (nn.Module, data.Dataset, data.Sampler, data.DataLoader, SimpleNamespace)
_CONTAINERS = (dict, list, tuple, deque)
_CONSTANTS = (int, float, str, bytes, type, ModuleType, type(None))
# Long containers are usually data. Only so many of their items are looked at, in one and in all.
_FEW_ITEMS, _MOST_ITEMS, _MOST_IN_ALL = 64, 5000, 50_000


def reachable(
    roots: Mapping[str, Any], known: Container[int] = (), through_classes: bool = False
) -> Iterator[tuple[str, Any]]:
    """Each object once, nearest first, with a path that is the same whenever the program runs.

    Going `through_classes` also finds what a module will use, once its function has built it.
    """
    pending, seen, room = deque(roots.items()), {}, _MOST_IN_ALL
    while pending:
        path, value = pending.popleft()
        is_known = id(value) in seen or id(value) in known
        if is_known or type(value) in weakref.ProxyTypes:
            continue
        if isinstance(value, _CONSTANTS):
            if through_classes and isinstance(value, type):
                seen[id(value)] = value
                pending += [
                    (f"{path}.{k}", v) for own in _users_classes(value) for k, v in own.items()
                ]
            continue
        seen[id(value)] = value  # Held, or a later object could take its id.
        yield path.replace("._modules", "").replace("._parameters", ""), value
        if isinstance(value, _CONTAINERS) and len(value) > _FEW_ITEMS:
            if len(value) > min(room, _MOST_ITEMS):
                continue
            room -= len(value)
        pending += [(f"{path}.{name}", part) for name, part in _parts(value)]


@functools.cache
def is_users(module_name: str) -> bool:
    """Whether a module is the user's own code, and no installed library."""
    top = module_name.partition(".")[0]
    if top in sys.stdlib_module_names or top == "glassrun":
        return False
    return not (getattr(sys.modules.get(top), "__file__", "") or "").startswith(_LIBRARY_FOLDERS)


def holds_state(value: Any) -> bool:
    """Whether its attributes belong to the program. A writer's or a progress bar's do not."""
    cls = type(value)
    return isinstance(value, _HOLDERS) or hasattr(cls, "state_dict") or is_users(cls.__module__)


def variables_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The cells of its closure that are set."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            _ = cell.cell_contents
            yield name, cell


def globals_of(function: FunctionType) -> dict[str, Any]:
    """Those that a function of the user's names."""
    scope = function.__globals__ if is_users(function.__module__ or "") else {}
    return {name: scope[name] for name in _names_in(function.__code__) if name in scope}


def _names_in(code: CodeType) -> list[str]:
    inner = (one for one in code.co_consts if isinstance(one, CodeType))
    return [*code.co_names, *(name for one in inner for name in _names_in(one))]


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Tensor):
        hooks = private.gradient_hooks(value)
        return enumerate(
            h for h in hooks if not str(getattr(h, "__module__", "")).startswith("glassrun.")
        )
    if isinstance(value, dict):
        return [(k if type(k) is str else n, v) for n, (k, v) in enumerate(list(value.items()))]
    if isinstance(value, _CONTAINERS):
        return enumerate(value)
    if isinstance(value, FunctionType):
        return _used_by(value)
    if isinstance(value, MethodType | BuiltinMethodType):
        return [("self", value.__self__), ("function", getattr(value, "__func__", None))]
    if isinstance(value, staticmethod | classmethod):
        return [("function", value.__func__)]
    if isinstance(value, functools.partial):
        return enumerate([value.func, *value.args, *value.keywords.values()])
    # A library's transform, data set or reader may hold a generator, or something of the user's.
    is_part = callable(value) or hasattr(type(value), "__getitem__") or isinstance(value, Iterable)
    if not (is_part or holds_state(value)):
        return ()
    classes = _users_classes(type(value))
    slots = [(k, getattr(value, k, None)) for own in classes for k in own.get("__slots__", ())]
    shared = [item for own in classes for item in own.items()]
    own = getattr(value, "__dict__", {}).items()
    return [*(item for item in own if not _is_our_cache(type(value), item[0])), *slots, *shared]


def _is_our_cache(cls: type, name: Any) -> bool:
    """What is found must not depend on whether it has been filled yet."""
    is_ours = cls.__module__.startswith("glassrun.")
    return is_ours and isinstance(getattr(cls, name, None), functools.cached_property)


def _users_classes(cls: type) -> list[Mapping[str, Any]]:
    return [vars(base) for base in cls.__mro__ if is_users(base.__module__)]


def _used_by(function: FunctionType) -> Iterator[tuple[Any, Any]]:
    variables = {name: cell.cell_contents for name, cell in variables_of(function)}
    if not is_users(function.__module__ or ""):
        yield from variables.items()
        return
    for name, value in [*variables.items(), *globals_of(function).items()]:
        yield name, value
        if isinstance(value, ModuleType | type) and is_users(
            getattr(value, "__module__", value.__name__)
        ):
            named = [one for one in _names_in(function.__code__) if one in vars(value)]
            yield from ((f"{name}.{one}", vars(value)[one]) for one in named)
    yield from enumerate(function.__defaults__ or ())
    yield from (function.__kwdefaults__ or {}).items()
    yield from vars(function).items()
