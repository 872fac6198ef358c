"""Noticing numbers that float32 cannot tell apart, such as Unix times."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._data.kinds import Batch
from glassrun._util.errors import GlassrunError, warn

_TOLERATED = 0.01  # of a column's range


def watch_rounding(
    batches: Iterable[Batch], label: str | None, exempt: Collection[str] = ()
) -> Iterator[Batch]:
    """Pass the batches on, and at their end name the columns that lose much of their range.

    Such an input only weakens the model. Such a label would also make its score untrue.
    """
    peaks: dict[str, Any] = {}  # [3, columns]: the largest value, negated value and rounding error
    for batch in batches:
        for name, values in batch.items():
            wide = values.dtype.kind in "iuf" and not np.can_cast(values.dtype, "f4")
            if wide and values.size and name not in exempt:
                exact = values.reshape(-1, values.shape[1] if values.ndim == 2 else 1).astype(float)
                parts = exact, -exact, abs(exact - exact.astype("f4"))
                found = np.array([np.fmax.reduce(one) for one in parts])
                peaks[name] = np.fmax(peaks[name], found) if name in peaks else found
        yield batch
    for name, (high, minus_low, error) in peaks.items():
        spread = high + minus_low
        for at in np.flatnonzero((spread > 0) & (error > _TOLERATED * spread))[:1]:
            told = (
                f"{name!r}{f', column {at},' * (len(high) > 1)} spans only {spread[at]:.3g} near "
                f"{high[at]:.3g}, where float32 rounds by up to {error[at]:.3g}. "
                "Subtract an offset from it, such as its smallest value."
            )
            if name == label:
                raise GlassrunError(told)
            warn(told)


def has_many_digits(values: NDArray[Any]) -> bool:
    """Whether any has more than the six that float32 is sure to give back."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)].astype(np.float64))
    digits = sizes / 10 ** (np.floor(np.log10(sizes)) - 5)
    return bool((np.abs(digits - digits.round()) > 1e-8).any())
