"""What becomes of an optimizer, its state and its weights as the loop goes on."""

import ast
import ctypes
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from glassrun._checks.registry import listed
from glassrun._recording.loop_checks.ledger import Ledger
from glassrun._recording.loop_checks.loop import Loop, Part, is_pytorchs, weights_of
from glassrun._recording.loop_checks.passes import Backward
from glassrun._recording.source import Site, epoch_loop, last_name, running_loops
from glassrun._recording.watcher import Step
from glassrun._torch.private import loops


@dataclass(eq=False)
class _Life:
    """An optimizer since its first update. It outlives the optimizer, but holds none of it."""

    site: Site
    weights: frozenset[int]
    probe: "weakref.ref[Tensor]"
    first_epoch: int
    epoch_loop: Any  # Where, and at which turn, it was made
    settings: tuple[Any, Any]  # Its default rate, and that of its first group
    mark: Any = None  # Of the probe, after the last update
    has_state: bool = False
    updates: int = 0
    reached: set[int] = field(default_factory=set)  # What had gradients at its first updates
    values: Tensor | None = None  # Some of the probe's, after the last update
    first_values: Tensor | None = None


class Optimizers(Part):
    def __init__(self, loop: Loop, ledger: Ledger) -> None:
        super().__init__(loop)
        self._lives = weakref.WeakKeyDictionary[Optimizer, _Life]()
        self._born_in = weakref.WeakKeyDictionary[Optimizer, Any]()
        self._latest: dict[Site, _Life] = {}
        self._pass: Backward | None = None
        self._views: dict[Site, tuple[weakref.ref[Tensor], Any]] = {}
        ledger.on_pass.append(lambda backward: setattr(self, "_pass", backward))
        loop.after(Optimizer, "__init__", self._built)
        if loop.thorough:
            loop.patches.wrap(nn.Module, "state_dict", self._state_dict)
            loop.after(nn.Module, "load_state_dict", self._loaded)

    def _built(self, optimizer: Optimizer, *_: Any) -> None:
        self.loop.optimizers[optimizer] = Site.here()
        self.loop.look()
        if self.loop.thorough and (epochs := epoch_loop(running_loops())):
            self._born_in[optimizer] = epochs.place, epochs.turn

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        loop = self.loop
        if (life := self._lives.get(optimizer) or self._begin(optimizer)) is None:
            return
        if life.has_state and not optimizer.state and self._goes_on(life):
            life.has_state = False
            if loop.recurs("emptied", life.site, times=2):
                loop.report(
                    "rebuilt-optimizer",
                    f"The state of the optimizer from {life.site} is emptied again and again "
                    f"before the update at {Site.here()}, so it loses its momentum and its "
                    "averages. Keep the state for the whole run.",
                )
        if loop.is_looking:
            self._ignored_rate(optimizer, life)
        if loop.thorough:
            self._lost_progress(life)

    def after_update(self, optimizer: Optimizer, step: Step) -> None:
        if (life := self._lives.get(optimizer)) is None or (probe := life.probe()) is None:
            return
        life.updates += 1
        life.mark = _mark(probe)
        if not life.has_state:
            life.has_state = any(map(torch.is_tensor, optimizer.state.get(probe, {}).values()))
        if self.loop.is_looking and self._pass:
            self._orphans(optimizer, life, self._pass)
        if self.loop.thorough:
            life.values = _some_values(probe)
            self._aliased()

    def _begin(self, optimizer: Optimizer) -> _Life | None:
        loop = self.loop
        site = loop.optimizers.setdefault(optimizer, Site.here())
        loop.stepped.add(optimizer)
        if not (weights := [one for one in weights_of(optimizer) if one.requires_grad]):
            return None
        probe = next((one for one in reversed(weights) if one.ndim > 1), weights[-1])
        life = self._lives[optimizer] = _Life(
            site,
            frozenset(map(id, weights)),
            weakref.ref(probe),
            loop.epochs,
            self._born_in.get(optimizer),
            (optimizer.defaults.get("lr"), optimizer.param_groups[0].get("lr")),
        )
        earlier, self._latest[site] = self._latest.get(site), life
        if earlier and earlier.weights == life.weights and self._goes_on(earlier):
            times = 1 if (earlier.first_epoch, loop.epochs) == (0, 1) else 2
            is_lost = earlier.has_state and not optimizer.state
            if is_lost and loop.recurs("rebuilt", site, times=times):
                loop.report(
                    "rebuilt-optimizer",
                    f"The optimizer is made anew at {site} while training goes on, so each time "
                    "it loses its momentum and its averages. Make it once, before the loop, and "
                    "change the rate through `param_groups` or a scheduler.",
                )
            return life
        loop.lineage += 1
        loop.forget("rebuilt", site)
        if earlier and earlier.epoch_loop and life.epoch_loop:
            (place, turn), (new_place, new_turn) = earlier.epoch_loop, life.epoch_loop
            is_next = place == new_place and turn is not None and new_turn == turn + 1
            is_fresh = _is_unrelated(_some_values(probe), earlier.values)
            if is_next and is_fresh and len(earlier.weights) == len(life.weights):
                loop.report(
                    "rebuilt-model",
                    f"Each epoch trains fresh weights, with a new optimizer from {site}, so what "
                    "the earlier epochs learnt is lost. Make the model before the loop.",
                )
        return life

    def _goes_on(self, life: _Life) -> bool:
        """Whether the weights are as its last update left them."""
        return (probe := life.probe()) is not None and _mark(probe) == life.mark

    def _lost_progress(self, life: _Life) -> None:
        if (probe := life.probe()) is None or (now := _some_values(probe)) is None:
            return
        if life.values is not None and not torch.equal(now, life.values):
            is_back = life.first_values is not None and torch.equal(now, life.first_values)
            is_lost = is_back or _is_unrelated(now, life.values)
            if is_lost and self.loop.recurs("lost", life.site, times=2):
                self.loop.report(
                    "rebuilt-model",
                    f"Before the update at {Site.here()}, the weights are again and again "
                    f"{'put back as they began' if is_back else 'initialised anew'}, so what "
                    "they had learnt is lost. Initialise or load them once, before the loop.",
                )
        if life.first_values is None:
            life.first_values = now

    def _ignored_rate(self, optimizer: Optimizer, life: _Life) -> None:
        group = optimizer.param_groups[0]
        rate, (default, first) = group.get("lr"), life.settings
        if not (is_pytorchs(optimizer) and isinstance(rate, float) and rate == first):
            return
        changed = optimizer.defaults.get("lr")
        elsewhere = {
            "an attribute": vars(optimizer).get("lr", vars(optimizer).get("learning_rate")),
            "`defaults`": None if changed is default else changed,
            "the key 'learning_rate'": group.get("learning_rate"),
        }
        for where, value in elsewhere.items():
            if isinstance(value, float) and value != rate:
                self.loop.report(
                    "ignored-rate",
                    f"The optimizer from {life.site} is given the rate {value:g} as {where}, which "
                    f"it never reads: it still uses {rate:g}. Set `group['lr']` in `param_groups`.",
                )

    def _orphans(self, optimizer: Optimizer, life: _Life, backward: Backward) -> None:
        """Weights that were left out from the start may be meant to stay as they are."""
        loop, own = self.loop, set(map(id, weights_of(optimizer)))
        if life.updates <= 2:
            life.reached |= backward.weights
        if not (backward.has_orphans and backward.weights & own):
            return
        held = loop.held_weights()
        known = {id(weight) for model in loop.models for weight in model.parameters()}
        gone = {w.ndim for w in weights_of(optimizer) if id(w) not in known | backward.weights}
        for model in list(loop.models):
            named = dict(model.named_parameters())
            if own.isdisjoint(map(id, named.values())):
                continue
            names = [
                name
                for name, weight in named.items()
                if id(weight) in backward.weights - held
                and (id(weight) not in life.reached or weight.ndim in gone)
            ]
            if names and loop.recurs("orphans", life.site):
                loop.report(
                    "stale-optimizer",
                    f"The weights {listed(names)} get gradients at {backward.site}, but the "
                    f"optimizer from {life.site} was made before they were added, replaced or "
                    "unfrozen, so they never change. Give them to it with `add_param_group`, or "
                    "make it afterwards.",
                )

    def _state_dict(self, original: Any, module: nn.Module, *arguments: Any, **options: Any) -> Any:
        state = original(module, *arguments, **options)
        if not arguments and options.get("destination") is None:
            self.loop.safely(self._viewed, module, state)
        return state

    def _viewed(self, module: nn.Module, state: dict[str, Any]) -> None:
        """A copy lets go of the views, so one that stays alive is being kept as it is."""
        site = Site.here()
        trained = (state.get(k) for k, one in module.named_parameters() if one.requires_grad)
        view = next(trained, None)
        if isinstance(view, Tensor) and "state_dict" in site.text() and _is_loaded_later(site):
            self._views[site] = weakref.ref(view), _mark(view)

    def _loaded(self, module: nn.Module, state: Any, *_: Any) -> None:
        self._views.clear()

    def _aliased(self) -> None:
        for site, (reference, mark) in self._views.items():
            if (view := reference()) is not None and _mark(view) != mark:
                self.loop.report(
                    "aliased-state",
                    f"The `state_dict()` that is kept at {site} shares its tensors with the model, "
                    "so it changes as training goes on, and loading it restores nothing. Keep "
                    "`copy.deepcopy(model.state_dict())`.",
                )


def _is_loaded_later(site: Site) -> bool:
    name, is_loaded = site.assigned_name(), False
    for node in site.nodes() if name else ():
        match node:
            case ast.Call(
                ast.Attribute(attr="load_state_dict"), [ast.Subscript(state) | state, *_]
            ):
                is_loaded |= last_name(state) == name
            # A checkpoint that is written at once often shares its name with the one that is read.
            case ast.Assign([target], ast.Call(read)) if last_name(target) == name:
                if "load" in (last_name(read) or ""):
                    return False
    return is_loaded


def _mark(weight: Tensor) -> Any:
    """It changes when the weight does. On a device, that takes a change which PyTorch counts."""
    if type(weight) not in (Tensor, nn.Parameter):
        return loops.version_of(weight)
    if weight.is_cpu and weight.layout is torch.strided and weight.is_contiguous():
        return ctypes.string_at(weight.data_ptr(), min(weight.nbytes, 256))
    return loops.version_of(weight)


def _some_values(weight: Tensor) -> Tensor | None:
    if type(weight) not in (Tensor, nn.Parameter) or not weight.is_floating_point():
        return None
    return weight.detach().flatten()[:1024].to("cpu", torch.float32, copy=True)


def _is_unrelated(now: Tensor | None, before: Tensor | None) -> bool:
    if now is None or before is None or now.shape != before.shape or len(now) < 8:
        return False
    return bool((now - before).norm() > 0.8 * before.norm() > 0)
