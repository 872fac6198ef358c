"""Searches columns, and pairs of them, for the rows in which a value is really higher.

Every candidate is tested, and the chance that any passes by luck is held to 5%. Each find is
taken out before the next search, so that one weakness is not reported in several guises.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
CHANCE, _FEWEST_ROWS, _MOST_FOUND, _MOST_TRIED = 0.05, 10, 5, 2000
_ORDINARY_ROWS = 20
_CLEAR = 3  # Standard errors
_BINS, _BINS_OF_PAIRS, _MOST_VALUES, _VALUES_OF_PAIRS, _COLUMNS_OF_PAIRS = 20, 10, 1000, 20, 20


class Condition(NamedTuple):
    column: str
    rows: Array  # A mask


@dataclass
class _Column:
    name: str
    codes: Array  # Each row's bin
    spans: Array  # `[candidates, bins]`: the bins that each holds
    coarse: Array  # The fewer candidates that are tried in pairs

    def rows(self, span: Array) -> Condition:
        return Condition(self.name, span[self.codes] > 0)


class _Candidates(NamedTuple):
    columns: tuple[_Column, ...]
    sums: Array  # For each span of one column, or each pair of two columns' coarse ones

    def conditions(self, place: int) -> list[Condition]:
        places = zip(self.columns, np.unravel_index(place, self.sums.shape[1:]), strict=True)
        return [k.rows((k.coarse if self.columns[1:] else k.spans)[at]) for k, at in places]


def highest(
    values: Array, columns: Mapping[str, Array], chance: float = CHANCE
) -> Iterator[list[Condition]]:
    """The worst first."""
    binned = [one for name, own in columns.items() if (one := _binned(name, own))]
    left = np.ones(len(values), bool)
    for _ in range(_MOST_FOUND if binned else 0):
        if left.sum() < 2 * _FEWEST_ROWS or not np.ptp(values[left]):
            return
        if not (conditions := _Search(values, left).highest(binned, chance)):
            return
        left &= ~(rows := rows_of(conditions))
        # Beside the easiest rows that are left, ordinary ones stand out too.
        if _Surprise(values)(np.array([rows.sum(), values[rows].sum()])) > _CLEAR:
            yield conditions


def rows_of(conditions: Iterable[Condition]) -> Array:
    return np.asarray(np.all([one.rows for one in conditions], axis=0))


class _Search:
    """Among the rows that are `left`."""

    def __init__(self, values: Array, left: Array) -> None:
        self._powers, self._left = [left * 1.0, left * values, left * values**2], left
        self._surprise, self._variance = _Surprise(values[left]), values[left].var()
        self._moments = np.sum(self._powers, axis=1) / left.sum()

    def highest(self, columns: list[_Column], chance: float) -> list[Condition]:
        singles = [_Candidates((one,), self._sums(one) @ one.spans.T) for one in columns]
        singles.sort(key=lambda one: -self._surprise(one.sums).max())
        paired = itertools.combinations([one.columns[0] for one in singles[:_COLUMNS_OF_PAIRS]], 2)
        pairs = [_Candidates((a, b), a.coarse @ self._sums(a, b) @ b.coarse.T) for a, b in paired]
        # The pairs that were passed over count too, since the same values chose which to try.
        sizes = np.array([len(one.coarse) for one in columns])
        tried = sum(len(one.spans) for one in columns), (sizes.sum() ** 2 - (sizes**2).sum()) // 2
        limits = [-NormalDist().inv_cdf(chance / 2 / max(1, count)) for count in tried]
        real: list[tuple[Array, ...]] = []
        for one in singles + pairs:
            sums, limit = one.sums.reshape(3, -1), limits[len(one.columns) - 1]
            scores = self._surprise(sums)
            at = np.flatnonzero(scores > limit)
            figures = *self._mean_and_error(sums[:, at]), scores[at] ** 2 - limit**2
            real.append((np.full(len(at), len(real)), at, *figures))
        owners, places, means, errors, evidence = map(np.concatenate, zip(*real, strict=True))
        if not len(owners):
            return []

        def conditions(at: int) -> list[Condition]:
            return (singles + pairs)[int(owners[at])].conditions(places[at])

        # The slice that is surely worst is a part of the weakness, and chance has picked the part.
        worst = (means - _CLEAR * errors).argmax()
        floor, core = (means - _CLEAR * errors)[worst], rows_of(conditions(worst)) & self._left
        as_bad = np.flatnonzero(means >= floor)
        widest = map(conditions, as_bad[np.argsort(-evidence[as_bad])][:_MOST_TRIED])
        found = next((k for k in widest if rows_of(k)[core].mean() > 2 / 3), conditions(worst))
        return self._sharpened(found, {one.name: one for one in columns}, floor)

    def _sharpened(
        self, pair: list[Condition], columns: Mapping[str, _Column], floor: float
    ) -> list[Condition]:
        """Pairs are tried with coarse ranges. Each end is now moved to where it fits best."""
        for own, other in ((0, 1), (1, 0)) if pair[1:] else ():
            column = columns[pair[own].column]
            sums = self._sums(column, within=pair[other].rows) @ column.spans.T
            overlaps = column.spans[:, np.unique(column.codes[pair[own].rows])].any(1)
            is_fit = overlaps & (self._mean_and_error(sums)[0] >= floor)
            pair[own] = column.rows(
                column.spans[np.where(is_fit, self._surprise(sums), -1).argmax()]
            )
        return pair

    def _sums(self, *columns: _Column, within: Array | int = 1) -> Array:
        """`[3, bins, ...]`: of 1, of the values and of their squares."""
        bins = [one.spans.shape[1] for one in columns]
        cells = np.ravel_multi_index([one.codes for one in columns], bins)
        each = [np.bincount(cells, one * within, math.prod(bins)) for one in self._powers]
        return np.reshape(each, (3, *bins))

    def _mean_and_error(self, sums: Array) -> tuple[Array, Array]:
        """Some ordinary rows are added, since among thousands of small slices one is extreme."""
        count, total, squares = sums + _ORDINARY_ROWS * self._moments[:, None]
        variance = np.maximum(squares / count - (total / count) ** 2, self._variance)
        return total / count, np.sqrt(variance / count)


class _Surprise:
    """How far a slice's mean lies above the rest's, on the scale of a normal deviate.

    It comes from the values' own distribution, through its large deviations, so rare errors and
    long tails do not pass for findings. For rights and wrongs it is the root of the G statistic.
    """

    def __init__(self, values: Array) -> None:
        self.count, self.total = len(values), values.sum()
        cells = ((values - values.min()) / np.ptp(values) * 2047).round().astype(int)
        counts = np.bincount(cells)
        points = np.bincount(cells, values)[counts > 0] / counts[counts > 0] - values.mean()
        slopes = np.geomspace(1e-3, 300, 300) / values.std()
        slopes = np.concatenate([-slopes[::-1], slopes])
        logs = slopes[:, None] * points + np.log(counts[counts > 0] / len(values))
        cumulants = np.logaddexp.reduce(logs, axis=1)
        shifts = np.exp(logs - cumulants[:, None]) @ points
        self._means = np.maximum.accumulate(shifts) + values.mean()
        self._roots = np.sign(slopes) * np.sqrt(2 * (slopes * shifts - cumulants).clip(0))

    def __call__(self, sums: Array) -> Array:
        count, others = sums[0], self.count - sums[0]
        means = sums[1] / count.clip(1), (self.total - sums[1]) / others.clip(1)
        own, rest = (np.interp(one, self._means, self._roots) for one in means)
        is_fit = (count >= _FEWEST_ROWS) & (others >= _FEWEST_ROWS) & (own > 0)
        return np.where(is_fit, np.sqrt(count * own**2 + others * rest**2), 0)


def _binned(name: str, values: Array) -> _Column | None:
    if values.dtype == object:
        _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
        common = np.argsort(-counts, kind="stable")[:_MOST_VALUES]
        common = common[counts[common] >= _FEWEST_ROWS]
        places = np.full(len(counts), len(common))
        places[common] = np.arange(len(common))
        codes, spans = places[codes], np.eye(len(common), len(common) + 1)
        coarse = spans[:_VALUES_OF_PAIRS]
    else:
        known = np.sort(values[~(missing := np.isnan(values))])
        starts = np.unique(known)
        if len(starts) > _BINS:
            quantiles = known[np.arange(_BINS) * len(known) // _BINS]
            # A value that many rows share, as 0 often is, gets a bin to itself.
            after = starts.searchsorted(quantiles[1:][quantiles[1:] == quantiles[:-1]], "right")
            starts = np.union1d(quantiles, starts[after[after < len(starts)]])
        codes = np.where(missing, len(starts), starts.searchsorted(values, "right") - 1)
        edges = np.arange(len(starts) + 1)
        few = np.unique(np.linspace(0, len(starts), _BINS_OF_PAIRS + 1).round())
        spans, coarse = (_ranges(one, len(starts), bool(missing.any())) for one in (edges, few))
    return _Column(name, codes, spans, coarse) if len(spans) else None


def _ranges(edges: Array, bins: int, has_missing: bool) -> Array:
    """The bin after the last holds the missing values."""
    ends = [(a, b) for a, b in itertools.combinations(edges, 2) if has_missing or b - a < bins]
    ends += [(bins, bins + 1)] * bool(has_missing)
    places = np.arange(bins + 1)
    return np.array([(a <= places) & (places < b) for a, b in ends], float).reshape(-1, bins + 1)
