"""Reads a sample of the data, and takes batches of any structure apart."""

import copy
import itertools
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, MutableMapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from glassrun._data.readers.feeds import ReaderFeed, batches_once
from glassrun._data.readers.reader import InputReader
from glassrun._torch.devices import CPU
from glassrun._torch.distributed.processes import ALONE
from glassrun._torch.nested import as_tensor, map_leaves
from glassrun._torch.seeding import seed_globals, step_seed

_MOST_ROWS, _MOST_BATCHES, _MOST_BYTES, _MOST_SECONDS = 8192, 256, 32 << 20, 2.0
_FEWEST_BATCHES = 4


def mapped(batch: Any, change: Callable[[str, Any], Any], path: str = "batch") -> Any:
    """A batch of the same types, with `change(name, part)` for each tensor and list of text."""
    if isinstance(batch, Tensor):
        return change(path, batch)
    if isinstance(batch, list | tuple):
        if all(isinstance(item, str | int | float) for item in batch):
            return change(path, batch)
        items = [mapped(item, change, f"{path}[{n}]") for n, item in enumerate(batch)]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, MutableMapping):
        result = copy.copy(batch)
        for key, value in batch.items():
            result[key] = mapped(value, change, f"{path}[{key!r}]")
        return result
    if any(isinstance(value, Tensor) for value in getattr(batch, "__dict__", {}).values()):
        result = copy.copy(batch)
        vars(result).update({k: mapped(v, change, f"{path}.{k}") for k, v in vars(batch).items()})
        return result
    return batch


def with_tensors(batch: Any, change: Callable[[str, Tensor], Tensor]) -> Any:
    return mapped(batch, lambda name, one: change(name, one) if torch.is_tensor(one) else one)


def features_of(batch: Any) -> dict[str, Tensor]:
    """Each tensor of a batch, by a name such as `batch['image']`."""
    found: dict[str, Tensor] = {}
    with_tensors(batch, found.setdefault)
    return found


def copied(batch: Any, device: torch.device) -> Any:
    return with_tensors(batch, lambda _, tensor: tensor.detach().to(device, copy=True))


def rows_in(batch: Any) -> int:
    return next((len(one) for one in features_of(batch).values() if one.ndim), 1)


def picked(batch: Any, chosen: Sequence[int]) -> Any:
    """The batch with only these rows."""
    rows = rows_in(batch)

    def pick(_: str, part: Any) -> Any:
        if isinstance(part, Tensor):
            return part[list(chosen)] if part.shape[:1] == (rows,) else part
        return [part[row] for row in chosen] if len(part) == rows else part

    return mapped(batch, pick)


def row_keys(tensors: Sequence[Tensor]) -> list[int]:
    """A hash of each row's values in all these tensors."""
    flat = (one.reshape(len(one), -1).contiguous().view(torch.uint8).numpy() for one in tensors)
    return [hash(tuple(part.tobytes() for part in row)) for row in zip(*flat, strict=True)]


@dataclass
class Sample:
    """The first batches of one epoch, on the host. `is_whole` if the epoch has no more."""

    batches: list[Any]
    is_whole: bool

    def column(self, name: str) -> list[Tensor]:
        return [features_of(batch)[name] for batch in self.batches]

    def keys(self, names: Iterable[str]) -> list[list[int]]:
        columns = [self.column(name) for name in sorted(names)]
        return [row_keys(tensors) for tensors in zip(*columns, strict=True)]


def training_batches(data: Iterable[Any], seed: int, device: torch.device) -> Generator[Any]:
    if not isinstance(data, InputReader):
        seed_globals(seed, device)
        for number, batch in enumerate(data, 1):
            yield batch
            seed_globals(step_seed(seed, number), device)
        return
    with closing(ReaderFeed(data, seed, ALONE, device)) as feed:
        for number in range(max(1, math.floor(feed.steps_per_epoch or 1))):
            yield feed.batch(number + 1).data


def evaluation_batches(data: Iterable[Any], device: torch.device) -> Generator[Any]:
    if isinstance(data, InputReader):
        return (share.data for share in batches_once(data, ALONE, device))
    return training_batches(data, 0, device)


def read_sample(batches: Iterator[Any], arrays_as_tensors: bool) -> Sample:
    kept, rows, size, deadline = [], 0, 0, math.inf
    for batch in itertools.islice(batches, _MOST_BATCHES):
        kept.append(copied(map_leaves(as_tensor, batch) if arrays_as_tensors else batch, CPU))
        rows += rows_in(kept[-1])
        size += sum(one.numel() * one.itemsize for one in features_of(kept[-1]).values())
        deadline = min(deadline, time.monotonic() + _MOST_SECONDS)
        enough = rows > _MOST_ROWS or size > _MOST_BYTES or time.monotonic() > deadline
        if enough and len(kept) >= _FEWEST_BATCHES:
            return Sample(kept, is_whole=False)
    return Sample(kept, is_whole=len(kept) < _MOST_BATCHES)
