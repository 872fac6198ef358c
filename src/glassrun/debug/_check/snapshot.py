"""A copy of everything that an experiment might change in the user's objects, to put back.

The objects themselves are not copied, since an optimizer, a closure or a hook may refer to them,
and some cannot be.
"""

import functools
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data

from glassrun._data.readers.columns import Columns
from glassrun._data.readers.reader import InputReader

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_OPENED = (nn.Module, data.Dataset, data.Sampler, data.DataLoader, SimpleNamespace)
_MOST_ITEMS = 5000
_CONSTANT_BYTES = 64 << 20


@functools.cache
def is_users(module_name: str) -> bool:
    """Whether a module is the user's own code, and no installed library."""
    top = module_name.partition(".")[0]
    if top in sys.stdlib_module_names or top == "glassrun":
        return False
    return not (getattr(sys.modules.get(top), "__file__", "") or "").startswith(_LIBRARY_FOLDERS)


class Snapshot:
    """Calling it puts back attributes, containers, tensors and generators.

    Of what does not train, such as frozen weights and data, only the first 64 MB are copied,
    unless `before_write` is told that more is about to change.
    """

    def __init__(self, roots: Mapping[str, Any], earlier: "Snapshot | None" = None) -> None:
        self.paths: dict[int, str] = {}
        self.modules: list[nn.Module] = []
        self.one_shot: list[str] = []  # Iterators, which cannot be put back.
        self._undo: list[Callable[[], Any]] = []
        self._values: dict[int, tuple[Tensor, Tensor]] = {}
        self._uncopied: dict[int, list[Tensor]] = {}
        self._held: list[Any] = []
        self._earlier, self._room = earlier, _CONSTANT_BYTES
        for path, root in roots.items():
            self.include(path, root)

    def include(self, path: str, root: Any) -> None:
        pending = deque([(path, root)])
        while pending:
            path, value = pending.popleft()
            plain = isinstance(value, int | float | str | bytes | type | ModuleType | None)
            if not plain and id(value) not in self.paths:
                self.paths[id(value)] = path.replace("._modules", "").replace("._parameters", "")
                self._held.append(value)
                pending += [(f"{path}.{name}", part) for name, part in self._save(path, value)]

    def before_write(self, address: int) -> None:
        for tensor in self._uncopied.pop(address, ()):
            self._copy(tensor)
        if self._earlier:
            self._earlier.before_write(address)

    def copy_frozen_weights(self) -> None:
        for address, tensors in list(self._uncopied.items()):
            if any(isinstance(one, nn.Parameter) for one in tensors):
                self.before_write(address)

    def value_of(self, tensor: Tensor) -> Tensor:
        return self._values.get(id(tensor), (tensor, tensor.detach()))[1].to(tensor.device)

    def __call__(self) -> None:
        for undo in self._undo:
            undo()
        for memory, values in self._values.values():
            memory.copy_(values)

    def _save(self, path: str, value: Any) -> Iterable[tuple[Any, Any]]:
        """Note how to put `value` back, and give its parts."""
        later = self._undo.append
        if isinstance(value, Tensor):
            self._save_tensor(value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= self._room:
                self._room -= value.nbytes
                later(functools.partial(np.copyto, value, value.copy()))
        elif isinstance(value, torch.Generator | np.random.RandomState):
            state: Any = value.get_state()
            later(functools.partial(value.set_state, state))
        elif isinstance(value, np.random.Generator):
            bits = value.bit_generator
            later(functools.partial(setattr, bits, "state", bits.state))
        elif type(value) is random.Random:
            later(functools.partial(value.setstate, value.getstate()))
        elif isinstance(value, dict | list | set | deque | tuple):
            return self._save_container(value)
        elif isinstance(value, FunctionType):
            return self._save_function(value)
        elif isinstance(value, MethodType):
            return [("self", value.__self__), ("function", value.__func__)]
        elif isinstance(value, functools.partial):
            return enumerate([value.func, *value.args, *value.keywords.values()])
        elif hasattr(value, "__dict__") and _is_opened(value):
            if isinstance(value, nn.Module):
                self.modules.append(value)
            later(functools.partial(_refill, vars(value), vars(value).copy()))
            return [*vars(value).items(), *_methods(type(value))]
        elif isinstance(value, Iterator):
            self.one_shot.append(path)
        return ()

    def _save_container(self, value: Any) -> Iterable[tuple[Any, Any]]:
        if not isinstance(value, tuple):
            items = dict(value) if isinstance(value, dict) else list(value)
            self._undo.append(functools.partial(_refill, value, items))
        if len(value) > _MOST_ITEMS:
            return ()
        if isinstance(value, dict):
            return [(key if isinstance(key, str) else "item", one) for key, one in value.items()]
        return enumerate(value)

    def _save_function(self, function: FunctionType) -> Iterator[tuple[Any, Any]]:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not set yet.
                held = cell.cell_contents
                self._undo.append(functools.partial(setattr, cell, "cell_contents", held))
                yield name, held
        if is_users(function.__module__ or ""):
            scope = function.__globals__
            used = {name: scope[name] for name in code.co_names if name in scope}
            self._undo.append(functools.partial(scope.update, used))
            yield from [*used.items(), *enumerate(function.__defaults__ or ())]
            yield from self._save_container(vars(function))

    def _save_tensor(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_inference():
            return
        if tensor.requires_grad and not tensor.is_leaf:
            return
        gradient = None if tensor.grad is None else tensor.grad.clone()
        self._undo.append(
            functools.partial(_reseat, tensor, tensor.data, tensor.requires_grad, gradient)
        )
        if tensor.layout is not torch.strided or 0 in tensor.stride():
            return
        if tensor.requires_grad:
            self._copy(tensor)
        elif tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
            self._copy(tensor)
        else:
            self._uncopied.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)

    def _copy(self, tensor: Tensor) -> None:
        values = tensor.detach().to("cpu", copy=True)
        known = self._earlier._values.get(id(tensor)) if self._earlier else None
        if known and known[1].dtype == values.dtype and torch.equal(known[1], values):
            values = known[1]
        self._values[id(tensor)] = tensor.data, values


def _is_opened(value: Any) -> bool:
    """A library's other objects, such as writers and progress bars, are best left alone."""
    known = isinstance(value, (*_OPENED, InputReader, Columns))
    return known or hasattr(type(value), "state_dict") or is_users(type(value).__module__)


def _methods(cls: type) -> list[tuple[str, Any]]:
    own = (vars(base).items() for base in cls.__mro__ if is_users(base.__module__))
    return [(k, one) for members in own for k, one in members if isinstance(one, FunctionType)]


def _refill(container: Any, items: Any) -> None:
    now = container.values() if isinstance(container, dict) else container
    then = items.values() if isinstance(items, dict) else items
    if len(now) != len(then) or any(a is not b for a, b in zip(now, then, strict=True)):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(items)


def _reseat(tensor: Tensor, memory: Tensor, trains: bool, gradient: Tensor | None) -> None:
    tensor.grad = None
    if isinstance(tensor, nn.Parameter):
        tensor.data = memory
    if tensor.requires_grad != trains and tensor.is_leaf:
        tensor.requires_grad = trains
    tensor.grad = None if gradient is None else gradient.clone()
