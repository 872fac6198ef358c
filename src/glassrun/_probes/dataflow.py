"""The graph of a model, as seen by watching one forward pass."""

import inspect
import reprlib
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from glassrun._core.generators import generators_in, is_generator
from glassrun._core.snapshot import Snapshot
from glassrun._probes.stand_in import stand_in
from glassrun._probes.tracing import Operation, Tracer, memory_of
from glassrun._torch import private
from glassrun._torch.nested import parts_of, tensors_in
from glassrun._torch.seeding import globals_preserved

# In the name of a node, these separate scopes, choose an output and mark an edge of control.
_RESERVED = str.maketrans("/:^", "___")


class Node(NamedTuple):
    name: str  # within its modules, as in `Net/Linear[head]/linear`
    operation: str
    inputs: list[str]  # names of nodes, with `:1` for a second output
    shapes: list[tuple[int, ...]]
    details: str


def watch(model: Any, given: Any) -> list[Node]:
    """What `model` computes from these inputs in evaluation mode. Nothing is changed by it."""
    model, given = stand_in((model, given), {})
    args, kwargs = _arguments(model.forward if isinstance(model, nn.Module) else model, given)
    inputs = [*_named_tensors("", args[0] if len(args) == 1 else args), *_named_tensors("", kwargs)]
    weights = [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []
    with _undisturbed([*weights, *(tensor for _, tensor in inputs)]) as snapshot:
        snapshot.add_generators(generators_in({"model": model, "inputs": given}).values())
        graph = _Graph(snapshot)
        for name, tensor in inputs:
            graph.add(name or "x", "Input", [], [tensor], scope="input/")
        with graph.following_modules(), graph.tracing(private.GRAPHS), graph:
            outputs = model(*args, **kwargs)
        for name, tensor in _named_tensors("", outputs):
            graph.add(name or "y", "Output", graph.sources([tensor]), [tensor], scope="output/")
    return graph.nodes


def _arguments(forward: Any, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A sequence is spread over the parameters, as is a mapping whose keys name them."""
    if inputs is None:
        return (), {}
    with suppress(TypeError, ValueError):
        if isinstance(inputs, Mapping):
            inspect.signature(forward).bind(**inputs)
            return (), dict(inputs)
    if isinstance(inputs, list | tuple):
        try:
            inspect.signature(forward).bind(*inputs)
        except TypeError:
            return (inputs,), {}
        except ValueError:  # Scripted modules have no signature.
            pass
        return tuple(inputs), {}
    return (inputs,), {}


@contextmanager
def _undisturbed(tensors: list[Tensor]) -> Iterator[Snapshot]:
    """Put gradients and generators back afterwards, compile nothing, and show no warning."""
    with Snapshot() as snapshot, ExitStack() as stack:
        for weight in tensors:
            if isinstance(weight, nn.Parameter) and not is_lazy(weight):
                snapshot.add_flag(weight)
                snapshot.add_callback(setattr, weight, "grad", weight.grad)
        stack.enter_context(globals_preserved())
        for device in {one.device for one in tensors if one.device.type not in ("cpu", "meta")}:
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield snapshot


class _Graph(Tracer, TorchFunctionMode):
    """Makes a node of each call to PyTorch, and of each operator that runs outside such a call.

    A stand-in shares the model's memory, so `snapshot` gets whatever is about to be overwritten.
    `by_memory` has the last node that wrote there, with its place in `nodes`.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self._snapshot = snapshot
        self._scopes = [""]  # by depth
        self._names: dict[nn.Module, dict[int, str]] = {}  # of all that a module holds, by id
        self._uses: Counter[str] = Counter()
        self._makers: Any = WeakIdKeyDictionary()  # as `by_memory`, for the node that made a tensor
        self._new_memory: Any = WeakIdKeyDictionary()
        self._written: list[Tensor] | None = None  # by the call in progress

    def on_enter(self, module: nn.Module, args: Any) -> None:
        if module not in self._names:
            members = [*module.named_modules(), *module.named_parameters(), *module.named_buffers()]
            self._names[module] = {id(member): name for name, member in members}
        name, depth = self._name_of(module), len(self.modules)
        label = f"{type(module).__name__}[{name}]" if name else type(module).__name__
        self._scopes[depth + 1 :] = [f"{self._scopes[depth]}{label.translate(_RESERVED)}/"]
        super().on_enter(module, args)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is Tensor.data and func.__name__ == "__set__":
            # `weight.data = ...` reaches no operator.
            self._snapshot.add_callback(setattr, args[0], "data", args[0].data)
        return self._call(func, args, kwargs or {})

    def on_operation(self, operation: Operation) -> Any:
        operator, args, kwargs = operation[:3]
        for tensor in operation.written:
            if memory_of(tensor) not in self._new_memory:
                self._snapshot.add_values(tensor)
        self._snapshot.add_generators(filter(is_generator, (*args, *kwargs.values())))
        result = self._call(operator, args, kwargs, operation.written)
        self._new_memory.update((memory, True) for memory in operation.new_memory(result))
        return result

    def _call(self, function: Any, args: Any, kwargs: Any, writes: Sequence[Tensor] = ()) -> Any:
        """Calls within this one are part of the same node."""
        if self._written is not None:
            self._written += writes
            return function(*args, **kwargs)
        written = self._written = [*writes]
        try:
            result = function(*args, **kwargs)
            if outputs := tensors_in(result) or written:
                inputs = self.sources(tensors_in((args, kwargs)))
                name = self.add(*_names_of(function), inputs, outputs, _settings(args, kwargs))
                for tensor in written:
                    self.by_memory[memory_of(tensor)] = len(self.nodes), name
            return result
        finally:
            self._written = None

    def add(
        self,
        label: str,
        operation: str,
        inputs: list[str],
        outputs: list[Tensor],
        details: str = "",
        scope: str = "",
    ) -> str:
        name = base = (scope or self._scopes[len(self.modules)]) + label.translate(_RESERVED)
        while self._uses[name]:
            name = f"{base}_{self._uses[base]}"
            self._uses[base] += 1
        self._uses[name] += 1
        shapes = [() if is_lazy(one) or one.is_nested else tuple(one.shape) for one in outputs]
        self.nodes.append(Node(name, operation, inputs, shapes, details or str(outputs[0].dtype)))
        for index, tensor in enumerate(outputs if operation != "Output" else ()):
            self._makers[tensor] = len(self.nodes), f"{name}:{index}" if index else name
        return name

    def sources(self, tensors: list[Tensor]) -> list[str]:
        """The nodes that made the tensors, and any that wrote to their memory since."""
        found = []
        for tensor in tensors:
            if tensor not in self._makers:
                name = self._name_of(tensor)
                kind = "Parameter" if isinstance(tensor, nn.Parameter) else name and "Buffer"
                self.add(name or "constant", kind or "Const", [], [tensor])
            made, maker = self._makers[tensor]
            changed, writer = self.by_memory.get(memory_of(tensor), (0, ""))
            found += [maker, writer] if changed > made else [maker]
        return list(dict.fromkeys(found))

    def _name_of(self, member: object) -> str:
        """Its path from the innermost running module that holds it."""
        paths = (self._names[module].get(id(member)) for module in reversed(self.modules))
        return next(filter(None, paths), "")


def _names_of(function: Any) -> tuple[str, str]:
    """A label, and the operator's full name where the function is one."""
    name = getattr(function, "__name__", type(function).__name__).partition(".")[0]
    if name == "__get__":  # a property, such as `mT`
        owner = function.__self__
        name = getattr(owner, "fget", owner).__name__
    if name.startswith("__"):
        name = name.strip("_")
    return name, f"aten::{name}" if hasattr(torch.ops.aten, name) else name


def _settings(args: Any, kwargs: Any) -> str:
    given = [*(("", value) for value in args), *((f"{k}=", v) for k, v in kwargs.items())]
    return ", ".join(key + reprlib.repr(value) for key, value in given if not tensors_in(value))


def _named_tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
        return
    # Of other objects, only what they hold directly: they may lead anywhere.
    held = getattr(value, "__dict__", {}).items()
    direct = [(k, part) for k, part in held if isinstance(part, Tensor | Mapping | list | tuple)]
    for key, part in list(parts_of(value)) or direct:
        yield from _named_tensors(f"{name}.{key}" if name else str(key), part)
