"""Muon (Keller Jordan and others, 2024): momentum, with each update made nearly orthogonal."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from glassrun._torch.devices import has_bfloat16
from glassrun._torch.shards import as_shard, is_sharded, own_rows
from glassrun._util.errors import GlassrunError

# The published quintic. It is steep at zero, and leaves singular values near 1 but not on it.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_VALUES_AT_ONCE = 1 << 22


class Muon(torch.optim.Optimizer):
    """An optimizer for hidden matrices and convolution filters. Give the rest to AdamW.

        Muon([p for p in blocks.parameters() if p.ndim >= 2], lr=0.02)

    A filter counts as a matrix with one row for each output channel. `weight_decay` is decoupled,
    as in AdamW, and `iterations` counts Newton-Schulz steps. Unlike `torch.optim.Muon` this takes
    filters, and uses bfloat16 only where the hardware has it: emulated, it can be 50 times slower.
    """

    def __init__(
        self,
        params: ParamsT,
        *,
        lr: float = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        iterations: int = 5,
    ) -> None:
        settings = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "iterations": iterations,
        }
        if not (lr >= 0 and 0 <= momentum < 1 and weight_decay >= 0 and iterations >= 1):
            raise GlassrunError(
                "Muon needs lr >= 0, 0 <= momentum < 1, weight_decay >= 0 and iterations >= 1, "
                f"but was given {settings}."
            )
        super().__init__(params, settings)
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.ndim < 2:
                    raise GlassrunError(
                        "Muon updates matrices and filters, but was given a parameter of shape "
                        f"{list(weight.shape)}. Give biases and gains to another optimizer."
                    )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        for group in self.param_groups:
            for weights in _alike([one for one in group["params"] if one.grad is not None]):
                self._update(weights, group)
        return loss

    @torch.no_grad()
    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        directions = torch.stack([self._direction(one, group["momentum"]) for one in weights])
        updates = _orthogonalize(directions.flatten(2), group["iterations"])
        rate, gain = group["lr"], _gain(updates)
        for weight, update in zip(weights, updates.reshape(directions.shape), strict=True):
            whole = update.to(weight.dtype)
            own = as_shard(whole[own_rows(weight)], weight) if is_sharded(weight) else whole
            weight.mul_(1 - rate * group["weight_decay"])
            weight.add_(own, alpha=-rate * gain)

    def _direction(self, weight: Any, momentum: float) -> Any:
        """Nesterov's. Under FSDP2 a process holds some rows only, and gathers the rest."""
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        velocity = state["momentum_buffer"].mul_(momentum).add_(weight.grad)
        direction = weight.grad.add(velocity, alpha=momentum)
        return direction.full_tensor() if is_sharded(direction) else direction


def moves_along(directions: Tensor, iterations: int) -> Tensor:
    """The moves that a rate of 1 makes against a stack of directions."""
    updates = _orthogonalize(directions.flatten(2), iterations)
    return (updates.float() * _gain(updates)).reshape(directions.shape)


def _gain(matrices: Tensor) -> float:
    return math.sqrt(max(1, matrices.shape[1] / matrices.shape[2]))


def _alike(weights: list[Tensor]) -> Iterator[list[Tensor]]:
    """Small matrices of one shape go much faster together."""
    kinds: dict[object, list[Tensor]] = {}
    for weight in weights:
        kinds.setdefault((weight.shape, weight.dtype, weight.device), []).append(weight)
    for same in kinds.values():
        count = max(1, _VALUES_AT_ONCE // max(1, same[0].numel()))
        yield from (same[first : first + count] for first in range(0, len(same), count))


def _orthogonalize(matrices: Tensor, iterations: int) -> Tensor:
    """Move every singular value of `[count, rows, columns]` matrices towards 1."""
    matrices = matrices.float()
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    matrices = matrices.bfloat16() if has_bfloat16(matrices.device) else matrices
    tall = matrices.shape[1] > matrices.shape[2]
    matrices = matrices.mT if tall else matrices
    for _ in range(iterations):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=_LINEAR)
    return matrices.mT if tall else matrices
