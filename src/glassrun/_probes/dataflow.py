"""The graph of a model, as seen by watching one forward pass."""

import inspect
import reprlib
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from glassrun._probes.rehearsal import Undo, memory_of, stand_in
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


class _Scope(NamedTuple):
    module: nn.Module | None
    prefix: str
    names: dict[int, str]  # of the modules, parameters and buffers within, by id


def watch(model: Any, given: Any) -> list[Node]:
    """What `model` computes from these inputs in evaluation mode. Nothing is changed by it."""
    model, given = stand_in((model, given), {})
    args, kwargs = _arguments(model.forward if isinstance(model, nn.Module) else model, given)
    inputs = [*_named_tensors("", args[0] if len(args) == 1 else args), *_named_tensors("", kwargs)]
    weights = [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []
    with _undisturbed([*weights, *(tensor for _, tensor in inputs)]), Undo(weights) as undo:
        watcher = _Watcher(undo)
        for name, tensor in inputs:
            watcher.add("input/", name or "x", "Input", [], [tensor])
        with (
            all_modules.register_module_forward_pre_hook(watcher.enter),
            all_modules.register_module_forward_hook(watcher.leave, always_call=True),
            private.intercepting(watcher.run_operator, private.GRAPHS),
            watcher,
        ):
            outputs = model(*args, **kwargs)
        for name, tensor in _named_tensors("", outputs):
            watcher.add("output/", name or "y", "Output", watcher.sources([tensor]), [tensor])
    return watcher.nodes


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
def _undisturbed(tensors: list[Tensor]) -> Iterator[None]:
    """Put the global generators back afterwards, compile nothing, and leave warnings for later."""
    with ExitStack() as stack:
        stack.enter_context(globals_preserved())
        for device in {one.device for one in tensors if one.device.type not in ("cpu", "meta")}:
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield


class _Watcher(TorchFunctionMode):
    """Makes a node of each call to PyTorch, and of each operator that runs outside such a call."""

    def __init__(self, undo: Undo) -> None:
        self.nodes: list[Node] = []
        self._undo = undo
        self._thread = threading.get_ident()
        self._scopes = [_Scope(None, "", {})]
        self._names: dict[nn.Module, dict[int, str]] = {}
        self._uses: Counter[str] = Counter()
        # Activations are not kept alive. With each source is its node's place in `nodes`.
        self._makers: dict[int, tuple[weakref.ref[Tensor], int, str]] = {}
        self._writers: weakref.WeakKeyDictionary[object, tuple[int, str]]
        self._writers = weakref.WeakKeyDictionary()
        self._written: list[Tensor] | None = None  # by the call in progress

    def enter(self, module: nn.Module, inputs: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        if module not in self._names:
            members = [*module.named_modules(), *module.named_parameters(), *module.named_buffers()]
            self._names[module] = {id(member): name for name, member in members}
        name = self._name_of(module)
        label = f"{type(module).__name__}[{name}]" if name else type(module).__name__
        prefix = f"{self._scopes[-1].prefix}{label.translate(_RESERVED)}/"
        self._scopes.append(_Scope(module, prefix, self._names[module]))

    def leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if threading.get_ident() == self._thread and self._scopes[-1].module is module:
            self._scopes.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._undo.before_function(func, args)
        with self._node(func, args, kwargs or {}) as results:
            results.append(func(*args, **kwargs or {}))
        return results[0]

    def run_operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        with self._node(operator, args, kwargs) as results:
            result, written = self._undo.run(operator, args, kwargs)
            results.append(result)
            if self._written is not None:
                self._written += written
        return result

    @contextmanager
    def _node(self, function: Any, args: Any, kwargs: Any) -> Iterator[list[Any]]:
        """The block appends the call's result. Calls within it are part of the same node."""
        results: list[Any] = []
        if self._written is not None:
            yield results
            return
        written = self._written = []
        try:
            yield results
            if outputs := tensors_in(results) or written:
                label, operation = _names_of(function)
                inputs = self.sources(tensors_in((args, kwargs)))
                details = _settings(args, kwargs)
                name = self.add(self._scopes[-1].prefix, label, operation, inputs, outputs, details)
                for memory in map(memory_of, written):
                    if isinstance(memory, torch.UntypedStorage):
                        self._writers[memory] = len(self.nodes), name
        finally:
            self._written = None

    def add(
        self,
        prefix: str,
        label: str,
        operation: str,
        inputs: list[str],
        outputs: list[Tensor],
        details: str = "",
    ) -> str:
        name = base = prefix + label.translate(_RESERVED)
        while self._uses[name]:
            name = f"{base}_{self._uses[base]}"
            self._uses[base] += 1
        self._uses[name] += 1
        shapes = [() if is_lazy(one) or one.is_nested else tuple(one.shape) for one in outputs]
        self.nodes.append(Node(name, operation, inputs, shapes, details or str(outputs[0].dtype)))
        for index, tensor in enumerate(outputs if operation != "Output" else ()):
            source = f"{name}:{index}" if index else name
            self._makers[id(tensor)] = weakref.ref(tensor), len(self.nodes), source
        return name

    def sources(self, tensors: list[Tensor]) -> list[str]:
        """The nodes that made the tensors, and any that wrote to their memory since."""
        found = []
        for tensor in tensors:
            if id(tensor) not in self._makers or self._makers[id(tensor)][0]() is not tensor:
                name = self._name_of(tensor)
                kind = "Parameter" if isinstance(tensor, nn.Parameter) else name and "Buffer"
                self.add(self._scopes[-1].prefix, name or "constant", kind or "Const", [], [tensor])
            _, made, maker = self._makers[id(tensor)]
            changed, writer = self._writers.get(memory_of(tensor), (0, ""))
            found += [maker, writer] if changed > made else [maker]
        return list(dict.fromkeys(found))

    def _name_of(self, member: object) -> str:
        """Its path from the innermost running module that holds it."""
        paths = (scope.names.get(id(member)) for scope in reversed(self._scopes))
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
