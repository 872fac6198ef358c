"""Metrics of classes that are no means: each keeps what it needs to stay exact when merged."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from glassrun._core.metrics import Metric
from glassrun._training.evaluation.pictures import confusion_picture

Counts = NDArray[np.int64]
_MOST_PICTURED_CLASSES = 800


@dataclass(frozen=True)
class Confusion(Metric):
    """Each class's precision and recall. Only the cells of the matrix that occur are kept."""

    cells: Counts
    """Each is true class * classes + predicted class."""
    counts: Counts
    classes: Sequence[str]

    def merge(self, other: Self) -> Self:
        cells, places = np.unique(np.append(self.cells, other.cells), return_inverse=True)
        counts = np.bincount(places, np.append(self.counts, other.counts)).astype(np.int64)
        return replace(self, cells=cells, counts=counts)

    def compute(self) -> dict[str, float]:
        size = len(self.classes)
        true, predicted = np.divmod(self.cells, size)
        right = np.bincount(true, self.counts * (true == predicted), size)
        return {
            f"{name}/{label}": value
            for name, side in (("precision", predicted), ("recall", true))
            for label, value in zip(
                self.classes,
                (right / np.maximum(np.bincount(side, self.counts, size), 1)).tolist(),
                strict=True,
            )
        }

    def picture(self) -> NDArray[np.uint8]:
        size = len(self.classes)
        side = min(size, _MOST_PICTURED_CLASSES)  # Past that, neighbours share a pixel.
        true, predicted = (one * side // size for one in np.divmod(self.cells, size))
        counts = np.bincount(true * side + predicted, self.counts, side * side)
        return confusion_picture(counts.astype(np.int64).reshape(side, side), self.classes[:side])


@dataclass(frozen=True)
class F1(Metric):
    """The mean over the classes that occur or are predicted, or with `micro` over all decisions."""

    counts: Counts
    """`[3, classes]`: the right predictions, all predictions, and the true examples."""
    micro: bool = False

    def merge(self, other: Self) -> Self:
        return replace(self, counts=self.counts + other.counts)

    def compute(self) -> float:
        right, predicted, true = self.counts.sum(1, keepdims=True) if self.micro else self.counts
        seen = predicted + true > 0
        return float(np.mean(2 * right[seen] / (predicted + true)[seen])) if seen.any() else 0.0


@dataclass(frozen=True)
class Ranking(Metric):
    """Keeps every score. The result is a mean over the columns that have both answers."""

    scores: tuple[NDArray[Any], ...]
    """For each batch, `[rows, columns]`."""
    truths: tuple[NDArray[np.bool_], ...]

    def merge(self, other: Self) -> Self:
        return replace(self, scores=self.scores + other.scores, truths=self.truths + other.truths)

    def compute(self) -> float:
        scores, truths = np.concatenate(self.scores), np.concatenate(self.truths)
        values = []
        for score, truth in zip(scores.T, truths.T, strict=True):
            if truth.any() and not truth.all():
                _, level = np.unique(-score, return_inverse=True)  # Equal scores go together.
                values.append(self._of(np.bincount(level, truth), np.bincount(level, ~truth)))
        return float(np.mean(values)) if values and not np.isnan(scores).any() else math.nan

    def _of(self, positives: NDArray[Any], negatives: NDArray[Any]) -> float:
        """From the counts at each distinct score, highest first."""
        raise NotImplementedError


class Auc(Ranking):
    def _of(self, positives: NDArray[Any], negatives: NDArray[Any]) -> float:
        above = positives.cumsum() - positives / 2
        return float(above @ negatives / (positives.sum() * negatives.sum()))


class AveragePrecision(Ranking):
    def _of(self, positives: NDArray[Any], negatives: NDArray[Any]) -> float:
        precision = positives.cumsum() / (positives + negatives).cumsum()
        return float(precision @ positives / positives.sum())
