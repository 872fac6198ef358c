"""Digests that are cheap enough for every step, and that leave their tensors untouched."""

import ctypes
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from glassrun._recording.figures import Figure
from glassrun._torch.nested import parts_of
from glassrun._torch.shards import local_part

_MOST_BYTES, _SAMPLES, _PROBED_VALUES, _PROBED_WEIGHTS = 1 << 17, 4093, 64, 3


def digest_of(data: Any, start: int = 0) -> int:
    """A large tensor counts by an even sample, and one on a device by its shape alone."""
    if isinstance(data, Tensor):
        if type(data) is not Tensor:
            data = local_part(data).as_subclass(Tensor)
        if data.is_nested or not (data.is_cpu and data.layout is torch.strided):
            return zlib.crc32(b"" if data.is_nested else repr(data.shape).encode(), start)
        if data.nbytes > _MOST_BYTES:
            data = _sample(data.detach())
        return _checksum(data.contiguous(), start)
    if isinstance(data, np.ndarray) and data.dtype.kind in "biufc":
        sample = data.flat[:: data.size // _SAMPLES | 1] if data.nbytes > _MOST_BYTES else data
        return zlib.crc32(sample.tobytes(), start)
    if isinstance(data, str | bytes | int | float):
        return zlib.crc32(repr(data).encode(errors="replace"), start)
    for _, part in parts_of(data):
        start = digest_of(part, start)
    return start


def sum_on_device(tensors: list[Tensor]) -> Figure:
    """What stands for a digest where the values cannot be read without waiting."""
    away = [one for one in tensors if not one.is_cpu and one.layout is torch.strided]
    return sum(_sample(one.detach()).real.float().nan_to_num().sum() for one in away)


def weights_probe(optimizer: Optimizer) -> Figure:
    """A number that nearly every update changes, from a few values of a few weights."""
    return probe_of([one for group in optimizer.param_groups for one in group["params"]])


def probe_of(weights: list[Tensor]) -> Figure:
    weights = [one for one in weights if one.requires_grad] or weights
    digest, total = 0, 0
    for weight in weights[:: -(len(weights) // _PROBED_WEIGHTS + 1)]:
        weight = local_part(weight)
        if weight.is_cpu and weight.is_contiguous():
            first = weight.numel() // 2
            count = min(_PROBED_VALUES, weight.numel() - first) * weight.itemsize
            values = ctypes.string_at(weight.data_ptr() + first * weight.itemsize, count)
            digest = zlib.crc32(values, digest)
        else:
            total = total + _sample(weight.detach()).real.float().sum()  # type: ignore[assignment]
    return total if torch.is_tensor(total) else digest


def _sample(tensor: Tensor) -> Tensor:
    # An odd stride meets every column of the usual widths.
    stride = tensor.numel() // _SAMPLES | 1
    if tensor.is_contiguous():
        return tensor.view(-1)[::stride]
    return tensor.take(torch.arange(0, tensor.numel(), stride, device=tensor.device))


def _checksum(tensor: Tensor, start: int) -> int:
    """By its address, since `numpy()` would forbid resizing the tensor from then on."""
    return zlib.crc32(ctypes.string_at(tensor.data_ptr(), tensor.nbytes), start)
