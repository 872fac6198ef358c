"""Modes and gradients around evaluation, and which data is trained on and which is scored."""

import sys
import weakref
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from glassrun._checks.registry import listed
from glassrun._checks.report import Finding
from glassrun._recording.loaders import Pass
from glassrun._recording.loop_checks.ledger import Ledger, Update
from glassrun._recording.loop_checks.loop import Loop, Part, weights_of
from glassrun._recording.loop_checks.passes import Backward
from glassrun._recording.source import Site, words_in
from glassrun._recording.watcher import Step
from glassrun._torch.nested import tensors_in
from glassrun._torch.private import loops

HELD_OUT = {"val", "valid", "validation", "validate", "test", "dev", "holdout", "heldout"}
_EVALUATION = HELD_OUT | {"eval", "evaluate", "evaluation"}
_MOST_CALLS = 64


@dataclass(eq=False)
class _Call:
    """A call of a model by the script itself."""

    model: "weakref.ref[nn.Module]"
    key: int  # The model's identity, which outlives it
    is_optimized: bool
    site: Site
    run: Pass | None  # If a batch has been fetched since the last backward pass
    position: int
    is_training: bool
    has_gradients: bool
    active: dict[str, type]  # The layers that behave as in training
    idle: dict[str, type]


class Modes(Part):
    def __init__(self, loop: Loop, ledger: Ledger) -> None:
        super().__init__(loop)
        self._calls: list[_Call] = []  # Since the last backward pass
        self._trained: list[_Call] = []  # Those that backward passes followed, since an update
        self._passes: list[Pass] = []  # Begun since the last backward pass
        self._has_fetched = self._is_differentiated = False
        self._mode = True
        self._first = weakref.WeakKeyDictionary[nn.Module, _Call]()  # As each was first trained
        self._evaluated = weakref.WeakKeyDictionary[nn.Module, Site]()
        self._sources = deque[Any](maxlen=16)  # References to the loaders that train
        ledger.on_pass.append(self._on_pass)
        ledger.on_update.append(self._held_out_gradients)
        loop.after(torch.autograd, "grad", lambda *_: setattr(self, "_is_differentiated", True))
        if loop.thorough:
            loops.set_global_forward_hook(__name__, lambda *call: loop.safely(self._any, *call))
            loop.patches.callback(loops.set_global_forward_hook, __name__, None)

    def pass_began(self, run: Pass) -> None:
        self._passes = [*self._passes[-15:], run]

    def fetched(self, fetch: Any) -> None:
        self._has_fetched = True

    def _any(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        frame: Any = sys._getframe()
        calls = 0
        while calls < 2 and (frame := frame.f_back):
            calls += frame.f_code.co_name == "_call_impl"
        if calls < 2:
            self._called(module, inputs)

    def forward(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        loop = self.loop
        if loop.thorough:
            return
        if torch.is_grad_enabled() and module.training != self._mode:
            self._mode = module.training
            loop.look()
        fetch = loop.fetch if self._has_fetched else None
        if loop.is_looking or (fetch and fetch.position < 3 and not fetch.run.trains):
            self._called(module, inputs)

    def _called(self, model: nn.Module, inputs: tuple[Any, ...]) -> None:
        if not (weights := list(model.parameters())) and not _depends_on_mode(model):
            return
        loop, fetch = self.loop, self.loop.fetch if self._has_fetched else None
        layers = [(name, one) for name, one in model.named_modules() if _depends_on_mode(one)]
        has_gradients = torch.is_grad_enabled() and any(one.requires_grad for one in weights)
        self._is_differentiated |= any(x.requires_grad and x.is_leaf for x in tensors_in(inputs))
        call = _Call(
            weakref.ref(model),
            id(model),
            model in self._first or not loop.held_weights().isdisjoint(map(id, weights)),
            Site.here(),
            fetch.run if fetch else None,
            fetch.position if fetch else 0,
            model.training,
            has_gradients,
            {name: type(one) for name, one in layers if one.training},
            {name: type(one) for name, one in layers if not one.training},
        )
        if len(self._calls) >= 2 * _MOST_CALLS:
            del self._calls[_MOST_CALLS]
        self._calls.append(call)
        if has_gradients:
            loop.models.add(model)
        if not torch.is_grad_enabled():
            loop.evaluations += 1
        if not model.training and not torch.is_grad_enabled():
            self._evaluated[model] = call.site

    def _on_pass(self, backward: Backward) -> None:
        latest = self._calls[-1].run if self._calls else None
        own = [one for one in self._calls if one.has_gradients and one.run is latest]
        last = {one.key: one for one in own}
        self._trained = [*self._trained[-_MOST_CALLS:], *last.values()]
        backward.in_eval_mode = bool(last) and not any(one.is_training for one in last.values())
        self._end_visit(list(last.values()), latest)

    def backward(self, loss: Any) -> None:
        if not self.loop.is_looking:
            self._end_visit([], self.loop.fetch.run if self.loop.fetch else None)

    def _end_visit(self, trained: list[_Call], run: Pass | None) -> None:
        if self._calls:
            others = [c for c in self._calls if c not in trained and not (run and c.run is run)]
            for finding in self._judge_evaluation(others):
                self.loop.found.setdefault(finding.name, finding)
            self._calls = []
        self._passes, self._has_fetched, self._is_differentiated = [], False, False

    def conclude(self) -> list[Finding]:
        return self._judge_evaluation(self._calls) if self.loop.updates else []

    def _judge_evaluation(self, calls: list[_Call]) -> list[Finding]:
        findings = []
        repeats = Counter((one.key, one.site, one.run, one.position) for one in calls)
        for call in {(one.key, one.site, one.run): one for one in calls}.values():
            if not (call.is_optimized and self._is_evaluation(call, calls)):
                continue
            # Dropout is left on where predictions are sampled, and batch norms where they adapt.
            # A loader that fetches ahead makes the last batch alone look repeated.
            place = call.key, call.site, call.run
            is_sampled = all(count > 1 for key, count in repeats.items() if key[:3] == place)
            own = [one for one in calls if one.key == call.key]
            is_meant = any(not one.is_training for one in own) or bool(is_sampled and call.run)
            if call.run is None:
                is_meant |= is_sampled and not words_in(call.site.text(2)) & HELD_OUT
                is_meant |= is_sampled and not self.loop.thorough
            elif len({one.run for one in own if one.run and one.run.loader is call.run.loader}) > 1:
                is_meant = True
            if call.is_training and call.active and not is_meant:
                message = (
                    f"The model is evaluated at {call.site} in training mode, so "
                    f"{_what_they_do(call.active, 'learns from the held-out data')}, and the "
                    "scores are off. Call `eval()` on every part first."
                )
                findings.append(Finding("evaluation-in-train-mode", "error", message))
            elif call.has_gradients and not self._is_differentiated:
                message = (
                    f"The model is evaluated at {call.site} with gradients on, which builds "
                    "graphs that take memory and time. Put it under `torch.no_grad()`."
                )
                findings.append(Finding("evaluation-with-gradients", "warning", message))
        return findings

    def _is_evaluation(self, call: _Call, calls: list[_Call]) -> bool:
        if (run := call.run) is None:
            is_apart = not (call.has_gradients and call.is_training)
            return is_apart and bool(words_in(call.site.text(2)) & _EVALUATION)
        if run.trains or run.loader in self._sources:
            return False
        batches = {one.position for one in calls if one.run is run}
        return len(batches) > 1 or (run.has_ended and run in self._passes)

    def after_update(self, optimizer: Optimizer, step: Step) -> None:
        if self._calls:  # Its gradients came by other means than a backward pass.
            run = self._calls[-1].run
            self._sources += [run.loader] if run and run.loader not in self._sources else []
            self._end_visit(self._calls, run)
        if not self._trained:
            return
        own, trained = set(map(id, weights_of(optimizer))), self._trained
        models = {model for one in trained if (model := one.model()) is not None}
        for model in (one for one in models if not own.isdisjoint(map(id, one.parameters()))):
            calls = [one for one in trained if one.model() is model]
            self._trained = [one for one in self._trained if one not in calls]
            call = next((one for one in calls if one.is_training), calls[-1])
            if call.is_training and call.run and call.run.loader not in self._sources:
                self._sources.append(call.run.loader)
            self._judge_training(model, call, self._first.setdefault(model, call))

    def _judge_training(self, model: nn.Module, call: _Call, first: _Call) -> None:
        loop = self.loop
        is_new_data = call.run and self._sources and call.run.loader not in self._sources
        lost = {name: kind for name, kind in call.idle.items() if name in first.active}
        if not first.is_training and call.run and model in self._evaluated:
            lost = call.idle
        if call.is_training or not lost or (is_new_data and _is_still(first)):
            loop.forget("eval", id(model))
        elif loop.recurs("eval", id(model)):
            since = f" since {self._evaluated[model]}" if model in self._evaluated else ""
            loop.report(
                "left-in-eval-mode",
                f"The model is trained at {call.site} in evaluation mode, which it has been in"
                f"{since}, so {_what_they_do(lost, 'updates its statistics', 'no longer ')}. Call "
                "`train()` after each evaluation.",
            )
        layers = dict(model.named_modules()) if first.idle else {}
        thawed = [
            name
            for name in call.active
            if name in first.idle
            and isinstance(layers.get(name), loops.BatchNorm)
            and not any(weight.requires_grad for weight in layers[name].parameters())
        ]
        if thawed and loop.recurs("thawed", id(model), times=2):
            loop.report(
                "thawed-batch-norm",
                f"The frozen batch norms {listed(thawed)} were in evaluation mode at first, but at "
                f"{call.site} they update their statistics, since `train()` reaches every layer. "
                "Put them back in evaluation mode after each `train()`.",
            )

    def _held_out_gradients(self, update: Update) -> None:
        for backward in max((track.content.passes for track in update.tracks), key=len):
            run = backward.source
            is_other = run and self._sources and run.loader not in self._sources
            if not (backward.in_eval_mode and is_other):
                continue
            is_same_model = any(
                first.is_training and _is_still(first) and _is_mostly(model, update.weights)
                for model, first in self._first.items()
            )
            if is_same_model and self.loop.recurs("held-out", backward.site, times=2):
                self.loop.report(
                    "training-on-held-out",
                    f"The backward pass at {backward.site} is over the evaluation's batches, and "
                    f"the update at {update.site} applies its gradients, so the model learns the "
                    "data that scores it. Evaluate under `torch.no_grad()`, with no backward pass.",
                )


def _what_they_do(layers: dict[str, type], norming: str, adverb: str = "") -> str:
    """The first layer of each kind stands for the others."""
    parts: dict[str, str] = {}
    for name, kind in layers.items():
        action = norming if issubclass(kind, loops.BatchNorm) else "drops units"
        layer = f"the {kind.__name__} {name!r}" if name else f"the {kind.__name__}"
        parts.setdefault(action, f"{layer} {adverb}{action}")
    return " and ".join(parts.values())


def _is_still(call: _Call) -> bool:
    """Whether its loader is kept, and not made anew for each epoch."""
    return call.run is not None and call.run.loader() is not None


def _is_mostly(model: nn.Module, weights: set[int]) -> bool:
    own = [id(weight) in weights for weight in model.parameters() if weight.requires_grad]
    return 2 * sum(own) > len(own)


def _depends_on_mode(layer: nn.Module) -> bool:
    if isinstance(layer, loops.Dropout):
        return layer.p > 0
    if isinstance(layer, loops.BatchNorm):
        return layer.track_running_stats
    if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
        return layer.dropout > 0 and getattr(layer, "num_layers", 2) > 1
    # The user's own `F.dropout(x, training=self.training)`
    code = getattr(type(layer).forward, "__code__", None)
    is_users = code is not None and "-packages" not in code.co_filename
    has_layer = any(isinstance(one, loops.Dropout) for one in layer.children())
    return bool(code and is_users and {"dropout", "training"} <= {*code.co_names} and not has_layer)
