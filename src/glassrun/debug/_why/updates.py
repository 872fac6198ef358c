"""An optimizer's step, differentiated in reverse.

A *pull* is the gradient of the questioned loss with respect to something in training. Each rule
is given the pull on the weights after a step, changes it to that before the step, and gives the
pull on the step's gradient. The weights of a parameter group are one flat vector.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from glassrun._core.program import Program
from glassrun._torch import private
from glassrun._torch.muon import Muon, moves_along

# Where hardly any gradient has come, Adam's step is a sign, whose derivative says nothing of what
# leaving an example out would do. This share of the usual denominator is added to each.
_SMOOTHING = 0.1


class Group(NamedTuple):
    optimizer: Optimizer
    settings: dict[str, Any]
    weights: list[Tensor]

    def flat(self, tensors: Iterable[Tensor | None]) -> Tensor:
        """Of one tensor for each weight. None is for zeros."""
        pairs = zip(self.weights, tensors, strict=True)
        each = [torch.zeros_like(weight) if one is None else one for weight, one in pairs]
        return torch.cat([one.detach().to_dense().reshape(-1) for one in each]).float()

    def shaped(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([weight.numel() for weight in self.weights])
        return [one.view(weight.shape) for one, weight in zip(parts, self.weights, strict=True)]

    def set(self, flat: Tensor) -> None:
        with torch.no_grad():
            private.foreach_copy_(self.weights, self.shaped(flat))

    def state(self, name: str) -> Tensor:
        return self.flat(self.optimizer.state.get(one, {}).get(name) for one in self.weights)


def groups_of(program: Program) -> list[Group]:
    return [
        Group(optimizer, group, weights)
        for optimizer in program.optimizers
        for group in optimizer.param_groups
        if (weights := [one for one in group["params"] if one.requires_grad])
    ]


class Update(NamedTuple):
    """What one step did to one group."""

    settings: Mapping[str, Any]  # With the rate as it was scheduled
    weights: Tensor  # Before the step
    gradient: Tensor  # After clipping
    state: list[Any]  # After the step
    rate: Tensor  # At which plain gradient descent would have gone as far


Pulls = dict[str, Tensor]  # On the optimizer's own state, which they pass to the step before


def _sgd(group: Group, update: Update, pull: Tensor, own: Pulls) -> Tensor:
    settings, on_step = update.settings, pull * -float(update.settings["lr"])
    momentum, is_ahead = settings["momentum"], settings["nesterov"]
    velocity = own.setdefault("velocity", torch.zeros_like(pull))
    velocity.add_(on_step, alpha=momentum if is_ahead else 1)
    on_gradient: Tensor = (
        velocity * (1 - settings["dampening"] * bool(momentum)) + on_step * is_ahead
    )
    velocity.mul_(momentum)
    pull.add_(on_gradient, alpha=settings["weight_decay"])
    return on_gradient


def _adam_state(group: Group) -> list[Any]:
    steps = (group.optimizer.state.get(one, {}).get("step") for one in group.weights)
    count = next((float(one) for one in steps if one is not None), 1.0)
    return [count, group.state("exp_avg"), group.state("exp_avg_sq")]


def _adam(group: Group, update: Update, pull: Tensor, own: Pulls) -> Tensor:
    settings, (count, mean, square) = update.settings, update.state
    rate, decay = float(settings["lr"]), settings["weight_decay"]
    first, second = map(float, settings["betas"])
    is_apart = isinstance(group.optimizer, AdamW) or settings.get("decoupled_weight_decay")
    gradient = update.gradient if is_apart else update.gradient.add(update.weights, alpha=decay)
    size = square.div_(1 - second**count).sqrt_()
    size += settings["eps"] + _SMOOTHING * size.mean()
    scaled = (pull / size).mul_(rate / (1 - first**count))
    on_mean, on_square = (own.setdefault(name, torch.zeros_like(pull)) for name in "mv")
    on_mean -= scaled
    on_square.addcmul_(scaled.div_(size), mean.div_(size), value=1 / (1 - second**count))
    on_gradient = (on_mean * (1 - first)).addcmul_(gradient, on_square, value=1 - second)
    on_mean *= first
    on_square *= second
    pull.mul_(1 - rate * decay) if is_apart else pull.add_(on_gradient, alpha=decay)
    return on_gradient


def _muon(group: Group, update: Update, pull: Tensor, own: Pulls) -> Tensor:
    settings, rate = update.settings, float(update.settings["lr"])
    direction = update.gradient.add(update.state[0], alpha=settings["momentum"]).requires_grad_()
    moves = [moves_along(one[None], settings["iterations"])[0] for one in group.shaped(direction)]
    (on_direction,) = torch.autograd.grad(moves, direction, group.shaped(pull * -rate))
    velocity = own.setdefault("velocity", torch.zeros_like(pull))
    on_gradient = on_direction + velocity.add_(on_direction, alpha=settings["momentum"])
    velocity *= settings["momentum"]
    pull *= 1 - rate * settings["weight_decay"]
    return on_gradient


class Rule(NamedTuple):
    state: Callable[[Group], list[Any]]
    back: Callable[[Group, Update, Tensor, Pulls], Tensor]


RULES: dict[type, Rule] = {
    SGD: Rule(lambda group: [], _sgd),
    Adam: Rule(_adam_state, _adam),
    AdamW: Rule(_adam_state, _adam),
    Muon: Rule(lambda group: [group.state("momentum_buffer")], _muon),
}


def obstacle_in(program: Program) -> str | None:
    """Why its update cannot be differentiated, if it cannot."""
    if program.setup.custom_update:
        return "The run has an update rule of its own"
    for optimizer, settings, _ in groups_of(program):
        name = type(optimizer).__name__
        if type(optimizer) not in RULES:
            return f"The run's optimizer is {name}"
        for option in (one for one in ("amsgrad", "maximize") if settings.get(one)):
            return f"The run's optimizer is {name} with {option}"
    return None
