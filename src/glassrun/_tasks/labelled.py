"""The tasks of classification, multi-label classification and regression."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from glassrun._core.metrics import Mean, RootMean
from glassrun._data.kinds import Batch
from glassrun._data.labelled import Classification, MultiLabel, Regression
from glassrun._tasks.tasks import Task, register_task
from glassrun._training.evaluation.named_metrics import named_metric, on_decisions
from glassrun._training.evaluation.supervised import scoring
from glassrun._util.errors import GlassrunError

MOST_LISTED_CLASSES, TOP_OF_MANY = 20, 5
_MOST_RANKED_LABELS = 100  # Exact ranking keeps every score of every label.


@dataclass
class _Constant:
    """A tensor that follows the batch. It is copied once, and no step waits for that."""

    value: Tensor

    def on(self, device: torch.device) -> Tensor:
        if self.value.device != device:
            self.value = self.value.to(device, non_blocking=self.value.is_cpu)
        return self.value


class _LabelledTask(Task):
    """A criterion between the model's outputs and the label."""

    def loss(self, model: nn.Module, batch: Any) -> Any:
        return self.score(self.forward(model, batch), batch[self.kind.label], model.training)

    def score(self, outputs: Tensor, labels: Tensor, training: bool) -> dict[str, Any]:
        return self._scorers[training](outputs, labels, training, self.kind.label)

    @functools.cached_property
    def _scorers(self) -> dict[bool, Callable[..., dict[str, Any]]]:
        classes = getattr(self.kind, "class_names", None)
        return {
            training: scoring(self._criterion(training), self._metrics(training), classes)
            for training in (True, False)
        }

    def _criterion(self, training: bool) -> Callable[[Tensor, Tensor], Any]:
        raise NotImplementedError

    def _metrics(self, training: bool) -> Sequence[str] | Mapping[str, Any]:
        raise NotImplementedError

    def trivial_output(self) -> Tensor:
        """The best output for one example, of a model that cannot see its input."""
        raise NotImplementedError


class _ClassesTask(_LabelledTask):
    def export_settings(self, model: nn.Module) -> dict[str, Any]:
        classes = {"class_names": self.kind.class_names, "thresholds": dict(self.data.thresholds)}
        return super().export_settings(model) | classes

    @functools.cached_property
    def _margins(self) -> _Constant:
        """What each class's logit must lead by, for the class to be chosen."""
        chances = [self.data.thresholds.get(name, 0.5) for name in self.kind.class_names]
        return _Constant(torch.tensor(chances, dtype=torch.float64).logit().float())

    def _decided(self, metric: Callable[[Tensor, Tensor], Any]) -> Callable[[Tensor, Tensor], Any]:
        return lambda logits, labels: metric(logits - self._margins.on(logits.device), labels)

    def results(self, outputs: Mapping[str, Tensor], top: int) -> Batch:
        others = super().results({k: v for k, v in outputs.items() if k != "logits"}, top)
        if "logits" not in outputs:
            return others
        return self._choices(outputs["logits"].float(), top) | others

    def _choices(self, logits: Tensor, top: int) -> Batch:
        raise NotImplementedError

    def _name_of(self, first: Tensor) -> str:
        return "logits" if first.shape[1:] == (len(self.kind.class_names),) else "output"

    def _counts(self) -> Tensor:
        if not self.data.class_counts:
            raise GlassrunError(
                f"The data of {self.data.name!r} has no counts of its classes. Make it again, "
                "or give each class's weight."
            )
        return torch.tensor(self.data.class_counts, dtype=torch.float32).clamp_min(1)

    def _weights(self, balanced: Callable[[Tensor], Tensor]) -> Tensor | None:
        given, names = self.hparams.class_weights, self.kind.class_names
        if given is None:
            return None
        if given == "balanced":
            return balanced(self._counts())
        if len(given) != len(names):
            raise GlassrunError(
                f"The hparam 'class_weights' has {len(given)} values, and there are {len(names)} "
                f"classes: {', '.join(names[:20])}{', ...' * (len(names) > 20)}"
            )
        return torch.tensor(given)


@register_task(Classification)
class _ClassificationTask(_ClassesTask):
    monitor = "accuracy"

    def _criterion(self, training: bool) -> Callable[[Tensor, Tensor], Any]:
        count, smoothing = len(self.kind.class_names), self.hparams.label_smoothing * training
        weights = self._weights(lambda counts: counts.mean() / counts)
        on = None if weights is None else _Constant(weights).on

        def criterion(logits: Tensor, labels: Tensor) -> Tensor | Mean:
            if logits.shape != (len(labels), count):
                raise ValueError(f"It needs one output for each of the {count} classes.")
            if on is None:
                return functional.cross_entropy(logits, labels, label_smoothing=smoothing)
            losses = functional.cross_entropy(
                logits, labels, reduction="none", label_smoothing=smoothing
            )
            each = on(labels.device)[labels]
            return Mean((losses * each).sum(), each.sum())

        return criterion

    def _metrics(self, training: bool) -> list[str] | dict[str, Any]:
        classes = self.kind.class_names
        ranks = (
            ["auc", "average_precision"] if len(classes) == 2 else ["top_5"] * (len(classes) > 5)
        )
        if training or not self.data.thresholds:
            return ["accuracy"] if training else ["accuracy", *ranks, "f1", "confusion"]
        at = classes.index(*self.data.thresholds)

        def of_the_class(name: str, logits: Tensor, labels: Tensor) -> Any:
            chosen, true = logits.argmax(1) == at, labels == at
            counts = {
                "precision": chosen.sum(),
                "recall": true.sum(),
                "f1": (chosen.sum() + true.sum()) / 2,
            }
            return Mean((chosen & true).sum(), counts[name])

        metrics = {name: named_metric(name, classes) for name in ("accuracy", "confusion")}
        metrics |= {k: functools.partial(of_the_class, k) for k in ("precision", "recall", "f1")}
        return {name: self._decided(one) for name, one in metrics.items()} | {k: k for k in ranks}

    def trivial_output(self) -> Tensor:
        return self._counts().log()

    def _choices(self, logits: Tensor, top: int) -> Batch:
        """The chosen class and the next ones, each with its probability. NaN gives no class."""
        names, every = self.kind.class_names, logits.softmax(1).numpy()
        listed = names if len(names) <= MOST_LISTED_CLASSES else ()
        top = TOP_OF_MANY if top == 1 and not listed else top
        ranked = (logits - self._margins.on(logits.device)).topk(min(top, len(names)))[1].numpy()
        chances = np.take_along_axis(every, ranked, 1)
        columns: Batch = {}
        for rank in range(ranked.shape[1]):
            suffix = f"_{rank + 1}" if rank else ""
            chosen = np.array([names[number] for number in ranked[:, rank].tolist()], object)
            chosen[np.isnan(chances[:, rank])] = None
            columns |= {f"class{suffix}": chosen, f"probability{suffix}": chances[:, rank]}
        return columns | {f"probability.{name}": every[:, at] for at, name in enumerate(listed)}


@register_task(MultiLabel)
class _MultiLabelTask(_ClassesTask):
    def _criterion(self, training: bool) -> Callable[[Tensor, Tensor], Any]:
        size, smoothing = self.data.sizes.get("train", 0), self.hparams.label_smoothing * training
        weights = self._weights(lambda counts: (size - counts).clamp_min(1) / counts)
        on = None if weights is None else _Constant(weights).on

        def bce_with_logits(logits: Tensor, labels: Tensor) -> Tensor:
            return functional.binary_cross_entropy_with_logits(
                logits,
                labels * (1 - smoothing) + smoothing / 2,
                pos_weight=None if on is None else on(labels.device),
            )

        return bce_with_logits

    def _metrics(self, training: bool) -> list[str] | dict[str, Any]:
        ranks = ["auc", "average_precision"] * (len(self.kind.classes) <= _MOST_RANKED_LABELS)
        decisions = ["accuracy", "f1", "f1_micro"]
        if training or not self.data.thresholds:
            return ["accuracy"] if training else [*decisions, *ranks]
        decided = {name: self._decided(on_decisions(name, None, 0)) for name in decisions}
        return decided | {name: name for name in ranks}

    def trivial_output(self) -> Tensor:
        return (self._counts() / self.data.sizes["train"]).logit(1e-6)

    def _choices(self, logits: Tensor, top: int) -> Batch:
        names, chances = np.array(self.kind.classes, object), logits.sigmoid().numpy()
        leads = (logits - self._margins.on(logits.device)).numpy()
        chosen = [None if np.isnan(row).any() else "|".join(names[row > 0]) for row in leads]
        each = {f"probability.{name}": chances[:, at] for at, name in enumerate(names)}
        return {"classes": np.array(chosen, object), **each}


@register_task(Regression)
class _RegressionTask(_LabelledTask):
    output_name = "value"

    def _criterion(self, training: bool) -> Callable[[Tensor, Tensor], Any]:
        if self.hparams.class_weights:
            raise GlassrunError("The hparam 'class_weights' needs classes, and this is regression.")
        deviation_on = _Constant(torch.tensor(self.data.label_std or (1.0,))).on

        def mse_loss(outputs: Tensor, labels: Tensor) -> Tensor:
            """In the label's deviations, so that one learning rate suits prices and shares."""
            scale = deviation_on(labels.device)
            return functional.mse_loss(outputs / scale, labels / scale)

        return mse_loss

    def _metrics(self, training: bool) -> dict[str, Any]:
        def rmse(at: int, outputs: Tensor, labels: Tensor) -> RootMean:
            return RootMean((outputs[:, at].float() - labels[:, at]).square().sum(), len(labels))

        if training:
            return {"mse": "mse", "mae": "mae"}
        targets = enumerate(self.kind.targets)
        each = {f"rmse/{name}": functools.partial(rmse, at) for at, name in targets}
        return {name: name for name in ("rmse", "mse", "mae", "r2")} | each

    def trivial_output(self) -> Tensor:
        shape = self.kind.output_shape(self.data.features)
        return torch.tensor(self.data.label_mean).expand(shape or (1,)).reshape(shape)

    def results(self, outputs: Mapping[str, Tensor], top: int) -> Batch:
        columns = super().results(outputs, top)
        if not self.kind.targets or "value" not in columns:
            return columns
        values = columns.pop("value")
        return {f"value.{k}": values[:, at] for at, k in enumerate(self.kind.targets)} | columns

    def export_settings(self, model: nn.Module) -> dict[str, Any]:
        targets = {"targets": self.kind.targets} if self.kind.targets else {}
        return super().export_settings(model) | targets
