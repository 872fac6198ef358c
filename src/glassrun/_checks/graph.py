"""The operations of one pass, as a graph that says where each value came from."""

import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from glassrun._probes.tracing import Operation, Tracer, frames_within, is_users, memory_of
from glassrun._torch.nested import tensors_in

PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution"}
LAYERS = PRODUCTS | {"rnn", "embedding", "_embedding_bag", "linear_backward"}
COPIES = {"clone", "_to_copy", "copy"}
SELECTIONS = {"index", "index_select", "masked_select"}
DRAWS = {
    *("bernoulli", "native_dropout", "rand", "rand_like", "randn", "randn_like", "randint"),
    *("randint_like", "randperm", "normal", "uniform", "random", "exponential", "multinomial"),
}
# Devices have operators of their own for these. The checks know each by one name.
_NAMES = {
    **dict.fromkeys(("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn", "_lstm_mps"), "rnn"),
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"), "batch_norm"),
}
_FEATURE = "Checking a program"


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


class Graph(Tracer):
    """Values are told apart by their memory. Each watcher sees every operation as it happens."""

    def __init__(
        self,
        paths: Mapping[int, str],
        features: Mapping[str, Tensor],
        watchers: Collection[Watcher] = (),
        before_write: Callable[[int], None] = lambda _: None,
    ) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.weights: dict[Tensor, Node] = {}  # In the order of their first use
        self.calls: list[Call] = []
        self._paths, self._watchers, self._before_write = paths, watchers, before_write
        self._inputs: list[Tensor] = []
        for name, one in features.items():
            node = Node("batch", features=frozenset([name]), shape=tuple(one.shape))
            self.by_memory[memory_of(one)] = node

    def node_of(self, tensor: Tensor) -> Node:
        node: Node | None = self.by_memory.get(memory := memory_of(tensor))
        is_leaf = not node and tensor.requires_grad and tensor.is_leaf
        if (is_leaf or isinstance(tensor, nn.Parameter)) and tensor not in self.weights:
            if not node or node.op != "weight":
                node = Node("weight", learned=True, shape=tuple(tensor.shape))
                node.module, node.line = self._module(), _users_line()
                self.by_memory[memory] = node
            self.weights[tensor] = node
        return node or Node("constant", shape=tuple(tensor.shape))

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self.following_modules(), self.tracing(_FEATURE):
            yield

    def on_enter(self, module: nn.Module, args: Any) -> None:
        if id(module) in self._paths:
            if not self.modules:
                self._inputs = [one for one in tensors_in(args) if self.node_of(one).is_data]
            super().on_enter(module, args)

    def on_leave(self, module: nn.Module, output: Any) -> None:
        super().on_leave(module, output)
        if not self.modules:
            floats = [one for one in tensors_in(output) if one.is_floating_point() and one.ndim]
            self.calls.append(Call(self._inputs, list(map(sketch, floats)), module.training))

    def on_operation(self, operation: Operation) -> Any:
        if operation.name == "linear" and _is_plain_linear(*operation.args):
            with self.tracing(_FEATURE):
                return _linear(*operation.args)
        op = _NAMES.get(operation.name, operation.name.removesuffix("_"))
        parents = tuple(map(self.node_of, operation.inputs))
        for tensor in operation.written:
            with suppress(RuntimeError):  # Sparse tensors and subclasses have no address.
                self._before_write(tensor.untyped_storage().data_ptr())
        if not (outputs := tensors_in(result := operation.run())):
            return result
        if op == "lift_fresh" or op.endswith("_like") or op.startswith("new_"):
            parents = ()
        node = Node(
            op,
            parents,
            frozenset().union(*(one.features for one in parents)),
            any(one.learned for one in parents),
            () if outputs[0].is_nested else tuple(outputs[0].shape),
            self._module(),
            _users_line(),
        )
        are_all_fresh = operation.written or not parents
        fresh = list(map(memory_of, outputs)) if are_all_fresh else operation.new_memory(result)
        node.facts["is_view"] = not fresh
        self.nodes.append(node)
        for watcher in self._watchers:
            watcher(self, node, operation.args, outputs[0])
        self.by_memory.update((memory, node) for memory in fresh)
        return result

    def _module(self) -> str | None:
        return self._paths[id(self.modules[-1])] if self.modules else None


def _is_plain_linear(given: Tensor, weight: Tensor, _: Tensor | None = None) -> bool:
    return given.layout is torch.strided and not given.is_nested and weight.ndim == 2


def _linear(given: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """MPS keeps this operator whole. These are the parts that other devices show."""
    if not given.is_contiguous():
        given = given.clone(memory_format=torch.contiguous_format)
    rows = given.view(-1, given.size(-1))
    product = rows.mm(weight.t()) if bias is None else torch.addmm(bias, rows, weight.t())
    return product.view(*given.shape[:-1], len(weight))


def sketch(tensor: Tensor) -> Tensor:
    """Enough of a tensor to tell whether it changed. Logits may be too large to keep."""
    wide = tensor.ndim > 1 and tensor.size(-1) > 1024
    return (tensor[..., :256] if wide else tensor).detach().to(torch.float32, copy=True)


def _users_line() -> str:
    for frame in frames_within("_call_users_code", sys._getframe(1)):
        if is_users(file := frame.f_code.co_filename):
            return f"{file.rpartition(os.sep)[2]}:{frame.f_lineno}"
    return ""
