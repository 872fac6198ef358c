"""The metrics that `supervised` knows by name, as functions of outputs and targets."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glassrun._core.metrics import R2, Mean, RootMean
from glassrun._training.evaluation.classes import F1, Auc, AveragePrecision, Confusion, Ranking
from glassrun._util.errors import unknown_name

MetricFunction = Callable[[Tensor, Tensor], Any]
OF_NUMBERS = ("mse", "rmse", "mae", "r2")
# Training logs only plain means, and these would make each step wait for the device.
ONLY_IN_EVALUATION = ("confusion", "r2", "rmse", "f1", "f1_micro", "auc", "average_precision")
_RANKINGS: dict[str, type[Ranking]] = {"auc": Auc, "average_precision": AveragePrecision}


def named_metric(name: str, classes: Sequence[str] | None) -> MetricFunction:
    """Class scores lie along axis 1, as in cross_entropy. A negative class is ignored."""
    if top := re.fullmatch(r"top_([1-9]\d*)", name):
        return functools.partial(_top_k, int(top[1]))
    functions: dict[str, MetricFunction] = {
        "accuracy": functools.partial(_top_k, 1),
        "confusion": functools.partial(_confusion, classes or ()),
        "f1": functools.partial(_f1, False),
        "f1_micro": functools.partial(_f1, True),
        **{name: functools.partial(_ranking, metric) for name, metric in _RANKINGS.items()},
        "mse": lambda outputs, targets: _mean(Mean, (_wide(outputs) - targets).square()),
        "rmse": lambda outputs, targets: _mean(RootMean, (_wide(outputs) - targets).square()),
        "mae": lambda outputs, targets: _mean(Mean, (_wide(outputs) - targets).abs()),
        "r2": _r2,
    }
    if name not in functions:
        raise unknown_name("metric", name, [*functions, "top_5"])
    return functions[name]


def on_decisions(name: str, classes: Sequence[str] | None, threshold: float) -> MetricFunction:
    """For a binary criterion, under which each output along axis 1 is a decision of its own."""
    of_classes = named_metric(name, classes)

    def metric(outputs: Tensor, targets: Tensor) -> Any:
        margins, truths = _wide(outputs) - threshold, targets > 0.5
        if name not in (*_RANKINGS, "f1", "f1_micro"):
            margins = margins.flatten()
            return of_classes(torch.stack([-margins, margins], 1), truths.flatten().long())
        scores, truth = (_columns(one).cpu().numpy() for one in (_wide(outputs), truths))
        if name in _RANKINGS:
            return _RANKINGS[name]((scores.copy(),), (truth,))
        chosen = scores > threshold
        return F1(np.stack([chosen & truth, chosen, truth]).sum(1), name == "f1_micro")

    return metric


def _columns(values: Tensor) -> Tensor:
    """`[decisions, classes]`"""
    return values[:, None] if values.ndim == 1 else values.movedim(1, -1).flatten(0, -2)


def _wide(outputs: Tensor) -> Tensor:
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32))


def _mean(metric: type[Mean], values: Tensor) -> Mean:
    return metric(values.sum(), values.numel())


def _top_k(k: int, outputs: Tensor, targets: Tensor) -> Mean:
    best = (
        outputs.argmax(1, keepdim=True) if k == 1 else outputs.topk(min(k, outputs.size(1)), 1)[1]
    )
    return Mean((best == targets.unsqueeze(1)).sum(), (targets >= 0).sum())


def _pairs(outputs: Tensor, targets: Tensor) -> tuple[Any, Any]:
    """The true and the predicted classes, on the host."""
    true, predicted = targets.flatten().cpu().long().numpy(), outputs.argmax(1).flatten().cpu()
    return true[true >= 0], predicted.numpy()[true >= 0]


def _confusion(classes: Sequence[str], outputs: Tensor, targets: Tensor) -> Confusion:
    width, (true, predicted) = outputs.size(1), _pairs(outputs, targets)
    if len(classes) != width:
        classes = [*classes[:width], *map(str, range(len(classes), width))]
    return Confusion(*np.unique(true * width + predicted, return_counts=True), classes)


def _f1(micro: bool, outputs: Tensor, targets: Tensor) -> F1:
    width, (true, predicted) = outputs.size(1), _pairs(outputs, targets)
    sides = (true[true == predicted], predicted, true)
    counts = np.stack([np.bincount(side, minlength=width) for side in sides])
    return F1(counts[:, 1:] if width == 2 and not micro else counts, micro)


def _ranking(metric: type[Ranking], outputs: Tensor, targets: Tensor) -> Ranking:
    """Of two classes the second is the positive one. Of more, each stands against the rest."""
    true = targets.flatten().cpu().numpy()
    kept = np.flatnonzero(true >= 0)
    logits, true = _columns(outputs).cpu().double()[torch.from_numpy(kept)], true[kept, None]
    if logits.size(1) == 2:
        return metric((logits.diff(dim=1).numpy(),), (true == 1,))
    return metric((logits.log_softmax(1).numpy(),), (true == np.arange(logits.size(1)),))


def _r2(outputs: Tensor, targets: Tensor) -> R2:
    predicted, true = (
        one.cpu().to(torch.float64).reshape(len(one), -1).numpy() for one in (outputs, targets)
    )
    mean = true.mean(0)
    return R2(len(true), mean, np.square(true - mean).sum(0), np.square(true - predicted).sum(0))
