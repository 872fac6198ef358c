"""What an update rule is given: the batch, and the means to take gradients and apply them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from glassrun._core.batch import Batch
from glassrun._core.losses import Loss, check_loss
from glassrun._core.metrics import Mean
from glassrun._training.gradients import Backward, Gradients
from glassrun._training.optimizers import Name
from glassrun._training.state import TrainState
from glassrun._util.errors import GlassrunError


class NotFinite(BaseException):
    """Ends the rule. It is no Exception, so that a rule's own `except` lets it through."""

    def __init__(self, loss: Tensor | float) -> None:
        self.loss = loss


@dataclass(frozen=True, kw_only=True)
class Settings:
    loss: Loss
    backward: Backward
    clip_norm: float | None
    check: bool  # Whether a loss or gradient that is not finite ends the step.
    custom: bool  # Whether code of the user's may run between `backward` and `apply`.


class _Pass(NamedTuple):
    batch: Batch
    loss: Loss
    optimizer: Name
    value: Mean
    gradients: Gradients


class Passes:
    """The backward passes and optimizer steps of one step, and what they gave."""

    def __init__(
        self, settings: Settings, state: TrainState, batch: Batch, weights: Sequence[Tensor]
    ) -> None:
        self.state, self.batch, self._settings, self._weights = state, batch, settings, weights
        self.metrics: dict[str, Mean] = {}
        self.first_loss: Mean | None = None
        self.last: _Pass | None = None
        self.applied: dict[Name, Gradients] = {}

    def backward(self, batch: Batch, loss: Loss | None = None, optimizer: Name = None) -> Mean:
        settings, scale = self._settings, self.state.scale
        loss = settings.loss if loss is None else loss
        weights = self._weights_of(optimizer)
        for weight in weights:
            weight.grad = None
        chosen = None if optimizer is None else set(map(id, weights))
        resting = (
            [w for w in self._weights if id(w) not in chosen and w.requires_grad] if chosen else []
        )
        for weight in resting:
            weight.requires_grad = False
        try:
            metrics, gradients = settings.backward(
                loss, batch, weights, scale.value if scale else 1
            )
        finally:
            for weight in resting:
                weight.requires_grad = True
        self._report(metrics, loss, optimizer)
        self.last = _Pass(batch, loss, optimizer, metrics["loss"], gradients)
        if settings.check and not gradients.are_finite(metrics["loss"].total):
            raise NotFinite(metrics["loss"].total)
        return metrics["loss"]

    def apply(self, optimizer: Name = None, closure: Callable[[], Any] | None = None) -> None:
        settings, optimizers = self._settings, self.state.optimizers
        if self.last is None and closure is None:
            raise GlassrunError("update.apply() needs gradients. Call update.backward() first.")
        if self.last is not None:
            gradients = self.last.gradients
            if settings.custom:
                gradients = Gradients(self._weights_of(optimizer), settings.backward.forward)
                self._check_handed_over(gradients, optimizer)
            if settings.clip_norm is not None:
                gradients.clip(settings.clip_norm)
            self.applied[optimizer] = gradients
        self.state.is_whole = False
        for one in optimizers.chosen(optimizer):
            own = self._repeating() if closure is None and one in optimizers.need_closures else None
            optimizers.step(one, self.state.number + 1, closure or own)

    def _weights_of(self, optimizer: Name) -> Sequence[Tensor]:
        return self._weights if optimizer is None else [*self.state.optimizers.weights(optimizer)]

    def _report(self, metrics: dict[str, Mean], loss: Loss, optimizer: Name) -> None:
        """Of several passes the first counts, since later ones may be at disturbed weights."""
        self.first_loss = self.first_loss or metrics["loss"]
        if loss != self._settings.loss:
            label = (
                getattr(loss, "__name__", "pass").strip("<>") if optimizer is None else optimizer
            )
            metrics = {f"{label}/{name}": mean for name, mean in metrics.items()}
        self.metrics = metrics | self.metrics

    def _check_handed_over(self, gradients: Gradients, optimizer: Name) -> None:
        if not gradients.tensors and optimizer is not None:
            raise GlassrunError(
                f"update.apply({optimizer!r}) found no gradient in that optimizer's weights. Call "
                f"update.backward(loss, {optimizer!r}) first, with a loss that uses them."
            )
        if self._settings.check and not math.isfinite(gradients.norm()):
            raise NotFinite(math.nan)

    def _repeating(self) -> Callable[[], Tensor]:
        assert self.last is not None
        batch, loss, optimizer, value, _ = self.last
        known = [value]
        return lambda: torch.as_tensor(
            (known.pop() if known else self.backward(batch, loss, optimizer)).compute()
        )


class Update:
    """One step, in the hands of its rule.

        def gan(update):
            update.backward(critic_loss, "critic")
            update.apply("critic")
            update.backward(forger_loss, "forger")
            update.apply("forger")

    `batch` is this process's part, and may be replaced by one with as many rows. `number` counts
    from 1. An optimizer's name is its key in the dict, or its position in the list.
    """

    model: nn.Module
    optimizers: Any

    def __init__(self, passes: Passes) -> None:
        self.model, self.optimizers = passes.state.model, passes.state.optimizers.shown
        self.batch, self.number = passes.batch.data, passes.state.number + 1
        self._passes = passes

    def backward(self, loss: Loss | None = None, optimizer: Name = None) -> Tensor:
        """Take fresh gradients of `loss`, by default the trainer's, and return its value.

        With `optimizer`, only that one's weights get any. The value and the gradients are those of
        the whole global batch, whatever the micro-batches, processes and loss scale.
        """
        if loss is not None:
            check_loss(loss)
        batch = self._passes.batch.holding(self.batch)
        return torch.as_tensor(self._passes.backward(batch, loss, optimizer).compute())

    def apply(self, optimizer: Name = None, *, closure: Callable[[], Any] | None = None) -> None:
        """Check and clip the gradients, and step that optimizer, or all, at the scheduled rate.

        `closure` goes to the optimizer's `step`. One that requires a closure, as LBFGS does, gets
        one by default, which repeats the last `backward`.
        """
        self._passes.apply(optimizer, closure)
