"""Which examples to hold out, where chance alone would mislead. Each gives a mask."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._util.errors import GlassrunError
from glassrun._util.order import permute

Mask = NDArray[np.bool_]


def stratified(classes: NDArray[Any], fraction: float, key: int) -> Mask | None:
    """The same share of every class. Each keeps an example to train on: None if none has two."""
    size = len(classes)
    of_row, counts = _levels(classes)
    if classes.ndim > 1:  # Of several labels most combinations may be rare, so those go together.
        of_row, counts = _levels(np.where(counts[of_row] < 1 / fraction, -1, of_row))
    order = np.lexsort((permute(key, size, np.arange(size)), of_row))
    # Rounding the running total, not each class, keeps the whole at its share.
    wanted = np.diff(np.round(counts.cumsum() * fraction), prepend=0)
    wanted = np.minimum(wanted if wanted.any() else counts == counts.max(), counts - 1)
    if not wanted.any():
        return None
    held = np.empty(size, bool)
    held[order] = (
        np.arange(size) - (counts.cumsum() - counts)[of_row[order]] < wanted[of_row[order]]
    )
    return held


def grouped(groups: NDArray[Any], name: str, fraction: float, key: int) -> Mask:
    """Whole groups, chosen by chance."""
    of_row, counts = _levels(groups)
    return _last(permute(key, len(counts), np.arange(len(counts)))[of_row], name, fraction)


def latest(times: NDArray[Any], name: str, fraction: float) -> Mask:
    """The last examples. Those of one time stay together."""
    if missing := int(np.isnan(times).sum()):
        raise GlassrunError(f"{name!r} orders the split, and is missing in {missing:,} rows.")
    return _last(times, name, fraction)


def _last(ranks: NDArray[Any], name: str, fraction: float) -> Mask:
    of_row, counts = _levels(ranks)
    if len(counts) < 2:
        raise GlassrunError(f"{name!r} has one value, so it cannot split the data.")
    last_kept = np.abs(counts.cumsum()[:-1] - (1 - fraction) * len(ranks)).argmin()
    return np.asarray(of_row > last_kept)


def _levels(values: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each row's place among the distinct values, and how many rows have each of those."""
    axis = 0 if values.ndim > 1 else None
    _, of_row, counts = np.unique(values, return_inverse=True, return_counts=True, axis=axis)
    return of_row.reshape(-1), counts
