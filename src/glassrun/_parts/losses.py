"""What a loss may return, and the loss of the common supervised case."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from glassrun._base.errors import GlassrunError, unknown_name
from glassrun._parts.metrics import (
    Mean,
    Metric,
    MetricFunction,
    TorchMetric,
    is_torchmetric,
    named_metric,
)

Loss = Callable[[Any, Any], Any]

_LABEL_NAMES = ("label", "labels", "target", "targets", "y")
_ELEMENTWISE = ("mse", "l1", "smoothl1", "huber", "bce", "binarycrossentropy")
_ONLY_IN_EVALUATION = ("confusion", "r2")


def read_loss(
    result: Any, rows: int, *, only_means: bool = False
) -> tuple[Tensor | Mean, dict[str, Metric]]:
    """The loss as it was returned, and every metric of a batch of `rows`, the loss included.

    A stand-in batch has no rows, and its means count for nothing.
    """
    if type(result) is Tensor and result.ndim == 0:
        return result, {"loss": Mean(_number(result) * rows, rows)}
    entries = result if isinstance(result, Mapping) else {"loss": result}
    loss = entries.get("loss")
    total = loss.total if isinstance(loss, Mean) else loss
    if not isinstance(total, Tensor) or total.numel() != 1:
        found = f"shape {list(total.shape)}" if isinstance(total, Tensor) else repr(total)[:80]
        if loss is None and result is not None:
            found = f"a mapping with only {list(entries)}"
        raise GlassrunError(
            "The loss must return a scalar tensor (the mean over the batch), a Mean, or a mapping "
            f"with one of those under 'loss'. It returned {found}."
        )
    metrics: dict[str, Metric] = {}
    for name, value in entries.items():
        if isinstance(value, Tensor):
            if value.ndim == 0 or value is loss:
                metrics[name] = Mean(_number(value) * rows, rows)
        elif isinstance(value, Mean):
            total, count = (_number(value.total), _number(value.count)) if rows else (0, 0)
            metrics[name] = replace(value, total=total, count=count)
        elif isinstance(value, int | float):
            metrics[name] = Mean(value * rows, rows)
        elif is_torchmetric(value):
            if rows and not only_means:
                metrics[name] = TorchMetric(value)
            value.reset()
        elif isinstance(value, Metric) and rows and not only_means:
            metrics[name] = value
    return loss, metrics  # type: ignore[return-value]


def _number(value: Tensor | float) -> Tensor | float:
    """On the host a Python number costs less, and sums in float64. A device is not waited for."""
    if not isinstance(value, Tensor):
        return value
    return value.item() if value.is_cpu else value.detach().float().reshape(())


@contextmanager
def broadcasts_refused() -> Iterator[None]:
    """PyTorch only warns of a target that broadcasts against the outputs, giving a wrong loss."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Using a target size")
        try:
            yield
        except UserWarning as warning:
            if "Using a target size" not in str(warning):
                raise
            raise GlassrunError(f"The loss broadcasts its target. {warning}") from warning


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
    functions: dict[str, MetricFunction] = {
        name: named_metric(one, classes) if isinstance(one, str) else one for name, one in named
    }
    criterion_name = getattr(criterion, "__name__", type(criterion).__name__)
    elementwise = criterion_name.lower().replace("_", "").startswith(_ELEMENTWISE)

    def loss(model: nn.Module, batch: Any) -> Any:
        input_key, label_key = _keys(batch, inputs, label)
        outputs, targets = model(batch[input_key]), batch[label_key]
        shapes_differ = isinstance(outputs, Tensor) and outputs.shape != targets.shape
        if shapes_differ and (elementwise or outputs.numel() == targets.numel()):
            raise _mismatch(label_key, outputs, targets, "Reshape the outputs to match.")
        try:
            result = {"loss": criterion(outputs, targets)}
        except (IndexError, RuntimeError, ValueError) as error:
            if not isinstance(outputs, Tensor) or isinstance(error, torch.OutOfMemoryError):
                raise
            raise _mismatch(label_key, outputs, targets, str(error)) from error
        for name, function in functions.items():
            if is_torchmetric(function):
                if not model.training:
                    function.to(targets.device).update(outputs, targets)  # type: ignore[attr-defined]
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
