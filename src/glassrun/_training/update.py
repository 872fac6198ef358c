"""One step's arithmetic: the gradients of a global batch, their check, and the update."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from glassrun._distributed.parallel import Forward, local_part
from glassrun._evaluation.losses import read_loss
from glassrun._evaluation.metrics import Mean, merged
from glassrun._input.reader import Share
from glassrun._runs.weights import BufferBackup
from glassrun._torch.devices import Precision, autocast
from glassrun._torch.nested import slice_rows
from glassrun._training.optimizers import Optimizers
from glassrun._util.errors import GlassrunError


@dataclass
class LossScale:
    """Keeps float16 gradients in range: halves after an overflow, doubles after 2,000 without."""

    value: float = 2.0**16
    good_steps: int = 0

    def update(self, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else (self.good_steps + 1) % 2000
        if self.good_steps == 0:
            self.value *= 0.5 if overflowed else 2


@dataclass(kw_only=True)
class Updater:
    forward: Forward
    optimizers: Optimizers
    device: torch.device
    precision: Precision
    microbatches: int
    clip_norm: float | None
    check: bool

    def __post_init__(self) -> None:
        self.processes = self.forward.processes
        self.scale = LossScale() if self.precision == "float16" else None
        self.backup = BufferBackup(self.forward.model)
        unique = {id(w): w for w in (*self.forward.model.parameters(), *self.optimizers.weights())}
        self._weights = list(unique.values())
        self._all_float32_on_cpu = all(w.is_cpu and w.dtype == torch.float32 for w in self._weights)
        self._found, self._one = torch.zeros(()), torch.ones(())
        self._norm: Tensor | None = None

    def update(self, share: Share, step: int) -> tuple[dict[str, Mean], bool]:
        """Take the zero-based `step`. Returns its metrics, and whether it was finite."""
        self.optimizers.set_rates(step)
        if self.check:
            self.backup.save()
        metrics, counted = self.backward(share, self.forward)
        gradients = self._gradients()
        self._norm = None
        if self.processes.size > 1:
            metrics = self._sum_over_processes(metrics, gradients)
        # The backward passes divided by rows, since the loss's own count was not yet known.
        factor: Any = 1.0 if self.scale is None else 1 / self.scale.value
        if counted or self.processes.size > 1:
            factor = factor * share.total_rows / _at_least_tiny(metrics["loss"].count)
        if not isinstance(factor, float) or factor != 1.0:
            torch._foreach_mul_(gradients, factor)
            self._norm = None if self._norm is None else self._norm * factor
        if (self.check or self.scale) and not self._all_finite(metrics["loss"].total, gradients):
            return metrics, self._reject(metrics["loss"].total)
        if self.clip_norm is not None:
            clipping = (self.clip_norm / (self.gradient_norm() + 1e-6)).clamp(max=1.0)
            torch._foreach_mul_(gradients, clipping)
        self.optimizers.step()
        if self.scale is not None:
            self.scale.update(overflowed=False)
        if self.processes.size > 1:
            self.forward.share_buffers()
        return metrics, True

    def backward(self, share: Share, forward: Callable[[Any], Any]) -> tuple[dict[str, Any], bool]:
        """Fill in the gradients. Returns this process's means, and whether the loss is a Mean."""
        for weight in self._weights:
            weight.grad = None
        per_row = self.processes.size / share.total_rows * (self.scale.value if self.scale else 1)
        metrics: dict[str, Any] = {}
        counted = False
        for batch, rows, last in self._microbatches(share):
            with nullcontext() if last else self.forward.accumulating():
                with autocast(self.precision, self.device):
                    result = forward(batch)
                loss, found = read_loss(result, rows, only_means=True)
                total: Any = loss.total if isinstance(loss, Mean) else loss
                scaling = per_row * (min(rows, 1) if isinstance(loss, Mean) else rows)
                if not total.requires_grad:
                    raise GlassrunError(
                        "The loss does not depend on any trained weight. Look for .item(), "
                        ".detach() or no_grad() in it, or for a model that is wholly frozen."
                    )
                (total if math.isclose(scaling, 1) else total.float() * scaling).backward()
            metrics = merged(metrics, found) if metrics else found
            counted |= isinstance(loss, Mean)
        return metrics, counted

    def gradient_norm(self) -> Tensor:
        """The last step's, before clipping."""
        if self._norm is None:
            self._norm = _norm(self._gradients()).to(self.device)
        return self._norm

    def _microbatches(self, share: Share) -> Iterator[tuple[Any, int, bool]]:
        # FSDP2 needs the same number of passes on every process.
        count = min(self.microbatches, max(1, share.total_rows // self.processes.size))
        if count == 1:
            yield share.batch, share.rows, True
            return
        for index in range(count):
            start, stop = index * share.rows // count, (index + 1) * share.rows // count
            batch = slice_rows(share.batch, share.rows, slice(start, stop))
            yield batch, stop - start, index == count - 1

    def _gradients(self) -> list[Tensor]:
        gradients = []
        for weight in self._weights:
            if (gradient := weight.grad) is not None:
                if gradient.is_sparse:
                    weight.grad = gradient = gradient.coalesce()
                    gradient = gradient._values()
                gradients.append(local_part(gradient) if self.forward.sharded else gradient)
        return gradients

    def _sum_over_processes(
        self, metrics: dict[str, Mean], gradients: list[Tensor]
    ) -> dict[str, Mean]:
        """One all-reduce carries every total and count, and the gradients' squared norm."""
        numbers = [n for _, mean in sorted(metrics.items()) for n in (mean.total, mean.count)]
        dtype = torch.float64 if self.device.type == "cpu" else torch.float32
        parts = [
            n.to(dtype)
            if isinstance(n, Tensor)
            else torch.full((), n, dtype=dtype, device=self.device)
            for n in (*numbers, _norm(gradients).to(self.device).square())
        ]
        sums = torch.stack(parts)
        dist.all_reduce(sums)
        copies = 1 if self.forward.sharded else self.processes.size
        self._norm = (sums[-1] / copies).sqrt().float()
        return {
            name: replace(mean, total=sums[2 * index], count=sums[2 * index + 1])
            for index, (name, mean) in enumerate(sorted(metrics.items()))
        }

    def _all_finite(self, loss: Tensor | float, gradients: list[Tensor]) -> bool:
        """The step's one wait for the device."""
        if self._all_float32_on_cpu and self._norm is None:
            # A quarter of the cost of the norm, which shows on a small model.
            torch._amp_foreach_non_finite_check_and_unscale_(gradients, self._found, self._one)
            if self._found.item():
                self._found.zero_()
                return False
            return math.isfinite(loss)
        return math.isfinite(self.gradient_norm() + loss)

    def _reject(self, loss: Tensor | float) -> bool:
        """Leave a step unapplied. Returns whether it was only float16's usual overflow."""
        self.backup.restore()
        overflow = self.scale is not None and self.scale.value > 1 and math.isfinite(loss)
        if self.scale is not None and overflow:
            self.scale.update(overflowed=True)
        return overflow or not self.check


def _norm(gradients: list[Tensor]) -> Tensor:
    if not gradients:
        return torch.zeros(())
    norms = [norm.float() for norm in torch._foreach_norm(gradients)]
    norm: Tensor = torch.linalg.vector_norm(torch.stack(norms))
    return norm


def _at_least_tiny(count: Tensor | float) -> Tensor | float:
    """A batch with nothing to count has zero gradients, which must stay zero."""
    return count.float().clamp_min(1e-9) if isinstance(count, Tensor) else count or 1.0
