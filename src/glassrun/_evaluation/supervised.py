"""The loss of the common case: a criterion between the model's outputs and a label."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from glassrun._evaluation.losses import Loss
from glassrun._evaluation.metrics import Mean, MetricFunction, is_torchmetric, named_metric
from glassrun._util.errors import GlassrunError, unknown_name

_LABEL_NAMES = ("label", "labels", "target", "targets", "y")
_BINARY = ("bce", "binarycrossentropy")
_ELEMENTWISE = ("mse", "l1", "smoothl1", "huber", *_BINARY)
_ONLY_IN_EVALUATION = ("confusion", "r2")
_USUALLY_IGNORED = -100


def supervised(
    criterion: Callable[[Any, Any], Any],
    *,
    inputs: str | None = None,
    label: str | None = None,
    metrics: Sequence[str] | Mapping[str, Any] = (),
    classes: Sequence[str] | None = None,
) -> Loss:
    """The loss `criterion(model(inputs), label)`, with its shapes checked.

        supervised(F.cross_entropy, inputs="image", label="label", metrics=["accuracy", "top_5"])

    A batch that is a pair, or has just two features, needs no names. `metrics` lists accuracy,
    top_K, confusion, mse, mae or r2, or maps names to torchmetrics objects or to functions of
    outputs and targets. `classes` names the classes of the confusion matrix.
    """
    named = metrics.items() if isinstance(metrics, Mapping) else [(name, name) for name in metrics]
    criterion_name = getattr(criterion, "__name__", type(criterion).__name__)
    criterion_name = criterion_name.lower().replace("_", "")
    elementwise, counted = criterion_name.startswith(_ELEMENTWISE), _counting(criterion)
    functions: dict[str, Any] = dict(named)
    for name, builtin in named:
        if isinstance(builtin, str):
            functions[name] = named_metric(builtin, classes)
            if builtin.startswith(("accuracy", "top_", "confusion")):
                functions[name] = _on_classes(functions[name], criterion_name, criterion)

    def loss(model: nn.Module, batch: Any) -> Any:
        input_key, label_key = _keys(batch, inputs, label)
        outputs, targets = model(batch[input_key]), batch[label_key]
        shapes_differ = isinstance(outputs, Tensor) and outputs.shape != targets.shape
        if shapes_differ and (elementwise or outputs.numel() == targets.numel()):
            raise _mismatch(label_key, outputs, targets, "Reshape the outputs to match.")
        try:
            result = {"loss": counted(outputs, targets)}
        except (IndexError, RuntimeError, ValueError) as error:
            if not isinstance(outputs, Tensor) or isinstance(error, torch.OutOfMemoryError):
                raise
            raise _mismatch(label_key, outputs, targets, str(error)) from error
        for name, function in functions.items():
            if is_torchmetric(function):
                if not model.training:
                    function.to(targets.device).update(outputs, targets)
                    result[name] = function
            elif not (model.training and name in _ONLY_IN_EVALUATION):
                with torch.no_grad():
                    result[name] = function(outputs, targets)
        return result

    return loss


def _keys(batch: Any, inputs: str | None, label: str | None) -> tuple[Any, Any]:
    if isinstance(batch, list | tuple) and len(batch) == 2:
        return 0, 1
    names = list(batch) if isinstance(batch, Mapping) else []
    label = label or next((name for name in _LABEL_NAMES if name in names), None)
    if inputs is None:
        others = [name for name in names if name != label and not name.endswith("_length")]
        inputs = others[0] if len(others) == 1 else None
    if inputs is None or label is None:
        raise GlassrunError(
            f"Cannot tell the input and the label in a batch of {names or type(batch).__name__}. "
            "Name them: supervised(criterion, inputs=..., label=...)."
        )
    for name in (inputs, label):
        if name not in names:
            raise unknown_name("feature", name, names)
    return inputs, label


def _mismatch(label: str | int, outputs: Tensor, targets: Tensor, reason: str) -> GlassrunError:
    name = f"the label {label!r}" if isinstance(label, str) else "the label"
    return GlassrunError(
        f"The loss cannot take {name} of shape {list(targets.shape)} with the model's outputs of "
        f"shape {list(outputs.shape)}. {reason}"
    )


def _counting(criterion: Any) -> Callable[[Any, Any], Any]:
    """Cross-entropy averages over its class weights and the labels that it does not ignore.

    Where that is not the number of rows it becomes a Mean, so that no batch size changes it.
    """
    if getattr(criterion, "reduction", "mean") != "mean":
        raise GlassrunError(
            f"The criterion has reduction={criterion.reduction!r}, and a loss is a mean over the "
            "batch. Use reduction='mean', or write a loss that returns Mean(total, count)."
        )
    if isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss):
        summing: Any = copy.copy(criterion)
        summing.reduction = "sum"
    elif criterion in (functional.cross_entropy, functional.nll_loss):
        summing = functools.partial(criterion, reduction="sum")
    else:
        return criterion  # type: ignore[no-any-return]
    ignored = getattr(criterion, "ignore_index", _USUALLY_IGNORED)

    def counted(outputs: Tensor, targets: Tensor) -> Any:
        weights = getattr(criterion, "weight", None)
        can_look = targets.is_cpu and not torch.compiler.is_compiling()
        usual = can_look and weights is None and ignored == _USUALLY_IGNORED and targets.ndim == 1
        if targets.is_floating_point() or (usual and ignored not in targets.tolist()):
            return criterion(outputs, targets)
        total, kept = summing(outputs, targets), targets != ignored
        return Mean(total, (kept if weights is None else weights[targets * kept] * kept).sum())

    return counted


def _on_classes(metric: MetricFunction, name: str, criterion: Any) -> MetricFunction:
    """Give `metric` class scores along axis 1, and class numbers that are negative if ignored."""
    ignored = getattr(criterion, "ignore_index", _USUALLY_IGNORED)

    def on_classes(outputs: Tensor, targets: Tensor) -> Any:
        if name.startswith(_BINARY):  # Each output is a decision of its own.
            margins = outputs.flatten() - (0 if "logits" in name else 0.5)
            return metric(torch.stack([-margins, margins], 1), (targets.flatten() > 0.5).long())
        if outputs.ndim < 2 or outputs.size(1) < 2:
            raise _mismatch(0, outputs, targets, "This metric needs a score for each class.")
        if outputs.shape == targets.shape:
            return metric(outputs, targets.argmax(1))
        if targets.shape != (len(outputs), *outputs.shape[2:]):
            raise _mismatch(0, outputs, targets, "This metric needs the classes along axis 1.")
        return metric(outputs, targets if ignored < 0 else targets.where(targets != ignored, -1))

    return on_classes
