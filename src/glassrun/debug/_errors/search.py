"""Searches columns, and pairs of them, for the rows in which a value is really higher.

Every candidate is tested, and the chance that any passes by luck is held to 5%. Each find is
taken out before the next search, so that one weakness is not reported in several guises.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_CHANCE, _FEWEST_ROWS, _MOST_FOUND = 0.05, 10, 5
_CLEAR = 3
_BINS, _BINS_OF_PAIRS, _MOST_VALUES, _VALUES_OF_PAIRS, _COLUMNS_OF_PAIRS = 20, 5, 1000, 20, 20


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
    sums: Array  # `[3, ...]`: of 1, of the values and of their squares


def highest(
    values: Array, columns: Mapping[str, Array], alone: str = "", chance: float = _CHANCE
) -> Iterator[list[Condition]]:
    """The worst first. The column `alone` takes no part in pairs."""
    binned = [one for name, own in columns.items() if (one := _binned(name, own, name == alone))]
    left = (known := np.isfinite(values)).copy()
    for _ in range(_MOST_FOUND if binned else 0):
        if left.sum() < 2 * _FEWEST_ROWS or not np.ptp(values[left]):
            return
        if not (conditions := _highest(values[left], binned, left, chance)):
            return
        rows = np.all([one.rows for one in conditions], axis=0)
        left &= ~rows
        # Beside the easiest rows that are left, ordinary ones stand out too.
        if (
            _Surprise(values[known])(np.array([(rows & known).sum(), values[rows & known].sum()]))
            > _CLEAR
        ):
            yield conditions


def _highest(values: Array, columns: list[_Column], left: Array, chance: float) -> list[Condition]:
    powers, surprise = [np.ones(len(values)), values, values**2], _Surprise(values)
    codes = {one.name: one.codes[left] for one in columns}

    def sums(of_row: Array, *bins: int) -> Array:
        each = [np.bincount(of_row, one, int(np.prod(bins))) for one in powers]
        return np.reshape(each, (3, *bins))

    singles = [
        _Candidates((one,), sums(codes[one.name], one.spans.shape[1]) @ one.spans.T)
        for one in columns
    ]
    by_promise = sorted(singles, key=lambda one: -surprise(one.sums).max())
    pairable = [one.columns[0] for one in by_promise if len(one.columns[0].coarse)]
    pairs = []
    for a, b in itertools.combinations(pairable[:_COLUMNS_OF_PAIRS], 2):
        bins = a.spans.shape[1], b.spans.shape[1]
        cells = sums(codes[a.name] * bins[1] + codes[b.name], *bins)
        pairs.append(_Candidates((a, b), a.coarse @ cells @ b.coarse.T))
    # The pairs that were passed over count too, since the same values chose which to try.
    sizes = np.array([len(one.coarse) for one in pairable])
    tried = sum(len(one.spans) for one in columns), (sizes.sum() ** 2 - (sizes**2).sum()) // 2
    limits = [-NormalDist().inv_cdf(chance / 2 / max(1, count)) for count in tried]

    everything = singles + pairs
    count, total, squares = np.concatenate([one.sums.reshape(3, -1) for one in everything], 1)
    limit = np.concatenate([[limits[len(k.columns) - 1]] * k.sums[0].size for k in everything])
    scores = surprise(np.stack([count, total]))
    if not (is_real := scores > limit).any():
        return []
    count = count.clip(1)
    mean = total / count
    variance = np.maximum(squares / count - mean**2, values.var())
    # Of those that may be as bad as the worst surely is, the one with most evidence is the widest.
    surely = (mean - limit * np.sqrt(variance / count))[is_real].max()
    best = int(np.where(is_real & (mean >= surely), scores**2 - limit**2, -np.inf).argmax())
    for one in everything:
        if best < one.sums[0].size:
            places = zip(one.columns, np.unravel_index(best, one.sums.shape[1:]), strict=True)
            return [k.rows((k.coarse if one.columns[1:] else k.spans)[at]) for k, at in places]
        best -= one.sums[0].size
    raise AssertionError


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


def _binned(name: str, values: Array, is_alone: bool) -> _Column | None:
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
    return _Column(name, codes, spans, coarse[: 0 if is_alone else None]) if len(spans) else None


def _ranges(edges: Array, bins: int, has_missing: bool) -> Array:
    """The bin after the last holds the missing values."""
    ends = [(a, b) for a, b in itertools.combinations(edges, 2) if has_missing or b - a < bins]
    ends += [(bins, bins + 1)] * bool(has_missing)
    places = np.arange(bins + 1)
    return np.array([(a <= places) & (places < b) for a, b in ends], float).reshape(-1, bins + 1)
