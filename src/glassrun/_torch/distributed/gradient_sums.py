"""Sums the gradients of replicas while the backward pass is still running.

PyTorch's DistributedDataParallel fixes the set of trained weights when it is built, and orders
its buckets by what the first step did. Here the buckets follow from the weights that are trained
in this pass alone, so thawing, alternating optimizers and resuming need nothing more.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from glassrun._torch.distributed.processes import Processes

_BUCKET_BYTES = 25 << 20
_ABSENT, _SPARSE, _DENSE = range(3)


class GradientSums:
    """One backward pass's exchange. Every process makes it from the same weights."""

    def __init__(self, weights: Sequence[Tensor], processes: Processes) -> None:
        self._processes = processes
        # Gradients arrive roughly from the last weight to the first.
        self._buckets = list(_buckets([one for one in reversed(weights) if one.requires_grad]))
        self._awaited = [set(map(id, bucket)) for bucket in self._buckets]
        self._sent: list[tuple[Tensor, Any]] = []
        self._stale = [False] * len(self._buckets)

    @contextmanager
    def as_they_arrive(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for index, bucket in enumerate(self._buckets):
                arrived = functools.partial(self._arrived, index)
                for weight in bucket:
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(arrived))
            yield

    def finish(self) -> None:
        """Leave the sum in each gradient. One that no process has stays None."""
        self._sent += map(_send, self._buckets[len(self._sent) :])
        layouts = [_layout(weight) for bucket in self._buckets for weight in bucket]
        agreed = iter(self._processes.any([*self._stale, *layouts]))
        for index, bucket in enumerate(self._buckets):
            if next(agreed):
                self._sent[index][1].wait()
                self._sent[index] = _send(bucket)
        for bucket, (flat, sending) in zip(self._buckets, self._sent, strict=True):
            sending.wait()
            for weight, total in zip(bucket, flat.split([w.numel() for w in bucket]), strict=True):
                _receive(weight, total.view(weight.shape), next(agreed))

    def _arrived(self, index: int, weight: Tensor) -> None:
        # Recomputed blocks may add to a gradient a second time, after it has gone.
        self._stale[index] |= index < len(self._sent)
        self._awaited[index].discard(id(weight))
        # In order, since processes that use other weights must still send the same sequence.
        while len(self._sent) < len(self._buckets) and not self._awaited[len(self._sent)]:
            self._sent.append(_send(self._buckets[len(self._sent)]))


def _buckets(weights: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for weight in weights:
        alike = bucket and (weight.dtype, weight.device) == (bucket[0].dtype, bucket[0].device)
        if bucket and (size >= _BUCKET_BYTES or not alike):
            yield bucket
            bucket, size = [], 0
        bucket.append(weight)
        size += weight.nbytes
    if bucket:
        yield bucket


def _layout(weight: Tensor) -> int:
    return _ABSENT if weight.grad is None else _SPARSE if weight.grad.is_sparse else _DENSE


@torch.no_grad()
def _send(bucket: Sequence[Tensor]) -> tuple[Tensor, Any]:
    gradients = (torch.zeros_like(w) if w.grad is None else w.grad.to_dense() for w in bucket)
    flat = torch.cat([gradient.reshape(-1) for gradient in gradients])
    return flat, dist.all_reduce(flat, async_op=True)


def _receive(weight: Tensor, total: Tensor, layout: int) -> None:
    if layout == _SPARSE:
        weight.grad = total.to_sparse(1)
    elif layout == _DENSE:
        own = weight.grad if _layout(weight) == _DENSE else None
        weight.grad = (torch.empty_like(weight) if own is None else own).copy_(total)
