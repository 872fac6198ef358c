"""Puts live objects back as they were: after a failed step, an evaluation, a trial or a replay.

The objects themselves are not copied, since an optimizer, a closure or a hook may refer to them,
and some cannot be.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from glassrun._core.generators import Generator, generators_in, is_generator, set_state, state_of
from glassrun._core.reachable import globals_of, holds_state, reachable, variables_of
from glassrun._torch.modules import all_modules, own_buffers, own_weights, unsaved_buffers
from glassrun._torch.nested import cloned
from glassrun._torch.shards import local_part

_CONSTANT_BYTES = 64 << 20


class Snapshot:
    """Add what may change, and then call `restore` any number of times, or leave a `with` block.

    A snapshot that follows an `earlier` one shares its copies of the tensors that are the same.
    """

    def __init__(self, earlier: "Snapshot | None" = None) -> None:
        self.weights: dict[int, Tensor] = {}  # In an order that is the same on every process
        self.trained: list[bool] = []  # Whether each of those was
        self.paths: dict[int, str] = {}  # Of what `add_reachable` found, by id
        self.objects: list[Any] = []
        self._tables: list[tuple[Any, Any]] = []
        self._values: dict[int, tuple[Tensor, Tensor, Tensor]] = {}  # Tensor, memory and copy
        self._uncopied: dict[int, list[Tensor]] = {}
        self._callbacks: list[Callable[[], Any]] = []
        self._earlier, self._room = earlier, _CONSTANT_BYTES

    @classmethod
    def of_forward_pass(cls, model: nn.Module, loss: Any = None) -> Self:
        """Of all that calling a model or a loss changes, such as statistics or a hidden state."""
        snapshot = cls()
        snapshot.add_module(model)
        for module in all_modules(model):
            for name in unsaved_buffers(module):
                snapshot.add_values(own_buffers(module).get(name))
            # An embedding with `max_norm` rescales the rows that it looks up, in place.
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                snapshot.add_values(module.weight)
        snapshot.add_state(loss)
        snapshot.add_generators(generators_in({"model": model, "loss": loss}).values())
        return snapshot

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.restore()

    def add_module(self, model: nn.Module) -> None:
        """Its attributes, modes, saved buffers and frozen flags. Each step pays for this."""
        tables = self._tables
        for module in all_modules(model):
            tables.append((table := module.__dict__, table.copy()))
            for weight in own_weights(module).values():
                if weight is not None:
                    self.add_flag(weight)
            if buffers := own_buffers(module):
                tables.append((buffers, buffers.copy()))
                for name in buffers.keys() - unsaved_buffers(module):
                    self.add_values(buffers[name])

    def add_flag(self, weight: Tensor) -> None:
        if id(weight) not in self.weights:
            self.weights[id(weight)] = weight
            self.trained.append(weight.requires_grad)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """Its settings and its state, but not the weights that it moves."""
        for group in optimizer.param_groups:
            self.add_container(group)
        state = optimizer.state
        before = cloned(state)
        self.add_callback(lambda: _refill(state, cloned(before)))

    def add_container(self, container: Any) -> None:
        items = dict(container) if isinstance(container, dict) else list(container)
        self._tables.append((container, items))

    def add_values(self, tensor: Tensor | None) -> None:
        if tensor is not None and id(tensor) not in self._values and _has_values(tensor):
            memory = local_part(tensor.detach())
            self._values[id(tensor)] = tensor, memory, memory.clone()

    def add_state(self, owner: Any) -> None:
        """What its `state_dict` holds, if it has one."""
        if hasattr(owner, "load_state_dict"):
            part = Stateful(owner)
            before = cloned(part.state_dict())
            self.add_callback(lambda: part.load_state_dict(cloned(before)))

    def add_generators(self, generators: Iterable[Generator]) -> None:
        for generator in generators:
            self.add_callback(set_state, generator, state_of(generator))

    def add_callback(self, undo: Callable[..., Any], *arguments: Any) -> None:
        self._callbacks.append(functools.partial(undo, *arguments))

    def add_reachable(self, roots: Mapping[str, Any]) -> None:
        """Everything that these hold and use: attributes, closures, tensors and generators.

        Of what does not train, such as frozen weights and data, only the first 64 MB are copied,
        unless `before_write` is told that more is about to change.
        """
        for path, value in reachable(roots, self.paths, through_classes=True):
            self.paths[id(value)] = path
            self.objects.append(value)
            self._add_object(value)

    def iterators(self) -> list[str]:
        """The paths of those that were reached, which cannot be put back."""
        one_shot = (one for one in self.objects if isinstance(one, Iterator))
        return [self.paths[id(one)] for one in one_shot if not holds_state(one)]

    def before_write(self, address: int) -> None:
        """`address` is that of a tensor's storage."""
        for tensor in self._uncopied.pop(address, ()):
            self._copy_to_host(tensor)
        if self._earlier:
            self._earlier.before_write(address)

    def before_writes_to(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._values and _is_dense(tensor):
                self.before_write(tensor.untyped_storage().data_ptr())

    def is_constant(self, value: Any) -> bool:
        """Whether it is a tensor that was too large to copy, and that nothing has written to."""
        is_dense = isinstance(value, Tensor) and _is_dense(value)
        return is_dense and value.untyped_storage().data_ptr() in self._uncopied

    def value_of(self, tensor: Tensor) -> Tensor:
        known = self._values.get(id(tensor))
        return known[2].to(tensor.device) if known else tensor.detach()

    def restore(self) -> None:
        """What was added first is put back last, so the oldest value of anything wins."""
        for container, items in reversed(self._tables):
            _refill(container, items)
        for weight, trained in zip(self.weights.values(), self.trained, strict=True):
            weight.requires_grad = trained
        for undo in reversed(self._callbacks):
            undo()
        for _, memory, values in reversed(self._values.values()):
            if memory.is_sparse or not _is_broadcast(memory):
                with torch.inference_mode(memory.is_inference()):
                    memory.copy_(values)

    def _add_object(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._add_tensor(value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and self._has_room(value.nbytes):
                self.add_callback(np.copyto, value, value.copy())
        elif is_generator(value):
            self.add_generators([value])
        elif isinstance(value, dict | list | set | deque):
            self.add_container(value)
        elif isinstance(value, FunctionType):
            for _, cell in variables_of(value):
                self.add_callback(setattr, cell, "cell_contents", cell.cell_contents)
            self.add_callback(value.__globals__.update, globals_of(value))
            self.add_container(vars(value))
        elif hasattr(value, "__dict__") and holds_state(value):
            self.add_container(vars(value))

    def _add_tensor(self, tensor: Tensor) -> None:
        is_computed = tensor.requires_grad and not tensor.is_leaf
        if not _has_values(tensor) or tensor.is_inference() or is_computed:
            return
        gradient = None if tensor.grad is None else tensor.grad.clone()
        self.add_callback(_reseat, tensor, tensor.data, tensor.requires_grad, gradient)
        if not _is_dense(tensor):
            return
        if tensor.requires_grad or self._has_room(tensor.nbytes):
            self._copy_to_host(tensor)
        else:
            self._uncopied.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)

    def _has_room(self, size: int) -> bool:
        fits = size <= self._room
        self._room -= size if fits else 0
        return fits

    def _copy_to_host(self, tensor: Tensor) -> None:
        values = tensor.detach().to("cpu", copy=True)
        known = self._earlier.value_of(tensor) if self._earlier else None
        if known is not None and known.is_cpu and known.data_ptr() != tensor.data_ptr():
            values = known if known.dtype == values.dtype and torch.equal(known, values) else values
        self._values[id(tensor)] = tensor, tensor.data, values


class Stateful:
    """A loss, a rule or a hook that has a `state_dict`. A module's frozen weights are not state."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def state_dict(self) -> Any:
        if not isinstance(self.owner, nn.Module):
            return self.owner.state_dict()
        state = self.owner.state_dict(keep_vars=True).items()
        return {k: v for k, v in state if not isinstance(v, nn.Parameter) or v.requires_grad}

    def load_state_dict(self, saved: Any) -> None:
        lenient = {"strict": False} if isinstance(self.owner, nn.Module) else {}
        self.owner.load_state_dict(saved, **lenient)


def _has_values(tensor: Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or tensor.is_meta)


def _is_dense(tensor: Tensor) -> bool:
    return _has_values(tensor) and tensor.layout is torch.strided and not _is_broadcast(tensor)


def _is_broadcast(tensor: Tensor) -> bool:
    """Several of its entries share their memory, so it cannot be written to."""
    if tensor.layout is not torch.strided:
        return False
    return any(
        size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _refill(container: Any, items: Any) -> None:
    """One that is as it was is left alone, since another thread may be reading it."""
    is_mapping = isinstance(container, dict)
    now = [*container, *container.values()] if is_mapping else container
    then = [*items, *items.values()] if is_mapping else items
    if len(now) != len(then) or any(a is not b for a, b in zip(now, then, strict=True)):
        container.clear()
        (container.update if is_mapping or isinstance(container, set) else container.extend)(items)


def _reseat(tensor: Tensor, memory: Tensor, trains: bool, gradient: Tensor | None) -> None:
    tensor.grad = None
    if isinstance(tensor, nn.Parameter):
        tensor.data = memory
    if tensor.requires_grad != trains and tensor.is_leaf:
        tensor.requires_grad = trains
    tensor.grad = None if gradient is None else gradient.clone()
