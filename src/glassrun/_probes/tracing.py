"""Watches PyTorch's operators as they run, for drawn graphs, the NaN report and the check."""

import functools
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from glassrun._torch import private
from glassrun._torch.nested import tensors_in
from glassrun._util.names import SHIPPED_FOLDER

_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", "<frozen")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_OWN_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"


class Operation(NamedTuple):
    """One call of an operator, which has not yet run."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    name: str  # as in `add_`
    inputs: list[Tensor]
    written: list[Tensor]  # the inputs whose values it changes
    caller: FrameType

    def run(self) -> Any:
        return self.operator(*self.args, **self.kwargs)

    def new_memory(self, result: Any) -> list[Any]:
        """That of the results which are not views of an input."""
        given = {id(memory_of(tensor)) for tensor in self.inputs}
        return [memory for memory in map(memory_of, tensors_in(result)) if id(memory) not in given]


class Tracer:
    """A subclass carries out each operation in `on_operation`, and keeps what it needs of it."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []  # Those that are running, from the outermost
        # What a subclass knows of each `memory_of(tensor)`. It keeps no activation alive.
        self.by_memory: Any = WeakIdKeyDictionary()

    def on_operation(self, operation: Operation) -> Any:
        raise NotImplementedError

    def on_enter(self, module: nn.Module, args: Any) -> None:
        self.modules.append(module)

    def on_leave(self, module: nn.Module, output: Any) -> None:
        self.modules.pop()

    def tracing(self, feature: str) -> AbstractContextManager[Any]:
        """Backward passes too. `feature` is what an error names if PyTorch lacks the means."""
        return private.intercepting(self._dispatch, feature)

    @contextmanager
    def following_modules(self) -> Iterator[None]:
        thread = threading.get_ident()

        def enter(module: nn.Module, args: Any) -> None:
            if threading.get_ident() == thread:
                self.on_enter(module, args)

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            if threading.get_ident() == thread and self.modules and self.modules[-1] is module:
                self.on_leave(module, output)

        with (
            register_module_forward_pre_hook(enter),
            register_module_forward_hook(leave, always_call=True),
        ):
            yield

    def _dispatch(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, inputs = operator.__name__.partition(".")[0], tensors_in((args, kwargs))
        slots = _written_slots(operator)
        written = tensors_in([args[n] if n < len(args) else kwargs.get(key) for n, key in slots])
        caller = sys._getframe(2)  # past the interceptor
        return self.on_operation(Operation(operator, args, kwargs, name, inputs, written, caller))


def memory_of(tensor: Tensor) -> Any:
    """What a tensor's views have in common. Compare it by identity."""
    try:
        return tensor.untyped_storage()
    except (RuntimeError, ValueError):  # Sparse and lazy tensors have none, nor those in vmap.
        return tensor


def frames_within(function: str, frame: FrameType | None) -> Iterator[FrameType]:
    """From `frame` outwards, up to the call of the function with that name."""
    while frame and frame.f_code.co_name != function:
        yield frame
        frame = frame.f_back


@functools.cache
def is_library(file: str) -> bool:
    """PyTorch's or Python's."""
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return is_standard or file.startswith(_LIBRARIES)


@functools.cache
def is_users(file: str) -> bool:
    """The models that glassrun ships count as the user's."""
    is_own = file.startswith(_OWN_FOLDER) and not file.startswith(_OWN_FOLDER + SHIPPED_FOLDER)
    return not (is_own or is_library(file))


@functools.cache
def _written_slots(operator: Any) -> list[tuple[int, str]]:
    # Control flow has no tags and writes nothing; an in-place view changes only a shape.
    if not hasattr(operator, "tags") or torch.Tag.inplace_view in operator.tags:
        return []
    return [
        (position, slot.name)
        for position, slot in enumerate(private.member(operator, "_schema").arguments)
        # The operators of batch normalisation write its statistics without declaring it.
        if (slot.alias_info and slot.alias_info.is_write) or slot.name.startswith("running_")
    ]
