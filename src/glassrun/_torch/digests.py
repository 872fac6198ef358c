"""Short values that change when a tensor, a batch or an example does."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from glassrun._torch.nested import as_tensor, map_leaves
from glassrun._torch.shards import local_part, whole_tensor

_WORDS = {1: torch.uint8, 2: torch.int16}


def signatures(tensors: Sequence[Tensor]) -> list[int]:
    """The sum of each tensor's words in this process. It copies nothing off the device."""
    sums = []
    for tensor in tensors:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            sums.append(torch.zeros((), dtype=torch.int32))
            continue
        values = _flat(local_part(tensor.detach()))
        words = values.view(_WORDS.get(values.itemsize, torch.int32))
        sums.append(words.sum(dtype=words.dtype))
    return [int(one) for one in sums]


def checksum(tensor: Tensor, start: int = 0) -> int:
    """The CRC-32 of the whole tensor, which is the same on any device and number of processes."""
    return zlib.crc32(raw_bytes(whole_tensor(tensor.detach())), start)


def raw_bytes(tensor: Tensor) -> Any:
    return _flat(tensor.cpu()).view(torch.uint8).numpy().data


def _flat(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        tensor = tensor.to_sparse().coalesce().values()
    flat = tensor.resolve_conj().contiguous().reshape(-1)
    return flat.as_strided(flat.shape, (1,))  # A single value may have any stride.


def content_digest(nest: Any, *, start: int = 0, most: int | None = None) -> tuple[int, int]:
    """A checksum of the numbers and text in a batch or an example, and their size in bytes.

    With `most`, only that many values of each tensor count, and none that are on a device.
    """
    size = 0

    def add(leaf: Any) -> None:
        nonlocal start, size
        content = _content(leaf, most)
        start, size = zlib.crc32(content, start), size + len(content)

    map_leaves(add, nest, _is_list_of_numbers)
    return start, size


def _content(leaf: Any, most: int | None) -> Any:
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc" and most is None:
        return leaf.tobytes()  # The same bytes as by way of a tensor, in a fraction of the time.
    if not isinstance(leaf, Tensor) and hasattr(leaf, "__array_interface__"):
        leaf = as_tensor(np.asarray(leaf))
    if not isinstance(leaf, Tensor):
        plain = isinstance(leaf, str | bytes | int | float | list)
        return repr(leaf if plain else type(leaf).__name__).encode(errors="replace")
    values = leaf.detach()
    if most is not None:
        values = _flat(values) if values.is_cpu else torch.tensor(values.shape)
        values = values[:: len(values) // most + 1]
    return raw_bytes(values)


def _is_list_of_numbers(value: Any) -> bool:
    return type(value) is list and all(type(item) in (int, float) for item in value)
