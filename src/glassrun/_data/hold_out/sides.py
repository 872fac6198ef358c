"""Gives each example its side. Chance comes from its key, so other examples do not move it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._data.hold_out.keys import Keys
from glassrun._util.order import permute, subkeys

Mask = NDArray[np.bool_]
Sides = NDArray[np.int8]
"""`HELD`, `SPARE`, or for an example to train on, its fold from 1 to `FOLDS - 1`."""
HELD, SPARE, FOLDS = 0, -1, 5


def by_chance(keys: Keys, share: float, seed: int) -> Sides:
    """Examples with one key stay together. Given two keys, neither side is empty."""
    draws = _draws(keys, seed)
    sides = np.where(draws < share, HELD, 1 + (FOLDS - 1) * (draws - share) // (1 - share))
    sides = sides.astype(np.int8)
    if (sides == HELD).all():
        sides[draws == draws.max()] = FOLDS - 1
    elif not (sides == HELD).any():
        sides[draws == draws.min()] = HELD
    return sides


def by_time(times: NDArray[Any], keys: Keys, share: float, seed: int) -> Sides:
    """The latest examples, of groups that training does not see. One with no time is trained on.

    What is late in a group of training, or early in one that is held out, is spare.
    """
    late = _latest(times, share)
    is_new = ~np.isin(keys, keys[~late])
    if is_new.sum() < late.sum() / 2:  # Most groups go on all the time, so some are set aside.
        share = min(1.5 * share, max(share, 0.5))
        late = _latest(times, share)
        is_new = ~np.isin(keys, keys[~late])
        is_new |= np.isin(keys, keys[late][by_chance(keys[late], share, seed) == HELD])
    return np.select([late & is_new, ~late & ~is_new], [HELD, 1], SPARE).astype(np.int8)


def _draws(keys: Keys, seed: int) -> NDArray[np.float64]:
    return np.asarray((subkeys(seed, keys) >> np.uint64(11)) / 2.0**53)


def _latest(times: NDArray[Any], share: float) -> Mask:
    """Examples of one time stay together."""
    moments, counts = np.unique(times[~np.isnan(times)], return_counts=True)
    last_kept = np.abs(counts.cumsum()[:-1] - (1 - share) * counts.sum()).argmin()
    return np.asarray(times > moments[last_kept])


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


def _levels(values: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each row's place among the distinct values, and how many rows have each of those."""
    axis = 0 if values.ndim > 1 else None
    _, of_row, counts = np.unique(values, return_inverse=True, return_counts=True, axis=axis)
    return of_row.reshape(-1), counts
