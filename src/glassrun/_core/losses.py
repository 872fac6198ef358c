"""What a loss may return."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from glassrun._core.metrics import Mean, Metric, TorchMetric, is_torchmetric
from glassrun._util.errors import GlassrunError

Loss = Callable[[Any, Any], Any]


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
def usual_mistakes_named() -> Iterator[None]:
    """PyTorch only warns of a target that broadcasts against the outputs, giving a wrong loss."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Using a target size")
        try:
            yield
        except UserWarning as warning:
            if "Using a target size" not in str(warning):
                raise
            raise GlassrunError(f"The loss broadcasts its target. {warning}") from warning
        except RuntimeError as error:
            if "BFloat16" in str(error) or "Half" in str(error):
                error.add_note(
                    "Some tensors have 16 bits. A Trainer and each Evaluator have a `precision` "
                    "of their own, which is float32 unless you set it."
                )
            if "double" not in str(error).lower() or "float" not in str(error).lower():
                raise
            raise GlassrunError(
                f"The loss mixes float64, which is NumPy's default, with float32 ({error}). "
                'Convert the data with .astype("float32").'
            ) from error


def check_loss(loss: object) -> None:
    if not callable(loss) or str(getattr(loss, "__module__", "")).startswith("torch.nn."):
        raise GlassrunError(
            f"The loss is called as loss(model, batch), which {loss!r} cannot take. "
            "For a criterion, pass glassrun.supervised(criterion)."
        )
