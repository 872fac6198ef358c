"""How each input's values are spread in training, and whether new ones lie far from that."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

_LEVELS, _COMMONEST = np.linspace(0, 1, 21), 20
_FAR = 0.3  # As a share of the rows that would have to move
_FALSE_ALARMS = 0.001


class Spread(TypedDict):
    quantiles: list[float]  # Of the numbers that are there
    shares: dict[str, float]  # Of the commonest categories, or under "" of the missing numbers


def spread_of(values: NDArray[Any]) -> Spread:
    if values.dtype.kind in "OSUT":
        names, counts = np.unique(values.astype(str), return_counts=True)
        common = np.argsort(-counts, kind="stable")[:_COMMONEST].tolist()
        shares = {str(names[at]): round(counts[at] / values.size, 4) for at in common}
        return Spread(quantiles=[], shares=shares)
    known = np.sort(values[np.isfinite(values)] * 1)
    found = known[np.round(_LEVELS * (len(known) - 1)).astype(int)] if len(known) else ()
    missing = round(1 - len(known) / values.size, 4)
    # By way of text, float32's 0.1 stays 0.1.
    return Spread(quantiles=[float(str(one)) for one in found], shares={"": missing})


def far_columns(
    spreads: Mapping[str, Spread], sample: Mapping[str, NDArray[Any]]
) -> Iterator[tuple[str, str]]:
    """Each with what differs. Few rows must differ by more, since chance moves them further."""
    for name, values in sample.items():
        noise = math.log(2 * len(sample) / _FALSE_ALARMS) / 2
        if how := _of_numbers(spreads[name], values, noise) or _of_shares(
            spreads[name], values, noise
        ):
            yield name, how


def _of_numbers(spread: Spread, values: NDArray[Any], noise: float) -> str | None:
    if not spread["quantiles"] or not len(known := np.sort(values[np.isfinite(values)] * 1)):
        return None
    then = np.array(spread["quantiles"]).astype(known.dtype if known.dtype.kind == "f" else float)
    below, up_to = (known.searchsorted(then, side) / len(known) for side in ("left", "right"))
    rows = len(known) * len(values) / values.size
    if max((below - _LEVELS).max(), (_LEVELS - up_to).max()) > _FAR + math.sqrt(noise / rows):
        low, high = np.quantile(known, [0.05, 0.95], method="nearest")
        return f"is mostly {low:.6g} to {high:.6g}, and was {then[1]:.6g} to {then[-2]:.6g}"
    width = float(then[-1]) - float(then[0])
    for margin, most in ((width, len(known) / 50), (width / 8, 5 + len(known) / 15)):
        outside = np.count_nonzero((known < then[0] - margin) | (known > then[-1] + margin))
        if width and outside > most:
            return (
                f"is far outside its range of {then[0]:.6g} to {then[-1]:.6g} in "
                f"{outside / len(known):.0%} of its values"
            )
    return None


def _of_shares(spread: Spread, values: NDArray[Any], noise: float) -> str | None:
    is_text = values.dtype.kind in "OSUT"
    words = values.astype(str) if is_text else np.where(np.isfinite(values), "number", "")
    shares = {name: float(np.mean(words == name)) for name in spread["shares"]}
    changes = {name: shares[name] - then for name, then in spread["shares"].items()}
    if max(map(abs, changes.values())) <= _FAR + math.sqrt(noise / len(values)):
        return None
    name = max(changes, key=lambda one: abs(changes[one]) + 1e-3 * (changes[one] > 0))
    what = f"{name!r:.60}" if name else "missing"
    return f"is {what} in {shares[name]:.0%} of the rows, and was in {spread['shares'][name]:.0%}"
