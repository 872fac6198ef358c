"""Finds near-copies: examples that are much closer to each other than to any other."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from glassrun._data.hold_out.sketch import Matrix, matters
from glassrun._util.order import Indices

_MOST_COPIES = 32
_GAP = 0.5
_AT_ONCE, _LEAF, _TREES, _LEAVES_TO_JUDGE_BY = 3000, 1024, 4, 8
_LEAST_GAIN = 0.03


class _Found(NamedTuple):
    rows: Indices
    nearest: Indices
    distances: NDArray[Any]
    are_copies: NDArray[np.bool_]
    """These three are `[rows, neighbours]`."""
    gains: NDArray[Any]
    """How much better a row's nearest copy tells its label than its nearest other row does."""


def near_copies(vectors: Matrix, targets: Matrix) -> list[tuple[Indices, Indices]]:
    """Links between them, if they give each other's labels away. Other close rows do no harm."""
    random, rows = np.random.default_rng(0), np.arange(len(vectors))
    if len(rows) < 12:
        return []
    trees = (_leaves(vectors, rows, random) for _ in range(_TREES))
    leaves = [rows] if len(rows) <= _AT_ONCE else itertools.chain.from_iterable(trees)
    each = (_among(leaf, vectors, targets) for leaf in leaves)
    first = [*itertools.islice(each, _LEAVES_TO_JUDGE_BY)]
    gains = np.concatenate([one.gains for one in first])
    if not matters(gains, sum(len(one.rows) for one in first), _LEAST_GAIN):
        return []
    # Where examples crowd, copies show no gap. They are as close and as many as the others, though.
    reach = np.quantile(np.concatenate([one.distances[one.are_copies] for one in first]), 0.95)
    counts = np.concatenate([one.are_copies.sum(1) for one in first])
    usual, links = np.median(counts[counts > 0]), []
    for one in itertools.chain(first, each):
        is_usual = (one.distances <= reach) & (np.arange(one.nearest.shape[1]) < usual)
        ones, ranks = np.nonzero(one.are_copies | is_usual)
        links.append((one.rows[ones], one.rows[one.nearest[ones, ranks]]))
    return links


def _leaves(vectors: Matrix, rows: Indices, random: np.random.Generator) -> Iterator[Indices]:
    """Halves along random directions, which seldom parts two close rows in every tree."""
    if len(rows) <= _LEAF:
        yield rows
        return
    along = vectors[rows] @ random.standard_normal(vectors.shape[1], np.float32)
    for half in np.array_split(rows[np.argsort(along, kind="stable")], 2):
        yield from _leaves(vectors, half, random)


def _among(rows: Indices, vectors: Matrix, targets: Matrix) -> _Found:
    points, most = vectors[rows].astype(np.float64), min(_MOST_COPIES, len(rows) // 4)
    norms = np.square(points).sum(1)
    squares = norms[:, None] + norms - 2 * points @ points.T
    np.fill_diagonal(squares, np.inf)
    nearest = np.argpartition(squares, most, axis=1)[:, : most + 1]
    nearest = np.take_along_axis(nearest, np.take_along_axis(squares, nearest, 1).argsort(1), 1)
    distances = np.sqrt(np.maximum(np.take_along_axis(squares, nearest, 1), 1e-8))
    gaps = distances[:, :-1] < _GAP * distances[:, 1:]
    counts = (gaps * np.arange(1, most + 1)).max(1)
    has = np.flatnonzero(counts)
    reach = np.zeros(len(rows))
    reach[has] = distances[has, counts[has]] * _GAP
    are_copies = distances < np.minimum(reach[:, None], reach[nearest])
    linked, own = np.flatnonzero(are_copies.any(1)), targets[rows]
    copy, other = (
        np.square(own[linked] - own[nearest[linked, rank]]).sum(1) for rank in (0, counts[linked])
    )
    return _Found(rows, nearest, distances, are_copies, other - copy)
