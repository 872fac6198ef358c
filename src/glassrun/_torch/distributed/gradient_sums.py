"""Two ways to sum the gradients of replicas while the backward pass is still running."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from glassrun._torch import private
from glassrun._torch.distributed.processes import Processes
from glassrun._torch.modules import own_weights

_BUCKET_BYTES = 25 << 20
_ABSENT, _SPARSE, _DENSE = range(3)


class GradientSums:
    """Our own all-reduce, which keeps nothing between passes, so each may train other weights.

    Every process gives the same weights. A gradient that no process has stays None.
    """

    def __init__(self, processes: Processes) -> None:
        self.processes = processes

    def backward(self, loss: Tensor, weights: Sequence[Tensor]) -> None:
        """`loss.backward()`, which leaves the sum over processes in each weight's gradient."""
        exchange = _Exchange(weights, self.processes)
        exchange.send_during_backward(loss)
        exchange.finish()

    def sum(self, weights: Sequence[Tensor]) -> None:
        """For gradients that are already there."""
        _Exchange(weights, self.processes).finish()


class DDPGradientSums(GradientSums):
    """PyTorch's DistributedDataParallel, for every pass that it can follow.

    It wraps only the trained weights, since a loss may call parts of the model and train others.
    """

    _ddp: Any = None
    _built_for: list[tuple[Any, ...]] | None = None

    def backward(self, loss: Tensor, weights: Sequence[Tensor]) -> None:
        trained = [weight for weight in weights if weight.requires_grad]
        # DDP hooks these nodes, and a weight gets a new one when its type or device changes.
        nodes = [get_gradient_edge(weight).node for weight in trained]
        if self.processes.any([not _suits_ddp(loss, trained, nodes)])[0]:
            super().backward(loss, trained)
            return
        layout = [(node, w.shape, w.stride()) for node, w in zip(nodes, trained, strict=True)]
        if layout != self._built_for:
            self._ddp = None  # Its buckets are freed before the new ones are made.
            self._ddp, self._built_for = _ddp_over(trained), layout
        try:
            self._ddp(loss).backward()
        except BaseException:
            self._ddp = self._built_for = None  # It would wait for the rest of this pass for ever.
            raise


def _ddp_over(weights: Sequence[Tensor]) -> DistributedDataParallel:
    # Looking for unused weights keeps the buckets in their first order. On three processes that
    # order decides a sum's last bit, which a resume must repeat. DDP warns unless it finds one.
    holder, unused = nn.Identity(), weights[0].new_zeros(1, requires_grad=True)
    own_weights(holder).update({str(n): weight for n, weight in enumerate([unused, *weights])})
    ddp = DistributedDataParallel(holder, init_sync=False, find_unused_parameters=True)
    ddp.register_comm_hook(None, _sum_bucket)
    return ddp


def _sum_bucket(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP's own hook takes the mean."""
    sending: Any = dist.all_reduce(bucket.buffer(), async_op=True)
    return sending.get_future().then(lambda done: done.value()[0])  # type: ignore[no-any-return]


def _suits_ddp(loss: Tensor, weights: Sequence[Tensor], nodes: Sequence[Any]) -> bool:
    """Whether the loss's own graph gives every weight a dense gradient, once.

    DDP's record of unused weights cannot be trusted, since a hook's backward pass adds to it.
    """
    if len({weight.device.type for weight in weights}) != 1 or _SPARSE in map(_layout, weights):
        return False
    if any(weight.is_complex() for weight in weights):  # PyTorch 2.9's DDP scrambles their sums.
        return False
    seen, waiting = {loss.grad_fn}, [loss.grad_fn] if loss.grad_fn else []
    while waiting:
        if private.may_be_sparse_or_reentrant(node := waiting.pop()):
            return False
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)
    return seen.issuperset(nodes)


class _Exchange:
    """One backward pass's buckets."""

    def __init__(self, weights: Sequence[Tensor], processes: Processes) -> None:
        self._processes = processes
        # Gradients arrive roughly from the last weight to the first.
        self._buckets = list(_buckets([one for one in reversed(weights) if one.requires_grad]))
        self._awaited = [set(map(id, bucket)) for bucket in self._buckets]
        self._sent: list[tuple[Tensor, Any]] = []
        self._stale = [False] * len(self._buckets)

    def send_during_backward(self, loss: Tensor) -> None:
        with ExitStack() as hooks:
            for index, bucket in enumerate(self._buckets):
                arrived = functools.partial(self._arrived, index)
                for weight in bucket:
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(arrived))
            loss.backward()

    def finish(self) -> None:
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
