"""Copies from the host to a device, which neither wait for it nor hold up its kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

from glassrun._util.errors import log

_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def has_streams(device: torch.device) -> bool:
    return device.type != "cpu" and hasattr(getattr(torch, device.type, None), "Stream")


class Transfer:
    """`send` each tensor, from any thread. Then `finish`, in the thread that computes with them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._under_way: list[tuple[Tensor, Any]] = []

    def send(self, leaf: Any) -> Any:
        device = self.device
        if not isinstance(leaf, Tensor) or leaf.device == device:
            return leaf
        if leaf.dtype in _NARROWER and _must_narrow(device):
            leaf = leaf.to(_NARROWER[leaf.dtype])
        if not (has_streams(device) and _is_plain(leaf)):
            return leaf.to(device)
        module, side = torch.get_device_module(device), _side_stream(device)
        # A new thread's current device is the first, on which leaving a stream would claim memory.
        with module.device(device), module.stream(side):
            copy = _pinned(leaf).to(device, non_blocking=True)
            self._under_way.append((copy, side.record_event()))
        return copy

    def finish(self) -> None:
        """Queue this thread's later kernels behind the copies. The host does not wait."""
        for copy, arrived in self._under_way:
            computing = torch.get_device_module(self.device).current_stream(self.device)
            computing.wait_event(arrived)
            # Otherwise, once it is freed, the next copy may overwrite it while kernels read it.
            copy.record_stream(computing)
        self._under_way.clear()


def _is_plain(tensor: Tensor) -> bool:
    special = tensor.requires_grad or tensor.is_nested or tensor.is_quantized
    dense = type(tensor) is Tensor and tensor.layout is torch.strided
    return tensor.is_cpu and dense and not special


def _pinned(tensor: Tensor) -> Tensor:
    """`pin_memory` keeps the strides, and so fails on an expanded tensor."""
    if tensor.is_contiguous() and tensor.is_pinned():
        return tensor
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


@functools.cache
def _must_narrow(device: torch.device) -> bool:
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:
        log.info(f"The device {device.type} has no float64, so such data is rounded to float32.")
        return True
    return False
