"""Noticing an input that all but gives the label away."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._util.errors import warn

_FEWEST_ROWS = 200
_FEWEST_MISTAKES = 20
_SHARE_LEFT = 0.02  # of the error that a constant guess makes
_MOST_TARGETS = 20


def warn_of_leaks(
    columns: Mapping[str, NDArray[Any]], label: str, targets: NDArray[Any], *, classes: bool
) -> None:
    """Sort the rows by each column, and guess each one's label to be that of the row before."""
    if len(targets) < _FEWEST_ROWS:
        return
    # Files are often sorted by their label, which must not show among a column's equal values.
    shuffled = np.random.default_rng(0).permutation(len(targets))
    targets = targets[shuffled].reshape(len(targets), -1)[:, :_MOST_TARGETS].astype(np.float64)

    def errors(ordered: NDArray[Any]) -> NDArray[Any]:
        steps = np.diff(ordered, axis=0)
        return np.asarray((steps != 0 if classes else np.square(steps)).sum(0))

    by_chance = errors(targets)
    # Even the label itself, sorted, errs once at each change of class.
    least = errors(np.sort(targets, axis=0)) * classes
    telling = by_chance - least >= (_FEWEST_MISTAKES if classes else np.finfo(float).tiny)
    for name, values in columns.items():
        left = errors(targets[np.argsort(values[shuffled], kind="stable")])
        if (telling & (left - least <= _SHARE_LEFT * (by_chance - least))).any():
            warn(
                f"{name!r} alone all but gives away {label!r}. If it is not known when a "
                "prediction is wanted, the scores will be too good to be true: leave it out of "
                "the inputs."
            )
