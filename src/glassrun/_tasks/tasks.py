"""What each kind of problem brings by default: its loss, metrics, input and hooks."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from glassrun._datasets.info import DataInfo
from glassrun._datasets.kinds import ArrayKind, Batch, Classification, Kind, Regression
from glassrun._evaluation.supervised import supervised
from glassrun._input.reader import InputReader
from glassrun._tasks.hparams import HParams
from glassrun._training.hooks import Hook, Periodic
from glassrun._util.errors import GlassrunError
from glassrun._util.order import Indices
from glassrun.records import Records

_MOST_CLASSES_IN_A_MATRIX = 1000


class Task:
    """The defaults of a problem with no kind."""

    monitor = "loss"
    evaluation_cost = 0.5
    """The time to evaluate a batch, in training steps."""

    def __init__(self, hparams: HParams, data: DataInfo) -> None:
        self.hparams, self.data = hparams, data

    def loss(self, model: nn.Module, batch: Any) -> Any:
        raise GlassrunError(
            f"The problem {self.data.name!r} has no labels, so it brings no loss. Use a model "
            "that has its own, such as autoencoder, or give the problem a `kind`."
        )

    def reader(self, records: Records, training: bool) -> InputReader:
        return InputReader(records, batch_size=self.batch_size(training))

    def hooks(self) -> Mapping[str, Hook | Periodic]:
        return {}

    def batch_size(self, training: bool) -> int:
        return (None if training else self.hparams.eval_batch_size) or self.hparams.batch_size


_tasks: dict[type, type[Task]] = {object: Task}
T = TypeVar("T", bound=type[Task])


def task_for(kind: type[Kind]) -> Callable[[T], T]:
    def register(task: T) -> T:
        _tasks[kind] = task
        return task

    return register


def default_task(hparams: HParams, data: DataInfo) -> Task:
    return next(_tasks[cls] for cls in type(data.kind).__mro__ if cls in _tasks)(hparams, data)


@dataclasses.dataclass(frozen=True)
class _Arranged:
    """Records whose batches are ready for the loss."""

    records: Records
    kind: ArrayKind

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: values[0] for name, values in self.batch([index]).items()}  # type: ignore[arg-type]

    def batch(self, indices: Indices) -> Batch:
        return self.kind._arrange(self.records.batch(indices))

    def locate(self, index: int) -> tuple[str, int]:
        return self.records.locate(index)


@task_for(ArrayKind)
class _ArrayTask(Task):
    kind: Any

    def __init__(self, hparams: HParams, data: DataInfo) -> None:
        super().__init__(hparams, data)
        self.kind = data.kind

    def reader(self, records: Records, training: bool) -> InputReader:
        return InputReader(_Arranged(records, self.kind), batch_size=self.batch_size(training))


@task_for(Classification)
class _ClassificationTask(_ArrayTask):
    monitor = "accuracy"

    def loss(self, model: nn.Module, batch: Any) -> Any:
        return self._losses[model.training](model, batch)

    @functools.cached_property
    def _losses(self) -> dict[bool, Any]:
        classes = self.kind.class_names
        metrics = ["accuracy", *["top_5"] * (len(classes) > 5)]
        metrics += ["confusion"] * (len(classes) <= _MOST_CLASSES_IN_A_MATRIX)

        def criterion(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
            if logits.shape != (len(labels), len(classes)):
                raise ValueError(f"It needs one output for each of the {len(classes)} classes.")
            return functional.cross_entropy(logits, labels, label_smoothing=smoothing)

        return {
            training: supervised(
                functools.partial(criterion, smoothing=self.hparams.label_smoothing * training),
                inputs=self.kind.input_key,
                label=self.kind.label,
                metrics=metrics[:1] if training else metrics,
                classes=classes,
            )
            for training in (True, False)
        }


@task_for(Regression)
class _RegressionTask(_ArrayTask):
    def loss(self, model: nn.Module, batch: Any) -> Any:
        return self._loss(model, batch)

    @functools.cached_property
    def _loss(self) -> Any:
        deviation = torch.tensor(self.data.label_std or (1.0,))

        def mse_loss(outputs: Tensor, labels: Tensor) -> Tensor:
            """In the label's deviations, so that one learning rate suits prices and shares."""
            scale = deviation.to(labels.device, non_blocking=True)  # A step must not wait.
            return functional.mse_loss(outputs / scale, labels / scale)

        names = {"inputs": self.kind.input_key, "label": self.kind.label}
        return supervised(mse_loss, **names, metrics=["mse", "mae", "r2"])
