"""Whether a replay is the run: exactly, to within rounding, or not at all."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._core.journal import Entries, describe_change, first_difference, gaps
from glassrun._runs.differences import reasons_to_differ
from glassrun._util.errors import GlassrunError

_FIGURES = ("loss", "gradient_norm")
_LAST_BITS = 1e-6
_MOST_AT_FIRST = 1e-2  # Rounding starts small, however it may grow.
_TIMES_THE_NOISE = 30


class Fidelity:
    """The figures of the replayed steps, beside the journal's."""

    def __init__(self, journal: Entries) -> None:
        self._journal, self._replayed = journal, np.zeros_like(journal)
        self._origins: dict[int, int] = {}  # By step: the run's checkpoint that led to it
        self.unchecked: list[int] = []

    def add(self, entry: Entries, origin: int) -> None:
        number = int(entry["step"])
        if number > len(self._journal) or not (was := self._journal[number - 1])["step"]:
            self.unchecked.append(number)
        # The step that stopped a run left no figures, and need only fail again.
        elif not (np.isnan(was["rate"]) and not np.isfinite(entry["gradient_norm"])):
            self._replayed[number - 1], self._origins[number] = entry, origin

    @property
    def has_parted(self) -> bool:
        return bool(_apart(self._journal, self._replayed).any())

    @property
    def exact(self) -> bool | None:
        return False if self.has_parted else None if self.unchecked else True

    def rounding(self, replay_again: Callable[[int, int], Entries]) -> str | None:
        """A note, if the differences are no larger than those between two replays.

        `replay_again(after, last)` gives the figures of a second replay, from weights that differ
        in their last bit. So it shows what other hardware would do, as well as unordered sums.
        """
        apart = _apart(self._journal, self._replayed)
        origin = self._origins[int(apart.argmax()) + 1]
        steps = np.array(sorted(n for n, one in self._origins.items() if one == origin))
        own = apart[steps - 1]
        if own[own > 0][0] > _MOST_AT_FIRST:
            return None
        if own.max() > _LAST_BITS:
            try:
                again = replay_again(origin, steps[-1])[steps - origin - 1]
            except GlassrunError:  # Not every script can go back.
                return None
            noise = np.maximum.accumulate(_apart(self._replayed[steps - 1], again))
            if (own > np.maximum(_LAST_BITS, _TIMES_THE_NOISE * noise)).any():
                return None
        return (
            f"The replay matches the run to within rounding: its figures differ by at most "
            f"{own.max():.1g} of their size. Other hardware does that, as do more than two "
            "processes, and a GPU unless the run has deterministic=True."
        )

    def difference(self, changed: Mapping[str, Any]) -> str:
        """It names the first step that differs by more than its last bits."""
        replayed, apart = self._replayed.copy(), _apart(self._journal, self._replayed)
        replayed["step"][apart < min(apart.max(), _LAST_BITS)] = 0
        found = first_difference(self._journal, replayed, _FIGURES)
        assert found
        place, (name, *_) = found
        change = describe_change(self._journal[place], replayed[place], name)
        return f"The replay does not reproduce the run: {change}. {reasons_to_differ(changed)}"


def _apart(a: Entries, b: Entries) -> NDArray[np.float64]:
    return np.maximum(*(gaps(a, b, name) for name in _FIGURES))
