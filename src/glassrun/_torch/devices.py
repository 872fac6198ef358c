"""Chooses the device and the precision."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import torch
from torch import nn

from glassrun._torch import private
from glassrun._util.errors import GlassrunError

Precision = Literal["auto", "float32", "tf32", "bfloat16", "float16"]
CPU = torch.device("cpu")


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or the fastest present. Under torchrun, `cuda` is this process's own."""
    alone = int(os.environ.get("WORLD_SIZE", "1")) == 1
    if name is None:
        mps = torch.backends.mps.is_available() and alone
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    try:
        device = torch.device(name)
        backend = torch.get_device_module(device)
    except RuntimeError as error:
        raise GlassrunError(f"Unknown device {name!r}. Use cpu, cuda, cuda:N or mps.") from error
    if device.type == "cpu":
        return CPU
    index = int(os.environ.get("LOCAL_RANK", "0")) if device.index is None else device.index
    present = backend.device_count()
    if index >= present:
        raise GlassrunError(
            f"The device {device.type}:{index} is not there: PyTorch sees {present} of its type. "
            "Choose another, such as cpu."
        )
    return torch.device(device.type, index)


def device_of(model: nn.Module) -> torch.device:
    return next((t.device for t in (*model.parameters(), *model.buffers())), CPU)


def resolve_precision(precision: Precision, device: torch.device) -> Precision:
    """`auto` is bfloat16 where the hardware computes in it; emulated, it is slower than float32."""
    if precision != "auto":
        return precision
    return "bfloat16" if has_bfloat16(device) else "float32"


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and private.cpu_has_bfloat16()


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    """Around a forward pass."""
    if precision in ("float32", "tf32"):
        return backward_precision(precision)
    return torch.autocast(device.type, getattr(torch, precision))


def backward_precision(precision: Precision) -> AbstractContextManager[Any]:
    """Around a backward pass, which follows autocast's types by itself, but not TF32."""
    return _tf32() if precision == "tf32" else nullcontext()


@contextmanager
def _tf32() -> Iterator[None]:
    """PyTorch has an old switch and a new one, and its compiler fails if they disagree."""
    matmul = torch.backends.cuda.matmul
    if (before := matmul.fp32_precision) == "tf32":
        yield
        return
    matmul.allow_tf32 = True  # It sets both.
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        matmul.fp32_precision = before


def memory_in_use(device: torch.device) -> int | None:
    """The most bytes that tensors have held so far, or on MPS what the driver holds now."""
    if device.type == "cpu":
        return None
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    peak = getattr(torch.get_device_module(device), "max_memory_allocated", None)
    return peak(device) if peak else None
