"""Makes steps out of what a script asks of PyTorch, and tells its listeners as they happen.

It changes no result, waits for no device, and keeps none of the script's objects alive.
"""

import functools
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Concatenate, ParamSpec

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim import optimizer as optimizers

from glassrun._recording.attribution import Attribution
from glassrun._recording.figures import Figure, figure_of, gradient_norm, joined_norm
from glassrun._recording.fingerprints import digest_of, sum_on_device
from glassrun._recording.loaders import Fetch, Loaders, Pass
from glassrun._torch import private
from glassrun._torch.nested import tensors_in
from glassrun._torch.private import loops
from glassrun._util.patching import Patches

P = ParamSpec("P")
_clip_by_norm = nn.utils.clip_grad_norm_


@dataclass(eq=False)
class Step:
    """An update, with those that other optimizers make from the same batch."""

    number: int
    loss: Figure  # The sum of what the script called `backward` on, without a scaler's factor
    gradient_norm: Figure  # Before clipping by norm
    rate: Figure
    applied: bool
    fetches: list[Fetch]
    data: Figure  # A digest of the batches, or of the model's inputs if no loader gave them
    updates: int = 1


class Listener:
    """Each method is called in the script's own thread, with its frames on the stack."""

    def pass_began(self, run: Pass) -> None: ...

    def pass_ended(self, run: Pass) -> None: ...

    def fetched(self, fetch: Fetch) -> None: ...

    def forward(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        """Before the first call of a module since a fetch, a backward pass or an update."""

    def backward(self, loss: Tensor) -> None:
        """Before the pass. The loss is without a scaler's factor."""

    def clipped(self, clip: "functools.partial[Any]") -> None:
        """`clip` has the function, the list of weights and the settings, and would do it again."""

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        """A closure runs after this, and with it the forward and backward passes."""

    def after_update(self, optimizer: Optimizer, step: Step) -> None:
        """`step` is the same as last time, with more `updates`, if this one has joined it."""

    def saving(self) -> None:
        """Before a recorded script writes a file that may be a checkpoint."""


@dataclass
class _Pending:
    """What has happened since the last update."""

    losses: list[Figure] = field(default_factory=list)
    norms: list[Figure] = field(default_factory=list)
    digest: int = 0
    sums: Figure = 0
    is_measured: bool = False

    @property
    def data(self) -> Figure:
        """A whole digest would leave a sum in float32 none of its digits."""
        return self.digest % 256 + self.sums if torch.is_tensor(self.sums) else self.digest


def _guarded(method: Callable[Concatenate["Watcher", P], Any]) -> Any:
    """A fault of the watcher's ends the watching, and never the training."""

    def guarded(self: "Watcher", /, *arguments: P.args, **options: P.kwargs) -> Any:
        if torch.compiler.is_compiling() or self.is_paused:
            return None
        try:
            return method(self, *arguments, **options)
        except Exception as error:
            self.failures.append(error)
            self.pause()
            return None

    private.never_compile_alone(guarded)
    return guarded


def _leave_the_graph(*_: Any) -> None:
    """A compiled update breaks its graph here anyway. Its hooks then run as they are."""
    if torch.compiler.is_compiling():
        loops.break_graph()


class Watcher:
    def __init__(self, listeners: Iterable[Listener] = ()) -> None:
        self.listeners = list(listeners)
        self.failures: list[Exception] = []
        self.is_paused = False
        self.number = 0  # Of the last step. Whoever knows better may set it.
        self.step: Step | None = None
        self.loaders, self.attribution = Loaders(self), Attribution()
        self.has_scaler = False
        self.scaler: Callable[[], GradScaler | None] = lambda: None  # The last that was used
        self._pending = _Pending()
        self._in_backward = self._expects_forward = self._was_clipped = False
        self._updating: FrameType | None = None
        self._scaled: tuple[weakref.ref[Tensor], Tensor] | None = None
        self._updates = 0
        self._born = weakref.WeakKeyDictionary[Optimizer, int]()  # By the updates before them
        self._first_update = weakref.WeakKeyDictionary[Optimizer, int]()
        self._lead_began, self._stepped = 0, set[int]()

    def install(self, patches: Patches) -> None:
        self.loaders.install(patches)
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.wrap(Optimizer, "__init__", self._build_optimizer)
        patches.wrap(GradScaler, "scale", self._scale)
        patches.wrap(GradScaler, "step", self._scaled_update)
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            patches.wrap(nn.utils.clip_grad, name, self._clip)
            patches.replace(nn.utils, name, getattr(nn.utils.clip_grad, name))
        patches.wrap(nn.utils, "clip_grads_with_norm_", self._clip_by_given_norm)
        private.never_compile_alone(torch.autograd.backward, _leave_the_graph)
        patches.enter_context(optimizers.register_optimizer_step_pre_hook(_leave_the_graph))
        patches.enter_context(optimizers.register_optimizer_step_pre_hook(self._on_step))
        patches.enter_context(optimizers.register_optimizer_step_post_hook(self._on_stepped))
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
        os.register_at_fork(after_in_child=self.pause)
        patches.callback(self.pause)
        self._expect_forward()

    def pause(self) -> None:
        self.is_paused = True
        loops.set_global_forward_hook(__name__, None)

    def resume(self) -> None:
        self.is_paused = False
        self._expect_forward()

    @property
    def optimizers(self) -> list[Optimizer]:
        """All that are alive, the oldest first."""
        return list(self._born)

    @contextmanager
    def aside(self, listener: Listener) -> Iterator[None]:
        """Watch steps that are not the script's own, and then go on as if none had been taken."""
        before = dict(vars(self))
        self.listeners, self.step, self.attribution = [listener], None, Attribution()
        self._pending, self._updating, self._in_backward = _Pending(), None, False
        self.resume()
        try:
            yield
        finally:
            self.pause()
            vars(self).update(before)

    def tell(self, event: str, *arguments: Any) -> None:
        for listener in self.listeners:
            try:
                getattr(listener, event)(*arguments)
            except Exception as error:
                self.failures.append(error)
                self.listeners = [one for one in self.listeners if one is not listener]

    @_guarded
    def on_pass(self, run: Pass) -> None:
        self.attribution.began(run)
        self.tell("pass_began", run)

    @_guarded
    def on_fetch(self, fetch: Fetch, caller: FrameType) -> None:
        self.attribution.fetched(fetch, caller)
        data, fetch.digest = fetch.data, digest_of(fetch.data)
        self._expect_forward()
        self.tell("fetched", fetch)
        if fetch.data is not data:
            fetch.digest = digest_of(fetch.data)

    @_guarded
    def on_end_of_pass(self, run: Pass) -> None:
        self.tell("pass_ended", run)

    def _expect_forward(self) -> None:
        """A hook that stayed would slow every module, and be traced by the compiler."""
        self._expects_forward = True
        loops.set_global_forward_hook(__name__, self._on_forward)

    @_guarded
    def _on_forward(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        trains = torch.is_grad_enabled()
        if not (trains or self._expects_forward):
            return
        self._expects_forward = False
        self.attribution.forward(trains)
        if trains or (self.step and self.step.fetches):
            loops.set_global_forward_hook(__name__, None)
        if trains and not (self.attribution.has_batch or self._pending.is_measured):
            # A global hook is not given the keywords.
            self._add_data(inputs or sys._getframe(2).f_locals.get("kwargs"))
        self.tell("forward", module, inputs)

    def _add_data(self, data: Any) -> None:
        tensors = [one for one in tensors_in(data) if not one.requires_grad]
        self._pending.digest = digest_of(tensors, self._pending.digest)
        self._pending.sums = self._pending.sums + sum_on_device(tensors)

    def _backward(self, original: Any, tensors: Any, *arguments: Any, **options: Any) -> Any:
        if self._in_backward:  # Checkpointing takes passes within a pass.
            return original(tensors, *arguments, **options)
        self._on_backward(tensors)
        self._in_backward = True
        try:
            return original(tensors, *arguments, **options)
        finally:
            self._in_backward = False
            if not self.is_paused:
                self._expect_forward()

    @_guarded
    def _on_backward(self, tensors: Any) -> None:
        self.attribution.backward()
        for loss in tensors_in(tensors):
            if self._scaled and self._scaled[0]() is loss:
                loss, self._scaled = self._scaled[1], None
            if not self._pending.is_measured:
                self._pending.losses.append(figure_of(loss))
                if not self.attribution.has_batch:
                    self._add_data(loops.targets_near(loss.grad_fn))
            self.tell("backward", loss)

    def _scale(self, original: Any, scaler: GradScaler, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if isinstance(scaled, Tensor) and scaled is not outputs and not self.is_paused:
            self._scaled, self.has_scaler = (weakref.ref(scaled), outputs), True
            self.scaler = weakref.ref(scaler)
        return scaled

    def _clip(self, original: Any, parameters: Any, *arguments: Any, **options: Any) -> Any:
        weights = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        norm = original(weights, *arguments, **options)
        if not torch.compiler.is_compiling():
            self.on_clip(functools.partial(original, weights, *arguments, **options), norm)
        return norm

    def _clip_by_given_norm(
        self, original: Any, parameters: Any, max_norm: Any, total_norm: Tensor, foreach: Any = None
    ) -> None:
        """Accelerate clips so. The norm is taken to be the usual one."""
        weights = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        original(weights, max_norm, total_norm, foreach)
        if not torch.compiler.is_compiling():
            self.on_clip(functools.partial(_clip_by_norm, weights, max_norm), total_norm)

    @_guarded
    def on_clip(self, clip: "functools.partial[Any]", norm: Tensor | None) -> None:
        if norm is not None and not self._pending.is_measured:
            self._pending.norms.append(figure_of(norm))
        self.tell("clipped", clip)

    def _build_optimizer(self, original: Any, optimizer: Any, *given: Any, **named: Any) -> None:
        original(optimizer, *given, **named)
        self._born[optimizer] = self._updates

    def _scaled_update(
        self, original: Any, scaler: GradScaler, optimizer: Any, *given: Any, **named: Any
    ) -> Any:
        updates = self._updates
        result = original(scaler, optimizer, *given, **named)
        if self._updates == updates and isinstance(optimizer, Optimizer):
            self._on_skipped(optimizer)
        return result

    @_guarded
    def _on_skipped(self, optimizer: Optimizer) -> None:
        self.tell("before_update", optimizer, False)
        self._measure(optimizer)
        self._finish(optimizer, applied=False)

    @_guarded
    def _on_step(self, optimizer: Optimizer, arguments: Any, options: Any) -> Any:
        frame = sys._getframe(2)
        if self._updating and _is_within(frame, self._updating):
            return None  # It is inside another, or a subclass has called its parent's `step`.
        self._updating = frame
        closure = options.get("closure", arguments[1] if arguments[1:] else None)
        self.tell("before_update", optimizer, callable(closure))
        if not callable(closure):
            self._measure(optimizer)
            return None

        @functools.wraps(closure)
        def measured(*given: Any, **named: Any) -> Any:
            loss = closure(*given, **named)
            self._measure(optimizer)
            return loss

        if "closure" in options:
            return arguments, {**options, "closure": measured}
        return (arguments[0], measured, *arguments[2:]), options

    @_guarded
    def _on_stepped(self, optimizer: Optimizer, *_: Any) -> None:
        if sys._getframe(2) is self._updating:
            self._updating = None
            self._finish(optimizer, applied=True)

    @_guarded
    def _measure(self, optimizer: Optimizer) -> None:
        """The figures are those of a closure's first call, which the step began with."""
        pending = self._pending
        if pending.is_measured:
            return
        pending.is_measured = True
        if pending.losses or pending.norms:
            self._was_clipped = bool(pending.norms)
        if not self._was_clipped:
            # A fused optimizer is given gradients that are still scaled.
            scale = getattr(optimizer, "grad_scale", None)
            norm = gradient_norm(optimizer)
            pending.norms.append(norm if scale is None else norm / figure_of(scale))

    def _finish(self, optimizer: Optimizer, applied: bool) -> None:
        pending, self._pending = self._pending, _Pending()
        fetches = self.attribution.taken()
        loss, norm = sum(pending.losses), joined_norm(pending.norms)
        self._updates += 1
        began = self._first_update.setdefault(optimizer, self._updates)
        # An optimizer that was built later belongs to a later stage of the script.
        is_partner = self._born.get(optimizer, 0) < self._lead_began
        key = id(next((one for group in optimizer.param_groups for one in group["params"]), None))
        if (step := self.step) and is_partner and not fetches and key not in self._stepped:
            step.loss, step.gradient_norm = (
                step.loss + loss,
                joined_norm([step.gradient_norm, norm]),
            )
            step.applied, step.updates = step.applied or applied, step.updates + 1
        else:
            data = digest_of([one.digest for one in fetches]) if fetches else pending.data
            rate = optimizer.param_groups[0].get("lr") or 0.0
            rate = figure_of(rate) if isinstance(rate, Tensor) else float(rate)
            self.number += 1
            step = self.step = Step(self.number, loss, norm, rate, applied, fetches, data)
            self._lead_began, self._stepped = began, set()
        self._stepped.add(key)
        self._expect_forward()
        self.tell("after_update", optimizer, step)


def _is_within(frame: FrameType | None, outer: FrameType) -> bool:
    while frame is not None and frame is not outer:
        frame = frame.f_back
    return frame is outer
