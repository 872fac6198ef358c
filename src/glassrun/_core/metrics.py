"""Metrics as values that merge exactly, over batches and over processes."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class Metric(ABC):
    """The base class of metrics that stay exact when they are computed batch by batch.

    An instance holds what one batch contributes. A loss returns it in a mapping, beside `"loss"`.
    An `Evaluator` then merges those of all batches, and calls `compute` on the result.
    """

    @abstractmethod
    def merge(self, other: Self) -> Self:
        """Return the metric for the examples of both `self` and `other`."""

    @abstractmethod
    def compute(self) -> float | Tensor | Mapping[str, float]:
        """Return the final value, or a mapping from names to several values."""

    def picture(self) -> NDArray[np.uint8] | None:
        """A [height, width, 3] picture for TensorBoard, if the metric has one."""
        return None


@dataclass(frozen=True)
class Mean(Metric):
    """A mean that is kept as its `total` and its `count`, so that batches are weighted correctly.

    Return one from a loss that averages over something other than examples, such as the tokens
    that are not padding.
    """

    total: Tensor | float
    count: Tensor | float

    def merge(self, other: Self) -> Self:
        return replace(self, total=self.total + other.total, count=self.count + other.count)

    def compute(self) -> float | Tensor:
        if not isinstance(self.count, Tensor) and self.count == 0:
            return math.nan
        return self.total / self.count


class RootMean(Mean):
    """The root is taken once, of the mean over all the examples."""

    def compute(self) -> float:
        return math.sqrt(super().compute())


@dataclass(frozen=True)
class R2(Metric):
    """The share of the targets' variance that is explained, averaged over the outputs."""

    count: int
    mean: NDArray[np.float64]
    spread: NDArray[np.float64]
    residual: NDArray[np.float64]

    def merge(self, other: Self) -> Self:
        count, gap = self.count + other.count, other.mean - self.mean
        spread = self.spread + other.spread + gap**2 * self.count * other.count / count
        mean = self.mean + gap * other.count / count
        return type(self)(count, mean, spread, self.residual + other.residual)

    def compute(self) -> float:
        varies = self.spread > 0
        explained = 1 - self.residual / np.where(varies, self.spread, 1)
        return float(np.where(varies, explained, self.residual == 0).mean())


class TorchMetric(Metric):
    """What a torchmetrics object has gathered."""

    def __init__(self, metric: Any) -> None:
        self.metric = copy.deepcopy(metric).cpu()
        self.metric.sync_on_compute = self.metric._to_sync = False

    def merge(self, other: Self) -> Self:
        self.metric.merge_state(other.metric)
        self.metric._update_count += other.metric._update_count
        return self

    def compute(self) -> float | Mapping[str, float]:
        value = self.metric.compute()
        if isinstance(value, Mapping):
            return {name: float(one) for name, one in value.items() if one.numel() == 1}
        if value.numel() == 1:
            return float(value)
        name = type(self.metric).__name__
        return {f"{name}/{index}": one for index, one in enumerate(value.flatten().tolist())}


def is_torchmetric(value: object) -> bool:
    return hasattr(value, "merge_state") and hasattr(value, "compute")


def merged(first: Mapping[str, Metric], second: Mapping[str, Metric]) -> dict[str, Metric]:
    both = {name: first[name].merge(second[name]) for name in first.keys() & second.keys()}
    return {**first, **second, **both}


def computed(metrics: Mapping[str, Metric]) -> dict[str, float]:
    results: dict[str, float] = {}
    for name, metric in metrics.items():
        value = metric.compute()
        named = value.items() if isinstance(value, Mapping) else [(name, value)]
        results.update((key, one if type(one) is int else float(one)) for key, one in named)
    return results
