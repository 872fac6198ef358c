"""PyTorch's global switches that choose a device's kernels, each set for a block and put back."""

import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from glassrun._torch.modules import method_replaced
from glassrun._torch.nested import map_leaves

_CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"


@contextmanager
def kernels_chosen(
    device: torch.device, *, deterministic: bool, cudnn_benchmark: bool
) -> Iterator[None]:
    """A switch that is not asked for stays as the program has set it."""
    cudnn = torch.backends.cudnn
    with ExitStack() as undo:
        if device.type == "cuda":  # So that a loss's plain "cuda" means the run's own device.
            undo.enter_context(torch.cuda.device(device))
        if deterministic or cudnn_benchmark:
            # Timing may pick another kernel in each process, even among the deterministic ones.
            undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            cudnn.benchmark = not deterministic
        if deterministic:
            undo.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(True)
            # PyTorch 2.9 refuses to multiply matrices without it.
            if device.type == "cuda" and _CUBLAS_WORKSPACE not in os.environ:
                undo.callback(os.environ.pop, _CUBLAS_WORKSPACE, None)
                os.environ[_CUBLAS_WORKSPACE] = ":4096:8"
        yield


@contextmanager
def recurrent_layers_outside_autocast(model: nn.Module) -> Iterator[None]:
    """Autocast runs cuDNN's LSTM and GRU in float16, even when it is asked for bfloat16.

    A run in bfloat16 scales no loss, so their small gradients would round to zero.
    """
    with ExitStack() as undo:
        for layer in model.modules():
            # Not by a pair of hooks, after which compiled code would leave autocast off.
            if isinstance(layer, nn.RNNBase):
                forward = functools.partial(_without_autocast, layer, layer.forward)
                undo.enter_context(method_replaced(layer, "forward", forward))
        yield


def _without_autocast(layer: nn.Module, forward: Any, /, *arguments: Any, **options: Any) -> Any:
    weight = next(layer.parameters())

    def as_the_weights(leaf: Any) -> Any:
        is_float = isinstance(leaf, Tensor) and leaf.is_floating_point()
        return leaf.to(weight.dtype) if is_float else leaf

    arguments, options = map_leaves(as_the_weights, (arguments, options))
    with torch.autocast(weight.device.type, enabled=False):
        return forward(*arguments, **options)
