"""Finds out which example each row of a batch is, since a collate function may reorder them."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glassrun._torch.nested import as_tensor, map_leaves, named_tensors
from glassrun._util.order import Indices

_MOST_COMPARED, _FEWEST_FOR_LIKENESS = 4096, 8
_Columns = dict[str, Tensor]


def row_order(
    batch: Any, rows: int, items: list[Any], collate: Callable[[list[Any]], Any]
) -> Indices | None:
    """Each row's place in `items`, or None unless every row is clearly one of them.

    Each item is collated without the others, and looked for among the rows.
    """
    if not rows:
        return None

    def collated(some: list[Any]) -> Any:
        try:
            return map_leaves(as_tensor, collate([copy.deepcopy(item) for item in some]))
        except Exception:  # Training may never ask it to join these.
            return None

    # Twice, since a `squeeze` would take the batch axis from a single row.
    pairs = [collated([one, one]) for one in items]
    alone = [{name: column[0] for name, column in _columns(one, 2).items()} for one in pairs]
    fits = _fits(alone, _columns(batch, rows), rows)
    order = np.full(rows, -1)
    for candidates in np.unique(fits, axis=0):
        own, places = (fits == candidates).all(1), np.flatnonzero(candidates)
        if own.sum() == len(places) and all(_same(pairs[places[0]], pairs[k]) for k in places[1:]):
            order[own] = places
    if order.min() >= 0 and len(set(order)) == rows:
        return order if all(alone[place] for place in order) else None
    # Where only labels tell the rows apart, those must follow the items in both directions.
    if rows == len(items) and fits.diagonal().all() and not fits[::-1].diagonal().all():
        backwards = _fits(alone, _columns(collated(items[::-1]), rows), rows)
        if backwards[::-1].diagonal().all() and not backwards.diagonal().all():
            return np.arange(rows)
    return None


def _columns(batch: Any, rows: int) -> _Columns:
    def is_text(part: Any) -> bool:
        return isinstance(part, list | tuple) and all(isinstance(k, str | bytes) for k in part)

    def as_numbers(part: Any) -> Any:
        return torch.tensor(list(map(hash, part))) if is_text(part) else as_tensor(part)

    return {
        name: (one.real if one.is_complex() else one).detach().cpu()
        for name, one in named_tensors("", map_leaves(as_numbers, batch, is_text))
        if one.layout is torch.strided and not one.is_nested and one.shape[:1] == (rows,)
    }


def _fits(alone: list[_Columns], columns: _Columns, rows: int) -> Any:
    """`[rows, items]`: whether the row may be that item."""

    def is_complete(fits: Any) -> bool:
        return bool(fits.any(1).all() and fits.any(0).sum() >= rows)

    fits, sizes, alike = np.ones((rows, len(alone)), bool), np.ones(len(alone)), []
    for name, column in columns.items():
        distances = np.stack([_distances(column, one.get(name)) for one in alone], 1)
        if is_complete(distances == 0):
            fits &= distances == 0
            sizes += [one[name].numel() if name in one else 0 for one in alone]
        elif column[0].numel() >= _FEWEST_FOR_LIKENESS:  # It was masked, or given noise.
            alike.append(distances)
    fits &= fits * sizes == (fits * sizes).max(1, keepdims=True)  # One may begin like a longer one.
    for distances in (np.where(fits, one, np.inf) for one in alike):
        if is_complete(nearest := fits & (distances <= 2 * distances.min(1, keepdims=True))):
            fits = nearest
    return fits


def _distances(column: Tensor, row: Tensor | None) -> Any:
    """`[rows]`: how far each is from beginning or ending with `row`. The rest is padding."""
    if row is None or row.ndim != column.ndim - 1:
        return np.full(len(column), np.inf)
    shape = list(map(min, row.shape, column.shape[1:]))
    if 0 in shape:
        return np.zeros(len(column))
    stride = math.ceil((math.prod(shape) / _MOST_COMPARED) ** (1 / max(1, row.ndim)))
    found = []
    for part in [slice(0, n, stride) for n in shape], [slice(-n, None, stride) for n in shape]:
        pair = column[(..., *part)], row[(..., *part)]
        first, second = (one.double().nan_to_num(1e300, 2e300, -2e300) for one in pair)
        gaps = (first - second).abs() if column.is_floating_point() else first != second
        found.append(gaps.reshape(len(column), -1).double().mean(1).numpy())
    least = np.minimum(*found)
    # As odds, since tokens of which half agree are far nearer than those of which hardly any do.
    return least if column.is_floating_point() else least / (1.2 - least)


def _same(first: Any, second: Any) -> bool:
    """Examples that give the very same rows may take either's place."""
    pair = map_leaves(lambda one: hash(one) if isinstance(one, str) else one, [first, second])
    try:
        torch.testing.assert_close(*pair, rtol=0, atol=0, equal_nan=True)
    except (AssertionError, TypeError, ValueError):
        return False
    return True
