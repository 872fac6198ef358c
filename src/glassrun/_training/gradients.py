"""The gradients of one global batch, over its micro-batches and processes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from glassrun._core.batch import Batch
from glassrun._core.losses import Loss, read_loss
from glassrun._core.metrics import Mean, merged
from glassrun._torch import private
from glassrun._torch.devices import Precision, autocast, backward_precision
from glassrun._torch.distributed.gradient_sums import GradientSums
from glassrun._torch.distributed.parallel import Forward
from glassrun._torch.shards import local_part
from glassrun._training.turns import Turns
from glassrun._util.errors import GlassrunError, log

_FEW_VALUES = 1 << 18
_EVEN_ONE_ROW = (
    "Even one example at a time does not fit. Turn on `recompute`, or use shorter examples or a "
    "smaller model."
)


class Gradients:
    """Those that some weights hold now. Under FSDP2, this process's shards of them."""

    def __init__(self, weights: Sequence[Tensor], forward: Forward) -> None:
        self.tensors: list[Tensor] = []
        self._sharded = forward.sharded
        self._norm: Tensor | None = None
        self.checked_norm: float | None = None  # Where the finite check has given it for nothing
        values = math.inf if self._sharded else 0
        for weight in weights:
            if (gradient := weight.grad) is not None:
                if gradient.is_sparse:
                    weight.grad = gradient = gradient.coalesce()
                    gradient = gradient.values()
                self.tensors.append(local_part(gradient) if self._sharded else gradient)
                is_plain = gradient.is_cpu and gradient.dtype is torch.float32
                values += gradient.numel() if is_plain else math.inf
        # On a small model on the CPU, the usual way to the norm would show in a step's time.
        self._are_few = values < _FEW_VALUES

    def norm(self) -> Tensor:
        """As it was when first asked for."""
        if self._norm is None:
            norms = [norm.float() for norm in private.foreach_norm(self.tensors)]
            self._norm = torch.linalg.vector_norm(torch.stack(norms or [torch.zeros(())]))
            if self._sharded:
                dist.all_reduce(square := self._norm.square())
                self._norm = square.sqrt()
        return self._norm

    def are_finite(self, loss: Tensor | float = 0.0) -> bool:
        """This waits for the device."""
        if self._are_few:
            self.checked_norm = norm = private.joint_norm(self.tensors)
            return (math.isfinite(norm) or private.all_finite(self.tensors)) and math.isfinite(loss)
        return math.isfinite(self.norm() + loss)

    def clip(self, most: float) -> None:
        private.foreach_mul_(self.tensors, (most / (self.norm() + 1e-6)).clamp(max=1.0))


@dataclass(frozen=True, kw_only=True)
class Backward:
    forward: Forward
    device: torch.device
    precision: Precision
    microbatches: int | Literal["auto"]
    sums: GradientSums | None = None  # Between replicas, if there are any
    turns: Turns | None = None  # In their place, where one process replays several
    # The NaN report looks at this process's own loss and gradients before they meet the others'.
    inspect: Callable[[Mean, Gradients], None] | None = None
    counts_tried: set[int] = field(default_factory=set)  # Each is reported once.

    def __call__(
        self, loss: Loss, batch: Batch, weights: Sequence[Tensor], scale: float
    ) -> tuple[dict[str, Mean], Gradients]:
        """Fill in the global batch's gradients, and return its means too."""
        if self.turns and batch.per_process:
            size, parts = len(batch.per_process), self.turns.each(batch, weights)
            each = [self._accumulate(loss, part, weights, scale, size) for part in parts]
            metrics, counted = each[-1]
            metrics = _from_numbers(metrics, sum(self._as_numbers(one) for one, _ in each))
        else:
            size = self.forward.processes.size
            metrics, counted = self._accumulate(loss, batch, weights, scale, size)
            if self.inspect:
                self.inspect(metrics["loss"], Gradients(weights, self.forward))
                if self.sums:
                    self.sums.sum(weights)
            if size > 1:
                dist.all_reduce(numbers := self._as_numbers(metrics))
                metrics = _from_numbers(metrics, numbers)
        gradients = Gradients(weights, self.forward)
        # The passes divided by rows, since the loss's own count was not yet known.
        if counted:
            count = _at_least_tiny(metrics["loss"].count)
            private.foreach_mul_(gradients.tensors, 1 / scale * batch.total_rows / count)
        elif scale != 1:
            private.foreach_mul_(gradients.tensors, 1 / scale)
        return metrics, gradients

    def _accumulate(
        self, loss: Loss, batch: Batch, weights: Sequence[Tensor], scale: float, processes: int
    ) -> tuple[dict[str, Any], bool]:
        """One process's passes. Returns its means, and whether the loss has a count of its own."""
        if self.microbatches != "auto" or self.forward.sharded:
            # FSDP2 needs the same number of passes on every process.
            wanted = 1 if self.microbatches == "auto" else self.microbatches
            count = min(wanted, max(1, batch.total_rows // processes))
            return self._passes(loss, batch, weights, scale, processes, count)
        # A process may have to start again alone, so none sends anything before it is through.
        alone, count = replace(self, sums=None), 1
        while True:
            try:
                found = alone._passes(loss, batch, weights, scale, processes, count)
                break
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
                if count >= batch.rows:
                    error.add_note(_EVEN_ONE_ROW)
                    raise
            # Here the error is gone, and with it the activations that its traceback held.
            count = min(2 * count, batch.rows)
            for weight in weights:
                weight.grad = None
            if count not in self.counts_tried:
                self.counts_tried.add(count)
                log.warning(f"A step ran out of memory. Trying it in {count} micro-batches.")
        if self.sums and not self.inspect:
            self.sums.sum(weights)
        return found

    def _passes(
        self,
        loss: Loss,
        batch: Batch,
        weights: Sequence[Tensor],
        scale: float,
        processes: int,
        count: int,
    ) -> tuple[dict[str, Any], bool]:
        # FSDP2 takes the mean over processes, where replicas take the sum.
        per_row = scale * (processes if self.forward.sharded else 1) / batch.total_rows
        metrics: dict[str, Any] = {}
        counted = False
        for place, part in enumerate(batch.split(count), 1):
            with autocast(self.precision, self.device):
                result = self.forward(loss, part.data)
            value, found = read_loss(result, part.rows, only_means=True)
            has_count = not isinstance(value, Tensor)
            total: Any = value if isinstance(value, Tensor) else value.total
            scaling = per_row * (min(part.rows, 1) if has_count else part.rows)
            if not total.requires_grad:
                raise GlassrunError(
                    "The loss does not depend on any trained weight. Look for .item(), "
                    ".detach() or no_grad() in it, or for a model that is wholly frozen."
                )
            scaled = total if math.isclose(scaling, 1) else total.float() * scaling
            with backward_precision(self.precision):
                if self.sums and place == count and not self.inspect:
                    self.sums.backward(scaled, weights)
                else:
                    scaled.backward()
            metrics = merged(metrics, found) if metrics else found
            counted |= has_count
        return metrics, counted

    def _as_numbers(self, metrics: dict[str, Mean]) -> Tensor:
        """Every total and count, so that one all-reduce carries them."""
        numbers = [n for _, mean in sorted(metrics.items()) for n in (mean.total, mean.count)]
        dtype = torch.float64 if self.device.type == "cpu" else torch.float32
        parts = [
            n.to(dtype)
            if isinstance(n, Tensor)
            else torch.full((), n, dtype=dtype, device=self.device)
            for n in numbers
        ]
        return torch.stack(parts)


def _is_out_of_memory(error: Exception) -> bool:
    """On the CPU and on MPS, only the message tells."""
    said = any(words in str(error) for words in ("DefaultCPUAllocator", "out of memory"))
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _from_numbers(metrics: dict[str, Mean], numbers: Any) -> dict[str, Mean]:
    return {
        name: replace(mean, total=numbers[2 * index], count=numbers[2 * index + 1])
        for index, (name, mean) in enumerate(sorted(metrics.items()))
    }


def _at_least_tiny(count: Tensor | float) -> Tensor | float:
    """A batch with nothing to count has zero gradients, which must stay zero."""
    return count.float().clamp_min(1e-9) if isinstance(count, Tensor) else count or 1.0
