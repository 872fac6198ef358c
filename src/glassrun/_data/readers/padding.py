"""Which features of a source vary in length, and what fills the rest of their rows."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from glassrun._torch.nested import Padding, padding_of, parts_of
from glassrun._util.errors import unknown_name

_LEAST_ROWS = 32


def varying_features(examples: Iterable[Any], seconds: float) -> set[str]:
    """The names under which two of these have different lengths, of as many as time allows."""
    first: dict[tuple[Any, ...], int] = {}
    varying: set[tuple[Any, ...]] = set()
    deadline = time.monotonic() + seconds
    for count, example in enumerate(examples, 1):
        for path, length in _lengths((), example):
            if first.setdefault(path, length) != length:
                varying.add(path)
        if count >= _LEAST_ROWS and (len(varying) == len(first) or time.monotonic() > deadline):
            break
    return {path[-1] for path in varying if path}


def _lengths(path: tuple[Any, ...], value: Any) -> Iterator[tuple[tuple[Any, ...], int]]:
    if isinstance(value, list) or getattr(value, "ndim", 0) > 0:
        yield path, len(value)
        return
    for key, part in parts_of(value):
        yield from _lengths((*path, key), part)


def repadded(batch: dict[str, Any], padding: Padding) -> dict[str, Any]:
    """A source that reads whole batches pads them with zeros."""
    for name, values in batch.items() if padding else ():
        for axis, size in enumerate(("length", "width"), 1):
            sizes = batch.get(f"{name}_{size}_", batch.get(f"{name}_{size}"))
            if sizes is not None and isinstance(values, Tensor) and values.ndim > axis:
                beyond = torch.arange(values.shape[axis]) >= sizes[:, None]
                values.movedim(axis, 1)[beyond] = padding_of(padding, name)
    return batch


def check_padded_names(batch: Any, padding: Padding) -> None:
    names = list(_names(batch))
    for name in padding if isinstance(padding, Mapping) else ():
        if name not in names:
            raise unknown_name("feature in padding_value:", str(name), list(map(str, names)))


def _names(nest: Any) -> Iterator[Any]:
    for key, part in () if isinstance(nest, list) else parts_of(nest):
        yield key
        yield from _names(part)
