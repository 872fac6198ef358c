"""The gradients of one global batch, over its micro-batches and processes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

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
from glassrun._torch.nested import slice_rows
from glassrun._torch.shards import local_part
from glassrun._util.errors import GlassrunError

_FEW_VALUES = 1 << 18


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

    def release(self) -> None:
        """Keep only the norm, so that a step which someone holds does not hold this memory."""
        if self._norm is not None or not self._are_few:
            self.norm()
            self.tensors = []

    def clip(self, most: float) -> None:
        private.foreach_mul_(self.tensors, (most / (self.norm() + 1e-6)).clamp(max=1.0))


@dataclass(frozen=True, kw_only=True)
class Backward:
    forward: Forward
    device: torch.device
    precision: Precision
    microbatches: int
    sums: GradientSums | None = None  # Between replicas, if there are any
    # The NaN report looks at this process's own loss and gradients before they meet the others'.
    inspect: Callable[[Mean, Gradients], None] | None = None

    def __call__(
        self, loss: Loss, share: Batch, weights: Sequence[Tensor], scale: float
    ) -> tuple[dict[str, Mean], Gradients]:
        """Fill in the global batch's gradients, and return its means too."""
        forward, size = self.forward, self.forward.processes.size
        # FSDP2 takes the mean over processes, where replicas take the sum.
        per_row = scale * (size if forward.sharded else 1) / share.total_rows
        metrics: dict[str, Any] = {}
        counted = False
        for batch, rows, last in self._microbatches(share):
            with autocast(self.precision, self.device):
                result = forward(loss, batch)
            value, found = read_loss(result, rows, only_means=True)
            has_count = not isinstance(value, Tensor)
            total: Any = value if isinstance(value, Tensor) else value.total
            scaling = per_row * (min(rows, 1) if has_count else rows)
            if not total.requires_grad:
                raise GlassrunError(
                    "The loss does not depend on any trained weight. Look for .item(), "
                    ".detach() or no_grad() in it, or for a model that is wholly frozen."
                )
            scaled = total if math.isclose(scaling, 1) else total.float() * scaling
            with backward_precision(self.precision):
                if last and self.sums and not self.inspect:
                    self.sums.backward(scaled, weights)
                else:
                    scaled.backward()
            metrics = merged(metrics, found) if metrics else found
            counted |= has_count
        if self.inspect:
            self.inspect(metrics["loss"], Gradients(weights, forward))
            if self.sums:
                self.sums.sum(weights)
        if size > 1:
            metrics = self._summed_over_processes(metrics)
        gradients = Gradients(weights, forward)
        # The passes divided by rows, since the loss's own count was not yet known.
        if counted:
            count = _at_least_tiny(metrics["loss"].count)
            private.foreach_mul_(gradients.tensors, 1 / scale * share.total_rows / count)
        elif scale != 1:
            private.foreach_mul_(gradients.tensors, 1 / scale)
        return metrics, gradients

    def _microbatches(self, share: Batch) -> Iterable[tuple[Any, int, bool]]:
        """Each one's batch, its rows, and whether it is the last."""
        return [(share.data, share.rows, True)] if self.microbatches == 1 else self._cut(share)

    def _cut(self, share: Batch) -> Iterator[tuple[Any, int, bool]]:
        # FSDP2 needs the same number of passes on every process.
        count = min(self.microbatches, max(1, share.total_rows // self.forward.processes.size))
        for index in range(count):
            start, stop = index * share.rows // count, (index + 1) * share.rows // count
            part = slice(start, stop) if start < stop else slice(0, 2)
            whole = count == 1 or not share.rows
            batch = share.data if whole else slice_rows(share.data, share.rows, part)
            yield batch, stop - start, index == count - 1

    def _summed_over_processes(self, metrics: dict[str, Mean]) -> dict[str, Mean]:
        """One all-reduce carries every total and count."""
        numbers = [n for _, mean in sorted(metrics.items()) for n in (mean.total, mean.count)]
        dtype = torch.float64 if self.device.type == "cpu" else torch.float32
        parts = [
            n.to(dtype)
            if isinstance(n, Tensor)
            else torch.full((), n, dtype=dtype, device=self.device)
            for n in numbers
        ]
        dist.all_reduce(sums := torch.stack(parts))
        return {
            name: replace(mean, total=sums[2 * index], count=sums[2 * index + 1])
            for index, (name, mean) in enumerate(sorted(metrics.items()))
        }


def _at_least_tiny(count: Tensor | float) -> Tensor | float:
    """A batch with nothing to count has zero gradients, which must stay zero."""
    return count.float().clamp_min(1e-9) if isinstance(count, Tensor) else count or 1.0
