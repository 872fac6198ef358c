"""Finds whether a label drifts with time, so that its neighbours in time give it away."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._data.hold_out.keys import Keys
from glassrun._data.hold_out.sketch import Matrix, matters
from glassrun._util.order import subkeys

_FEWEST_ROWS, _MOST_ROWS = 60, 20_000
_LEAST_GAIN = 0.03


def drift(times: NDArray[Any], vectors: Matrix, targets: Matrix, keys: Keys) -> float:
    """The share of a simple model's error that goes when it learns from the rows of the same time.

    It is 0 unless that is clear. Rows of one key never teach each other.
    """
    order = np.argsort(times, kind="stable")[: np.isfinite(times).sum()]
    order = order[:: len(order) // _MOST_ROWS + 1]
    if len(order) < _FEWEST_ROWS:
        return 0.0
    inputs, halves = vectors[order].astype(np.float64), subkeys(1, keys[order]) % 2 == 0
    inputs = np.c_[np.ones(len(order)), inputs]
    errors = targets[order] - _crossed(inputs, targets[order], halves)
    before = np.square(errors).sum(1)
    best = 0.0
    # The label's level may move quickly, and its relation to the inputs slowly.
    for used, periods in ((inputs[:, :1], min(40, len(order) // 12)), (inputs, 4)):
        # Rows of one time share a period, or the file's order would pass for time.
        of_row = np.searchsorted(times[order], times[order]) * periods // len(order)
        after = before.copy()
        for rows in (of_row == period for period in np.unique(of_row)):
            left = errors[rows] - _crossed(used[rows], errors[rows], halves[rows])
            after[rows] = np.square(left).sum(1)
        if matters(before - after, len(order), max(0.002, _LEAST_GAIN * before.mean())):
            best = max(best, 1 - after.sum() / before.sum())
    return float(best)


def _crossed(
    inputs: NDArray[Any], targets: NDArray[Any], halves: NDArray[np.bool_]
) -> NDArray[Any]:
    """Ridge regression, in which each half of the rows predicts the other."""
    width = inputs.shape[1]
    penalty, found = np.diag([1.0] + [float(width)] * (width - 1)), np.zeros(targets.shape)
    for half in (halves, ~halves):
        known = inputs[half]
        weights = np.linalg.solve(known.T @ known + penalty, known.T @ targets[half])
        found[~half] = inputs[~half] @ weights
    return found
