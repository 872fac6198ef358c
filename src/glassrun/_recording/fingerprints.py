"""Digests that are cheap enough for every step, and that leave their tensors untouched."""

import ctypes
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from glassrun._recording.figures import Figure
from glassrun._torch.nested import parts_of
from glassrun._torch.shards import local_part

_MOST_BYTES, _SAMPLES, _PROBED_BYTES, _PROBED_WEIGHTS = 1 << 17, 1021, 256, 3


def digest_of(data: Any, start: int = 0) -> int:
    """A large tensor counts by an even sample, and one on a device by its shape alone."""
    if type(data) is list:  # The commonest batch is spared the tests below.
        for part in data:
            start = digest_of(part, start)
        return start
    if type(data) is not Tensor and isinstance(data, Tensor):
        data = local_part(data).as_subclass(Tensor)
    if type(data) is Tensor:
        if not is_plain(data):
            return zlib.crc32(b"" if data.is_nested else repr(data.shape).encode(), start)
        if data.nbytes > _MOST_BYTES:
            data = _sample(data.detach())
        return zlib.crc32(bytes_of(data), start)
    if isinstance(data, (int, float, str, bytes)):
        return zlib.crc32(repr(data).encode(errors="replace"), start)
    if isinstance(data, np.ndarray) and data.dtype.kind in "biufc":
        sample = data.flat[:: data.size // _SAMPLES | 1] if data.nbytes > _MOST_BYTES else data
        return zlib.crc32(sample.tobytes(), start)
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
        weight = weight if type(weight) is Parameter else local_part(weight)
        if weight.is_cpu and weight.is_contiguous():
            half = (size := weight.nbytes) // 16 * 8
            values = ctypes.string_at(weight.data_ptr() + half, min(_PROBED_BYTES, size - half))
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


def is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested


def bytes_of(plain: Tensor) -> bytes:
    """By its address, since `numpy()` would forbid resizing the tensor from then on."""
    dense = plain if plain.is_contiguous() else plain.detach().contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)
