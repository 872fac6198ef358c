"""A source's examples as keys and short vectors, on which the experiments of a split are cheap."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from glassrun._data.hold_out.keys import Keys, keys_of, row_keys
from glassrun._data.kinds import Batch
from glassrun._util.order import subkeys

Matrix = NDArray[np.float32]
MOST_ROWS = 200_000
_MOST_FEATURES, _MOST_ENTRIES, _SIDE = 48, 128, 8
_MOST_COINCIDENCES = 0.05  # for each example, if its features were drawn one by one
_LONG_TEXT, _LONG_ARRAY = 60, 20


@dataclass(frozen=True)
class Sketch:
    keys: Keys
    tells_copies: bool
    """Whether equal examples are copies. Where chance alone would make them, new data will too."""
    stride: int
    blocks: dict[str, Matrix]
    """For each feature, some numbers for every `stride`-th example."""

    def vectors(self, without: Collection[str] = ()) -> Matrix:
        """Examples that are alike lie close."""
        blocks = [one[:, : 0 if name in without else None] for name, one in self.blocks.items()]
        return np.concatenate(blocks, axis=1)

    @classmethod
    def of(cls, batches: Iterable[Batch], size: int, texts: Collection[str] = ()) -> Self:
        stride, first = math.ceil(size / MOST_ROWS), 0
        keys, parts, values = [], dict[str, list[Any]](), dict[str, list[Any]]()
        for batch in batches:
            keys.append(row_keys(batch))
            chosen, first = slice(-first % stride, None, stride), first + len(keys[-1])
            for name in [*batch][:: math.ceil(len(batch) / _MOST_FEATURES)]:
                if len(some := batch[name][chosen]):
                    parts.setdefault(name, []).append(_entries(some, name in texts))
                    values.setdefault(name, []).append(keys_of(some) if _may_recur(some) else None)
        chances = (
            0 if any(part is None for part in one) else chance_of_equals(np.concatenate(one))
            for one in values.values()
        )
        tells_copies = bool(texts) or size * math.prod(chances) < _MOST_COINCIDENCES
        blocks = {name: _scaled(np.concatenate(one)) for name, one in parts.items()}
        return cls(np.concatenate(keys), tells_copies, stride, blocks)


def _may_recur(values: NDArray[Any]) -> bool:
    """A picture or a long text that comes twice is a copy."""
    if values.dtype == object and values.ndim == 1:
        return bool(np.mean([len(one) for one in values[:100]]) < _LONG_TEXT)
    return values[0].size < _LONG_ARRAY if values.ndim > 1 else True


def chance_of_equals(values: NDArray[Any]) -> float:
    """That two examples, drawn at random, have the same value."""
    ordered = np.sort(values)
    counts = np.diff(
        np.flatnonzero(ordered[1:] != ordered[:-1]), prepend=-1, append=len(values) - 1
    )
    return float(counts @ (counts - 1) / max(1, len(values) * (len(values) - 1)))


def _signs(keys: Keys, width: int) -> Matrix:
    bits = np.unpackbits(subkeys(0, keys).astype("<u8").view(np.uint8).reshape(-1, 8), axis=1)
    return bits[:, :width].astype(np.float32) * 2 - 1


def _entries(values: NDArray[Any], is_text: bool) -> NDArray[Any]:
    if is_text:
        rows = [sorted(set(re.findall(r"\w+", text[:1000].casefold()))) or [""] for text in values]
        signs = _signs(keys_of(np.array([word for row in rows for word in row], object)), 64)
        counts = np.array([*map(len, rows)])
        return np.asarray(np.add.reduceat(signs, counts.cumsum() - counts) / counts[:, None] ** 0.5)
    if values.dtype.kind in "OSUT":
        return _signs(keys_of(values), 8)
    for axis in range(1, values.ndim) if values.ndim > 2 else ():
        starts = np.unique(np.arange(_SIDE) * values.shape[axis] // _SIDE)
        values = np.add.reduceat(values, starts, axis, np.float64)
    flat = values.reshape(len(values), -1)
    return flat[:, :: math.ceil(flat.shape[1] / _MOST_ENTRIES) or 1].astype(np.float64)


def _scaled(block: NDArray[Any]) -> Matrix:
    """A category counts as one number does. What is missing is the mean."""
    if block.dtype == np.float32:
        return np.asarray((block - block.mean(0)) / block.shape[1] ** 0.5, np.float32)
    return standardised(block)


def standardised(block: NDArray[Any]) -> Matrix:
    known = np.isfinite(block)
    count = np.maximum(known.sum(0), 1)
    centred = np.where(known, block - block.sum(0, where=known) / count, 0)
    spread = np.sqrt(np.square(centred).sum(0) / count)
    return np.asarray(np.clip(centred / np.where(spread > 0, spread, 1), -5, 5), np.float32)


def targets_of(labels: NDArray[Any], are_classes: bool) -> Matrix:
    """The labels as vectors whose variance is 1."""
    if are_classes and labels.ndim == 1:  # Several labels are 0s and 1s already.
        keys = keys_of(labels)
        classes, counts = np.unique(keys, return_counts=True)
        block, shares = _signs(classes, 16), counts / len(labels)
        block -= shares @ block
        block /= max(1e-12, np.sqrt(shares @ np.square(block).sum(1)))
        return np.asarray(block, np.float32).take(classes.searchsorted(keys), axis=0)
    block = standardised(labels.reshape(len(labels), -1)[:, :16].astype(np.float64))
    return np.asarray(block / max(1e-12, np.sqrt(np.square(block).sum(1).mean())), np.float32)


def matters(gains: NDArray[Any], rows: int, least: float) -> bool:
    """Whether these falls of a squared error are beyond chance, and come to `least` a row."""
    if len(gains) < 10:
        return False
    return bool(gains.sum() > max(least * rows, 3.5 * gains.std() * len(gains) ** 0.5))
