"""Chooses the device and the precision."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from torch import nn

from glassrun._torch import private
from glassrun._util.errors import GlassrunError

Precision = Literal["auto", "float32", "bfloat16", "float16"]
CPU = torch.device("cpu")


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or the fastest present. Under torchrun, `cuda` is this process's own."""
    alone = int(os.environ.get("WORLD_SIZE", "1")) == 1
    if name is None:
        mps = torch.backends.mps.is_available() and alone
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise GlassrunError(f"Unknown device {name!r}. Use cpu, cuda, cuda:N or mps.") from error
    if device.type == "cpu":
        return CPU
    index = int(os.environ.get("LOCAL_RANK", "0")) if device.index is None else device.index
    present = torch.get_device_module(device).device_count()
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
    if precision == "float32":
        return nullcontext()
    return torch.autocast(device.type, getattr(torch, precision))
