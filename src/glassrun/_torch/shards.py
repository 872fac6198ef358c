"""Tensors that FSDP2 has cut by rows, one piece for each process."""

import sys
from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: object) -> bool:
    # Importing DTensor takes a second, and there can be none until something has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> Tensor:
    part: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def whole_tensor(tensor: Any) -> Tensor:
    """Every process must call this for a sharded tensor."""
    whole: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return whole


def rows_of(total: int, rank: int, size: int) -> slice:
    """The rows that a process holds. As with `torch.chunk`, the last may hold fewer or none."""
    each = -(-total // size)
    return slice(min(total, rank * each), min(total, (rank + 1) * each))


def own_rows(like: Any) -> slice:
    return rows_of(len(like), like.device_mesh.get_local_rank(), like.device_mesh.size())


def as_shard(rows: Tensor, like: Any) -> Tensor:
    """A sharded tensor of the shape of `like`, of which this process holds a copy of `rows`."""
    own = rows.to(like.device_mesh.device_type, copy=True, memory_format=torch.contiguous_format)
    shard: Tensor = type(like).from_local(
        own, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
    return shard
