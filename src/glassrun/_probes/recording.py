"""How a value travels from the line that made it to this thread's captures.

Eager code hands it over directly. Traced code (`torch.compile`, `torch.cond`,
`torch.while_loop`) cannot touch Python lists, so it calls custom operators that stay in the graph.
Patterns are applied on arrival, so one watched graph serves them all.
"""

import ast
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from glassrun._probes import attention
from glassrun._torch import private


class Listener(Protocol):
    """`scope` is the `id` of the running module. An empty `name` stands for its output."""

    wants_gradients: bool

    def wants(self, scope: int, name: str) -> bool: ...

    def receive(self, scope: int, name: str, value: Any, *, traced: bool) -> None: ...

    def receive_gradient(self, scope: int, name: str, value: Tensor, gradient: Tensor) -> None: ...


def _tag(module: nn.Module | None) -> Tensor:
    # A constant would be baked into the graph. A tensor lets equal layers share one compilation.
    with torch.inference_mode(False):
        return torch.tensor(id(module), device="cpu")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        # Compiled code is guarded on these two flags, so it recompiles once when each is first set.
        self.watching = False
        self.gradients = False
        self.scopes = [_tag(None)]  # the modules that are running, innermost last


_thread = _Thread()


def probe(name: str, tensor: Tensor) -> Tensor:
    """Offer `tensor` to `capture` under `name`, and return it. Inert when nobody is watching.

    scores = probe("scores", queries @ keys.mT)
    """
    if not _thread.watching:
        return tensor
    return _offer(name, tensor)  # type: ignore[no-any-return]


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` as plain tuples and dicts, with its tensors mapped and None for other objects."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {str(key): map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):  # The compiler of PyTorch 2.9 cannot read a union.
        return tuple([map_tensors(function, item) for item in value])
    if value is not None and dataclasses.is_dataclass(value):  # 2.11 cannot compile it for None
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return map_tensors(function, fields)
    return None


def _offer(name: str, value: Any) -> Any:
    if private.is_exporting() or torch.jit.is_tracing():
        return value
    scope = _thread.scopes[-1]
    if not torch.compiler.is_dynamo_compiling():
        _deliver(scope, name, value, traced=False)
        return value
    tensors: list[Tensor] = []

    def number(tensor: Tensor) -> int:
        tensors.append(tensor.detach())
        return len(tensors) - 1

    layout = repr(map_tensors(number, value))
    torch.ops.glassrun.record(scope, name, layout, tensors)
    if _thread.gradients and torch.is_grad_enabled():
        return private.tree_map_only(
            Tensor, lambda leaf: _tap(scope, name, leaf) if leaf.requires_grad else leaf, value
        )
    return value


def _offer_if_wanted(name: str, compute: Callable[[], Tensor]) -> None:
    """For a value that the model itself never makes, and that takes time to work out."""
    if _thread.watching and not torch.jit.is_tracing():
        scope = int(_thread.scopes[-1])
        if any(listener.wants(scope, name) for listener in _thread.listeners):
            _thread.watching = False
            try:
                value = compute()
            finally:
                _thread.watching = True
            _offer(name, value)


def _deliver(scope: Tensor, name: str, value: Any, *, traced: bool) -> None:
    # A line that runs during a backward pass is being recomputed, and has been recorded before.
    if private.current_backward_pass() == -1:
        for listener in _thread.listeners:
            listener.receive(scope.tolist(), name, value, traced=traced)  # type: ignore[arg-type]


def _record(scope: Tensor, name: str, layout: str, tensors: list[Tensor]) -> None:
    numbers = ast.literal_eval(layout)
    _deliver(scope, name, private.tree_map_only(int, tensors.__getitem__, numbers), traced=True)


def _record_gradient(scope: Tensor, name: str, value: Tensor, gradient: Tensor) -> None:
    for listener in _thread.listeners:
        listener.receive_gradient(int(scope), name, value, gradient)


def _define_lasting_operator(function: Callable[..., None], name: str) -> None:
    """An operator with no result, which the compiler is told not to drop."""
    schema = torch.library.infer_schema(function, mutates_args=())
    torch.library.define(f"glassrun::{name}", schema)
    torch.library.impl(f"glassrun::{name}", "default", function)
    torch.library.register_fake(
        f"glassrun::{name}", lambda *_: private.keep_in_inductor("glassrun")
    )
    torch.fx.node.has_side_effect(getattr(torch.ops.glassrun, name).default)


_define_lasting_operator(_record, "record")
_define_lasting_operator(_record_gradient, "record_gradient")


@torch.library.custom_op("glassrun::tap", mutates_args=())
def _tap(scope: Tensor, name: str, value: Tensor) -> Tensor:
    """The identity, with a backward pass that reports the gradient."""
    return value.clone()


def _before_tap_backward(ctx: Any, inputs: tuple[Tensor, str, Tensor], output: Tensor) -> None:
    scope, ctx.probe_name, value = inputs
    ctx.save_for_backward(scope, value.detach().clone())


def _tap_backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
    scope, value = ctx.saved_tensors
    torch.ops.glassrun.record_gradient(scope, ctx.probe_name, value, gradient.detach())
    return None, None, gradient


_tap.register_fake(lambda scope, name, value: torch.empty_like(value))
_tap.register_autograd(_tap_backward, setup_context=_before_tap_backward)


def _change_scopes(change: Callable[[list[Tensor]], object]) -> None:
    if torch.compiler.is_dynamo_compiling():
        # Control flow forbids side effects. These come in pairs that cancel within the branch.
        private.with_side_effects(change, _thread.scopes)
    else:
        change(_thread.scopes)


class _Scope:
    """The hooks that say which module is running, and offer its output."""

    # Compiled code is guarded on the keys of hooks, and `register_forward_hook` never reuses one.
    KEY = -1
    tag: Tensor | None = None

    def __init__(self, module: nn.Module) -> None:
        self.tag = _tag(module)
        self.watchers = 0
        for table, entry in zip(_hook_tables(module), (self.enter, self.leave, True), strict=True):
            table[self.KEY] = entry
        # Compiled code does not notice a first hook, but it does notice `forward` on the instance.
        self.shadows_forward = "forward" not in vars(module)
        vars(module)["forward"] = module.forward

    def __getstate__(self) -> dict[str, Any]:
        return {}  # the hooks of a copy of the module stay inert

    def enter(self, module: nn.Module, inputs: Any) -> None:
        if _thread.watching and (tag := self.tag) is not None:
            _change_scopes(lambda scopes: scopes.append(tag))

    def leave(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        if not _thread.watching or _thread.scopes[-1] is not self.tag:
            return None
        try:
            return None if output is None else _offer("", output)
        finally:
            _change_scopes(lambda scopes: scopes.pop())

    def remove(self, module: nn.Module) -> None:
        for table in _hook_tables(module):
            table.pop(self.KEY, None)
        if self.shadows_forward:
            del vars(module)["forward"]


def _hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    names = ("_forward_pre_hooks", "_forward_hooks", "_forward_hooks_always_called")
    return [private.member(module, name) for name in names]


private.never_compile_alone(probe, _Scope.enter, _Scope.leave)

_lock = threading.Lock()
_attention = attention.Taps(_offer_if_wanted)
_scopes: dict[int, _Scope] = {}


@contextmanager
def listening(listener: Listener, modules: Iterable[nn.Module]) -> Iterator[None]:
    """Send this thread's probes to `listener`. All listeners share one pair of hooks a module."""
    modules = list(modules)
    with _lock:
        _attention.add(modules)
        for module in modules:
            if id(module) not in _scopes:
                _scopes[id(module)] = _Scope(module)
            _scopes[id(module)].watchers += 1
    before = _thread.watching, _thread.gradients, list(_thread.scopes)
    _thread.listeners.append(listener)
    _thread.watching = True
    _thread.gradients |= listener.wants_gradients
    try:
        # An accelerator's backward pass would run on another thread, which is not listening.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _thread.listeners.remove(listener)
        _thread.watching, _thread.gradients, _thread.scopes = before
        with _lock:
            _attention.remove()
            for module in modules:
                _scopes[id(module)].watchers -= 1
                if not _scopes[id(module)].watchers:
                    _scopes.pop(id(module)).remove(module)
