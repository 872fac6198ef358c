"""Muon (Keller Jordan and others, 2024): momentum, with each update made nearly orthogonal."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from glassrun._base.errors import GlassrunError

# The published quintic. It is steep at zero, and leaves singular values near 1 but not on it.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315


class Muon(torch.optim.Optimizer):
    """An optimizer for hidden matrices and convolution filters. Give the rest to AdamW.

        Muon([p for p in blocks.parameters() if p.ndim >= 2], lr=0.02)

    A filter counts as a matrix with one row for each output channel. `weight_decay` is decoupled,
    as in AdamW, and `iterations` counts Newton-Schulz steps. Unlike `torch.optim.Muon` this takes
    filters, and avoids bfloat16 on processors, where it can be fifty times slower.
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
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)
        return loss

    @torch.no_grad()
    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        velocity = state["momentum_buffer"].mul_(group["momentum"]).add_(gradient)
        nesterov = gradient.add(velocity, alpha=group["momentum"])
        update = _orthogonalize_shards(nesterov, group["iterations"])
        rows, columns = weight.shape[0], math.prod(weight.shape[1:])
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.add_(update, alpha=-group["lr"] * math.sqrt(max(1, rows / columns)))


def _orthogonalize_shards(update: Any, iterations: int) -> Tensor:
    """Under FSDP2 a process holds some rows only: it gathers the rest, then keeps its own."""
    if not hasattr(update, "full_tensor"):
        return _orthogonalize(update, iterations)
    from torch.distributed.tensor import distribute_tensor

    whole = _orthogonalize(update.full_tensor(), iterations)
    return distribute_tensor(whole, update.device_mesh, update.placements, src_data_rank=None)


def _orthogonalize(update: Tensor, iterations: int) -> Tensor:
    """Move every singular value of `update`, seen as `[rows, the rest]`, towards 1."""
    halve = update.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    matrix = update.flatten(1).float()
    matrix = (matrix / matrix.norm().clamp(min=1e-12)).to(torch.bfloat16 if halve else torch.float)
    tall = matrix.shape[0] > matrix.shape[1]
    matrix = matrix.T if tall else matrix
    for _ in range(iterations):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=_LINEAR)
    return (matrix.T if tall else matrix).reshape(update.shape).to(update.dtype)
