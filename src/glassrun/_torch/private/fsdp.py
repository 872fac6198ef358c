"""Swaps the weights of a model under FSDP2, which relies on how it keeps their memory."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from glassrun._torch.shards import local_part, own_rows


@contextmanager
def unsharded(root: Any, modules: Sequence[Any], optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """The sharded `modules` and the optimizers hold whole weights, whose changes are kept."""
    shards = list(root.parameters())
    with ExitStack() as undo:
        for module in modules:
            undo.callback(module.set_reshard_after_forward, module is not root, recurse=False)
            undo.callback(module.reshard)
            module.unshard()
            module.set_reshard_after_forward(False, recurse=False)
        weights = list(root.parameters())
        # FSDP2 frees its memory by resizing it, which fails once a hook has called .numpy() on it.
        for weight, shard in zip(weights, shards, strict=True):
            memory, weight.data = weight.data, weight.data.clone()
            memory.untyped_storage().resize_(0)
            undo.callback(_write_back, weight, shard, memory)
        _substitute(optimizers, shards, weights)
        undo.callback(_substitute, optimizers, weights, shards)
        yield


def _write_back(weight: Tensor, shard: Tensor, memory: Tensor) -> None:
    local_part(shard.detach()).copy_(weight.detach()[own_rows(shard)])
    shard.requires_grad_(weight.requires_grad)
    weight.data, weight.grad = memory, None


def _substitute(optimizers: Sequence[Optimizer], old: list[Tensor], new: list[Tensor]) -> None:
    others = dict(zip(map(id, old), new, strict=True))
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"] = [others.get(id(weight), weight) for weight in group["params"]]
        for weight in [weight for weight in optimizer.state if id(weight) in others]:
            optimizer.state[others[id(weight)]] = optimizer.state.pop(weight)
