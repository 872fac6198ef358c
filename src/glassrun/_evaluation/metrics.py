"""Metrics as values that merge exactly, over batches and over processes."""

import copy
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from glassrun._evaluation.pictures import confusion_picture
from glassrun._util.errors import unknown_name


class Metric(ABC):
    """What some examples contribute to a metric. A loss may return these beside `"loss"`."""

    @abstractmethod
    def merge(self, other: Self) -> Self:
        """The value for the examples of both."""

    @abstractmethod
    def compute(self) -> float | Tensor | Mapping[str, float]:
        """The metric, or several by name."""

    def picture(self) -> NDArray[np.uint8] | None:
        """A [height, width, 3] picture for TensorBoard, if the metric has one."""
        return None


@dataclass(frozen=True)
class Mean(Metric):
    """A sum and its number of terms, such as a loss over the tokens that are not padding."""

    total: Tensor | float
    count: Tensor | float

    def merge(self, other: Self) -> Self:
        return replace(self, total=self.total + other.total, count=self.count + other.count)

    def compute(self) -> float | Tensor:
        if not isinstance(self.count, Tensor) and self.count == 0:
            return math.nan
        return self.total / self.count


@dataclass(frozen=True)
class Confusion(Metric):
    """Counts by [true class, predicted class], for each class's precision and recall."""

    counts: NDArray[np.int64]
    classes: Sequence[str]

    def merge(self, other: Self) -> Self:
        return replace(self, counts=self.counts + other.counts)

    def compute(self) -> dict[str, float]:
        right = self.counts.diagonal()
        return {
            f"{name}/{label}": float(value)
            for name, axis in (("precision", 0), ("recall", 1))
            for label, value in zip(
                self.classes, right / np.maximum(self.counts.sum(axis), 1), strict=True
            )
        }

    def picture(self) -> NDArray[np.uint8]:
        return confusion_picture(self.counts, self.classes)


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


MetricFunction = Callable[[Tensor, Tensor], Any]


def named_metric(name: str, classes: Sequence[str] | None) -> MetricFunction:
    """A function of outputs and targets. Class scores lie along axis 1, as in cross_entropy."""
    if top := re.fullmatch(r"top_([1-9]\d*)", name):
        return lambda outputs, targets: _top_k(outputs, targets, int(top[1]))
    functions: dict[str, MetricFunction] = {
        "accuracy": lambda outputs, targets: _top_k(outputs, targets, 1),
        "confusion": lambda outputs, targets: _confusion(outputs, targets, classes),
        "mse": lambda outputs, targets: _mean((_wide(outputs) - targets).square()),
        "mae": lambda outputs, targets: _mean((_wide(outputs) - targets).abs()),
        "r2": _r2,
    }
    if name not in functions:
        raise unknown_name("metric", name, [*functions, "top_5"])
    return functions[name]


def _wide(outputs: Tensor) -> Tensor:
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32))


def _mean(values: Tensor) -> Mean:
    return Mean(values.sum(), values.numel())


def _top_k(outputs: Tensor, targets: Tensor, k: int) -> Mean:
    best = (
        outputs.argmax(1, keepdim=True) if k == 1 else outputs.topk(min(k, outputs.size(1)), 1)[1]
    )
    return Mean((best == targets.unsqueeze(1)).sum(), (targets >= 0).sum())


def _confusion(outputs: Tensor, targets: Tensor, classes: Sequence[str] | None) -> Confusion:
    width = outputs.size(1)
    cells = (targets * width + outputs.argmax(1))[targets >= 0]
    counts = cells.bincount(minlength=width * width).view(width, width).cpu().numpy()
    names = list(classes or ())[:width]
    return Confusion(counts, [*names, *map(str, range(len(names), width))])


def _r2(outputs: Tensor, targets: Tensor) -> R2:
    predicted, true = (
        one.cpu().to(torch.float64).reshape(len(one), -1).numpy() for one in (outputs, targets)
    )
    mean = true.mean(0)
    return R2(len(true), mean, np.square(true - mean).sum(0), np.square(true - predicted).sum(0))
