"""The loss of the common case: a criterion between the model's outputs and a label."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from glassrun._core.losses import Loss
from glassrun._core.metrics import Mean, is_torchmetric
from glassrun._training.evaluation.named_metrics import (
    OF_NUMBERS,
    ONLY_IN_EVALUATION,
    MetricFunction,
    named_metric,
    on_decisions,
)
from glassrun._util.errors import GlassrunError, unknown_name

_LABEL_NAMES = ("label", "labels", "target", "targets", "y")
_BINARY = ("bce", "binarycrossentropy")
_ELEMENTWISE = ("mse", "l1", "smoothl1", "huber", *_BINARY)
_USUALLY_IGNORED = -100


def supervised(
    criterion: Callable[[Any, Any], Any],
    *,
    inputs: str | None = None,
    label: str | None = None,
    metrics: Sequence[str] | Mapping[str, Any] = (),
    classes: Sequence[str] | None = None,
) -> Loss:
    """Make a loss for `Trainer` or `Evaluator` that computes `criterion(model(inputs), label)`.

        supervised(F.cross_entropy, inputs="image", label="label", metrics=["accuracy", "top_5"])

    `inputs` and `label` name features of the batch. Leave them out if the batch is a pair, or has
    just two features of which one is called label, target or y. A label whose shape does not fit
    the model's outputs is refused.

    `metrics` is a list of names: accuracy, top_K, confusion, f1, f1_micro, auc, average_precision,
    mse, rmse, mae or r2. It may also map names of your own to torchmetrics objects, or to
    functions of the outputs and targets. `classes` names the classes of the confusion matrix.
    """
    score = scoring(criterion, metrics, classes)

    def loss(model: nn.Module, batch: Any) -> Any:
        input_key, label_key = _keys(batch, inputs, label)
        return score(model(batch[input_key]), batch[label_key], model.training, label_key)

    return loss


def scoring(
    criterion: Callable[[Any, Any], Any],
    metrics: Sequence[str] | Mapping[str, Any],
    classes: Sequence[str] | None,
) -> Callable[[Any, Any, bool, str | int], dict[str, Any]]:
    """The loss and metrics, from outputs, targets, whether it is training, and the label's name."""
    named = dict(metrics) if isinstance(metrics, Mapping) else {name: name for name in metrics}
    inner = getattr(criterion, "func", criterion)
    title = getattr(inner, "__name__", type(inner).__name__).lower().replace("_", "")
    counted = _counting(criterion)
    functions: dict[str, Any] = {
        name: _builtin(one, classes, title, criterion) if isinstance(one, str) else one
        for name, one in named.items()
    }
    late = {k for k, v in named.items() if isinstance(v, str) and v in ONLY_IN_EVALUATION}

    def score(outputs: Any, targets: Any, training: bool, label: str | int) -> dict[str, Any]:
        are_tensors = isinstance(outputs, Tensor) and isinstance(targets, Tensor)
        shapes_differ = are_tensors and outputs.shape != targets.shape
        if shapes_differ and (title.startswith(_ELEMENTWISE) or outputs.numel() == targets.numel()):
            raise _mismatch(label, outputs, targets, "Reshape the outputs to match.")
        if isinstance(targets, Tensor):
            _move_constants(criterion, targets.device)
        try:
            result = {"loss": counted(outputs, targets)}
        except (IndexError, RuntimeError, ValueError) as error:
            if not are_tensors or isinstance(error, torch.OutOfMemoryError):
                raise
            raise _mismatch(label, outputs, targets, str(error)) from error
        for name, function in functions.items():
            if is_torchmetric(function):
                if not training:
                    function.to(targets.device).update(outputs, targets)
                    result[name] = function
            elif not (training and name in late):
                with torch.no_grad():
                    result[name] = function(outputs, targets)
        return result

    return score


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


def _option(criterion: Any, name: str, default: Any = None) -> Any:
    """A module's attribute, or a keyword of a `functools.partial`."""
    return getattr(criterion, "keywords", {}).get(name, getattr(criterion, name, default))


def _move_constants(criterion: Any, device: torch.device) -> None:
    """Class weights follow the batch. Only the first batch on a device copies anything."""
    if isinstance(criterion, nn.Module):
        holders = [module._buffers for module in criterion.modules()]
    else:
        holders = [getattr(criterion, "keywords", {})]
    for holder in holders:
        for name, value in holder.items():
            if isinstance(value, Tensor) and value.device != device and not value.requires_grad:
                holder[name] = value.to(device, non_blocking=value.is_cpu)


def _counting(criterion: Any) -> Callable[[Any, Any], Any]:
    """Cross-entropy averages over its class weights and the labels that it does not ignore.

    Where that is not the number of rows it becomes a Mean, so that no batch size changes it.
    """
    if getattr(criterion, "reduction", "mean") not in ("mean", "batchmean"):
        raise GlassrunError(
            f"The criterion has reduction={criterion.reduction!r}, and a loss is a mean over the "
            "batch. Use reduction='mean', or write a loss that returns Mean(total, count)."
        )
    function = getattr(criterion, "func", criterion)
    averages = _option(criterion, "reduction", "mean") == "mean"
    if isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss):
        summing: Any = copy.copy(criterion)  # It shares the criterion's buffers.
        summing.reduction = "sum"
    elif averages and function in (functional.cross_entropy, functional.nll_loss):
        # Not a partial, which would copy the weights before they have moved to the device.
        def summing(outputs: Tensor, targets: Tensor) -> Any:
            return criterion(outputs, targets, reduction="sum")
    else:
        return criterion  # type: ignore[no-any-return]
    ignored = _option(criterion, "ignore_index", _USUALLY_IGNORED)

    def counted(outputs: Tensor, targets: Tensor) -> Any:
        weights = _option(criterion, "weight")
        can_look = targets.is_cpu and not torch.compiler.is_compiling()
        usual = can_look and weights is None and ignored == _USUALLY_IGNORED and targets.ndim == 1
        if targets.is_floating_point() or (usual and ignored not in targets.tolist()):
            return criterion(outputs, targets)
        total, kept = summing(outputs, targets), targets != ignored
        return Mean(total, (kept if weights is None else weights[targets * kept] * kept).sum())

    return counted


def _builtin(
    name: str, classes: Sequence[str] | None, title: str, criterion: Any
) -> MetricFunction:
    """The named metric, for the form of outputs and targets that the criterion takes."""
    metric = named_metric(name, classes)
    if name in OF_NUMBERS:
        return metric
    if title.startswith(_BINARY):
        return on_decisions(name, classes, 0 if "logits" in title else 0.5)
    ignored = _option(criterion, "ignore_index", _USUALLY_IGNORED)

    def on_classes(outputs: Tensor, targets: Tensor) -> Any:
        if outputs.ndim < 2 or outputs.size(1) < 2:
            raise _mismatch(0, outputs, targets, "This metric needs a score for each class.")
        if outputs.shape == targets.shape:
            return metric(outputs, targets.argmax(1))
        if targets.shape != (len(outputs), *outputs.shape[2:]):
            raise _mismatch(0, outputs, targets, "This metric needs the classes along axis 1.")
        return metric(outputs, targets if ignored < 0 else targets.where(targets != ignored, -1))

    return on_classes
