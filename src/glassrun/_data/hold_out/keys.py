"""Keys that follow from an example's content alone, and the joining of examples under one key."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._data.distinct import each_of
from glassrun._data.kinds import Batch
from glassrun._util.order import Indices, derive_seed, subkeys

Keys = NDArray[np.uint64]


def keys_of(values: NDArray[Any]) -> Keys:
    """One for each row of a feature."""
    if values.dtype.kind in "OSUT":
        if values.ndim > 1:
            values = np.fromiter(map(tuple, values.reshape(len(values), -1).tolist()), object)
        return each_of(
            values,
            lambda row: _digest(row if isinstance(row, bytes) else ascii(row).encode()),
            np.uint64,
        )
    if values.ndim > 1:
        return np.array([_digest(row.tobytes()) for row in values], np.uint64)
    return np.where(np.isnan(values), np.nan, values + 0.0).astype(np.float64).view(np.uint64)


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def row_keys(batch: Batch) -> Keys:
    """Of all the features, in whatever order."""
    each = [subkeys(derive_seed(name), keys_of(values)) for name, values in batch.items()]
    return np.asarray(np.sum(each, axis=0, dtype=np.uint64))


def told_apart(keys: Keys, repeats: NDArray[np.bool_]) -> Keys:
    """Among `repeats`, each further example with a key gets one of its own."""
    if not repeats.any():
        return keys
    order = np.argsort(keys, kind="stable")
    occurrence = np.empty(len(keys), np.int64)
    occurrence[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return np.where(repeats & (occurrence > 0), subkeys(keys, occurrence), keys)


def first_alike(keys: Keys) -> Indices:
    """For each example, the first that has its key."""
    firsts, ordered = np.arange(len(keys)), np.sort(keys)
    is_new = np.append(True, ordered[1:] != ordered[:-1])
    if not is_new.all():  # NumPy's own way sorts stably, at five times the cost.
        order = np.argsort(keys)
        firsts[order] = np.minimum.reduceat(order, np.flatnonzero(is_new))[is_new.cumsum() - 1]
    return firsts


def first_linked(size: int, links: Iterable[tuple[Indices, Indices]]) -> Indices:
    """For each example, the first that a chain of links leads to."""
    ones, others = (np.concatenate(ends) for ends in zip(*links, strict=True))
    firsts = np.arange(size)
    while (apart := firsts[ones] != firsts[others]).any():
        a, b = firsts[ones[apart]], firsts[others[apart]]
        np.minimum.at(firsts, np.maximum(a, b), np.minimum(a, b))
        while (firsts != firsts[firsts]).any():
            firsts = firsts[firsts]
    return firsts
