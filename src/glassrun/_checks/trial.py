"""A few real steps of training, by the program's own update rule and optimizers."""

import functools
import math
import statistics
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor

from glassrun._checks import watchers
from glassrun._checks.graph import Node
from glassrun._checks.lab import Lab, once
from glassrun._core.program import rates_changed


@dataclass(repr=False)
class Trial:
    """Weights are known by name. `losses` ends early if a step was not finite."""

    losses: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)  # The largest of each step
    is_finite: bool = True
    reached: set[str] = field(default_factory=set)  # Given a gradient
    pushed: set[str] = field(default_factory=set)  # Given one that is not zero
    moved: dict[str, float] = field(default_factory=dict)  # As a share of the weight's size
    unchanged: dict[str, float] = field(default_factory=dict)  # The share of its entries
    size: dict[str, float] = field(default_factory=dict)  # As a share of what it was
    alike: list[str] = field(default_factory=list)  # Matrices whose rows are all the same
    dead: list[Node] = field(default_factory=list)  # The ReLUs afterwards
    loss_after: float = float("nan")  # On the first batch

    @property
    def end(self) -> float:
        return statistics.median(self.losses[-max(3, len(self.losses) // 5) :])


def train(lab: Lab, rate_factor: float = 1.0) -> Trial:
    trial, program, steps, some = Trial(), lab.program, lab.steps, lab.sample.batches

    def note_gradient(name: str, weight: Tensor) -> None:
        if name not in trial.pushed and weight.grad is not None:
            trial.reached.add(name)
            if (weight.grad.to_dense() if weight.grad.is_sparse else weight.grad).any():
                trial.pushed.add(name)

    lab.reset()
    with ExitStack() as hooks:
        for name, weight in lab.weights.items():  # A rule may clear a gradient before it ends.
            note = functools.partial(note_gradient, name)
            hooks.enter_context(weight.register_post_accumulate_grad_hook(note))
        if rate_factor != 1:
            hooks.enter_context(rates_changed(program.optimizers, lambda _, r: r * rate_factor))
        for number in range(steps):
            lab.check_time()
            result = program.step(lab.as_batch(some[number % len(some)]))
            has_gradients = math.isfinite(result.gradient_norm) or lab.setup.precision == "float16"
            if not (has_gradients and math.isfinite(result.loss)):
                trial.is_finite = False
                break
            for name, weight in lab.weights.items():  # Or it may set one by hand.
                note_gradient(name, weight)
            trial.losses.append(float(result.loss))
            trial.rates.append(rate_factor * max(map(float, result.rates)))
    for name, weight in lab.weights.items():
        _measure(trial, name, weight.detach(), lab.start.value_of(weight))
    if trial.is_finite:
        after = lab.observe(lab.batch, training=True, reset=False, watch=[watchers.activations])
        trial.dead, trial.loss_after = after.having("dead"), after.loss
    return trial


def trial_of(lab: Lab) -> Trial:
    """At the program's own rate. Several checks share it."""
    return once(train).__get__(lab)


def _measure(trial: Trial, name: str, now: Tensor, before: Tensor) -> None:
    change, size = now - before, watchers.rms(before)
    # A weight that starts at zero has no size of its own to go by.
    trial.moved[name] = watchers.rms(change.abs()) / max(size, 0.01)
    trial.unchanged[name] = 1 - int(torch.count_nonzero(change)) / max(1, change.numel())
    trial.size[name] = watchers.rms(now.abs()) / size if size else 1.0
    if now.ndim > 1 and len(now) > 2 and trial.moved[name]:
        spread = watchers.rms((now - now[:1]).abs())
        if spread <= 1e-4 * watchers.rms(now.abs()):
            trial.alike.append(name)
