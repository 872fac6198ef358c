"""The operations of one pass, as a graph that says where each value came from."""

import os
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from glassrun._torch import private
from glassrun._torch.nested import tensors_in

PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution"}
LAYERS = PRODUCTS | {"mkldnn_rnn_layer", "_cudnn_rnn", "embedding", "_embedding_bag"}
COPIES = {"clone", "_to_copy", "copy"}
SELECTIONS = {"index", "index_select", "masked_select"}
DRAWS = {
    *("bernoulli", "native_dropout", "rand", "rand_like", "randn", "randn_like", "randint"),
    *("randint_like", "randperm", "normal", "uniform", "random", "exponential", "multinomial"),
}
_OWN = Path(__file__).parents[1]
_NOT_USERS = (f"{Path(torch.__file__).parent}{os.sep}", f"{_OWN}{os.sep}", "<frozen")
_STANDARD = sysconfig.get_path("stdlib")


@dataclass(eq=False, repr=False)
class Node:
    """What one operation wrote. A view of it is the same node."""

    op: str
    parents: tuple["Node", ...] = ()
    features: frozenset[str] = frozenset()  # The parts of the batch that it depends on
    learned: bool = False  # Whether it depends on a weight
    shape: tuple[int, ...] = ()
    module: str | None = None  # None outside the model
    line: str = ""
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def is_activation(self) -> bool:
        return self.learned and bool(self.features)

    @property
    def is_data(self) -> bool:
        return not self.learned and bool(self.features)

    @property
    def place(self) -> str:
        module = f"the module {self.module!r}" if self.module else "the model"
        where = "the loss" if self.module is None else module
        return f"{where} ({self.line})" if self.line else where

    def source(self, through: Collection[str] = COPIES) -> "Node":
        """The operation that computed these values, before they were copied about."""
        node = self
        while node.op in through and node.parents:
            node = node.parents[-1 if node.op == "copy" else 0]
        return node

    def ancestors(self, stop: Collection[str] = ()) -> set["Node"]:
        """Itself and what it was computed from, back to any of the operations in `stop`."""
        found, pending = {self}, [self]
        while pending:
            if (node := pending.pop()).op not in stop:
                pending += (fresh := set(node.parents) - found)
                found |= fresh
        return found


class Call(NamedTuple):
    """A call of the model, or of a part of it, from outside."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    training: bool


Watcher = Callable[["Graph", Node, tuple[Any, ...], Tensor], None]


def address(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr() or id(tensor)
    except (RuntimeError, NotImplementedError):  # Sparse tensors and subclasses have no storage.
        return id(tensor)


class Graph:
    """Values are told apart by their memory. Each watcher sees every operation as it happens."""

    def __init__(
        self,
        paths: Mapping[int, str],
        features: Mapping[str, Tensor],
        watchers: Collection[Watcher] = (),
        before_write: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.nodes: list[Node] = []
        self.weights: dict[Tensor, Node] = {}  # In the order of their first use
        self.calls: list[Call] = []
        self._paths, self._watchers, self._before_write = paths, watchers, before_write
        self._inside: list[str] = []
        self._inputs: list[Tensor] = []
        self._at = {
            address(one): Node("batch", features=frozenset([name]), shape=tuple(one.shape))
            for name, one in features.items()
        }

    def node_of(self, tensor: Tensor) -> Node:
        node = self._at.get(key := address(tensor))
        is_leaf = not node and tensor.requires_grad and tensor.is_leaf
        if (is_leaf or isinstance(tensor, nn.Parameter)) and tensor not in self.weights:
            if not node or node.op != "weight":
                node = self._at[key] = Node("weight", learned=True, shape=tuple(tensor.shape))
                node.module, node.line = self._module(), _users_line()
            self.weights[tensor] = node
        return node or Node("constant", shape=tuple(tensor.shape))

    @contextmanager
    def recording(self) -> Iterator[None]:
        with (
            torch_modules.register_module_forward_pre_hook(self._enter),
            torch_modules.register_module_forward_hook(self._leave, always_call=True),
            private.intercepting(self._run, "Checking a program"),
        ):
            yield

    def _module(self) -> str | None:
        return self._inside[-1] if self._inside else None

    def _enter(self, module: nn.Module, args: Any) -> None:
        if id(module) in self._paths:
            if not self._inside:
                self._inputs = [one for one in tensors_in(args) if self.node_of(one).is_data]
            self._inside.append(self._paths[id(module)])

    def _leave(self, module: nn.Module, _: Any, output: Any) -> None:
        if id(module) in self._paths and self._inside:
            self._inside.pop()
            if not self._inside:
                floats = [one for one in tensors_in(output) if one.is_floating_point() and one.ndim]
                self.calls.append(Call(self._inputs, list(map(sketch, floats)), module.training))

    def _run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = operator.__name__.partition(".")[0]
        op, operands = name.removesuffix("_"), tensors_in([args, kwargs])
        parents = tuple(map(self.node_of, operands))
        writes = op != name or "out" in kwargs
        for written in tensors_in(kwargs.get("out", args[:1])) if writes else ():
            self._before_write(address(written))
        result = operator(*args, **kwargs)
        if not (outputs := tensors_in(result)):
            return result
        if op == "lift_fresh" or op.endswith("_like") or op.startswith("new_"):
            parents, operands = (), []
        node = Node(
            op,
            parents,
            frozenset().union(*(one.features for one in parents)),
            any(one.learned for one in parents),
            () if outputs[0].is_nested else tuple(outputs[0].shape),
            self._module(),
            _users_line(),
        )
        viewed = () if writes else set(map(address, operands))
        fresh = [key for key in map(address, outputs) if key not in viewed]
        node.facts["is_view"] = not fresh
        self.nodes.append(node)
        for watcher in self._watchers:
            watcher(self, node, args, outputs[0])
        self._at.update(dict.fromkeys(fresh, node))
        return result


def sketch(tensor: Tensor) -> Tensor:
    """Enough of a tensor to tell whether it changed. Logits may be too large to keep."""
    wide = tensor.ndim > 1 and tensor.size(-1) > 1024
    return (tensor[..., :256] if wide else tensor).detach().to(torch.float32, copy=True)


def _users_line() -> str:
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_name != "_call_users_code":
        file = frame.f_code.co_filename
        standard = file.startswith(_STANDARD) and "-packages" not in file
        if not (file.startswith(_NOT_USERS) or standard):
            return f"{file.rpartition(os.sep)[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return ""
