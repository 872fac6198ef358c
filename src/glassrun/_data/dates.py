"""The numbers that a model sees of a date.

An export copies this file, so it needs only NumPy.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

DAY = 86_400
_YEAR = 365.2425 * DAY
# Each cycle, with the span that training needs to tell it from a trend.
_LEAST_SPANS = {"hour": 2 * DAY, "weekday": 14 * DAY, "day": 90 * DAY, "season": _YEAR}


@dataclass(frozen=True)
class Date:
    """Turns seconds since 1970 into days since `origin`, and their place in some `cycles`."""

    origin: float
    cycles: tuple[str, ...] = ()
    since: str | None = None
    """Another date of the same example. The hours from it to this one are a further column."""
    day_first: bool = True
    """How a table's 01/02/2024 is read."""

    @classmethod
    def fitted(cls, seconds: NDArray[np.float64], since: str | None, day_first: bool) -> Self:
        known = seconds[np.isfinite(seconds)]
        if not len(known):
            return cls(0.0, (), since, day_first)
        cycles = tuple(
            name
            for name, span in _LEAST_SPANS.items()
            if np.ptp(known) >= span and np.ptp(_place(name, known)) > 0
        )
        return cls(float(known.min()), cycles, since, day_first)

    @property
    def parts(self) -> tuple[str, ...]:
        return ("days", *self.cycles, *["hours_since"] * (self.since is not None))

    def columns(self, seconds: NDArray[Any], since: NDArray[Any] | None) -> NDArray[np.float64]:
        """`[batch, parts]`, with NaN for a missing date."""
        columns = [(seconds - self.origin) / DAY, *(_place(name, seconds) for name in self.cycles)]
        return np.stack(columns if since is None else [*columns, (seconds - since) / 3600], 1)


def _place(cycle: str, seconds: NDArray[Any]) -> NDArray[Any]:
    days = np.floor(seconds / DAY)
    if cycle == "hour":
        return np.asarray(seconds / 3600 - 24 * days)
    if cycle == "weekday":
        return np.asarray((days + 3) % 7)  # Monday is 0, and 1970 began on a Thursday.
    dates = np.nan_to_num(days).astype(np.int64).astype("datetime64[D]")
    start = dates.astype("datetime64[M]" if cycle == "day" else "datetime64[Y]")
    return np.where(np.isnan(days), np.nan, (dates - start).astype(np.int64) + 1)
