"""The base class of a model that the command line can train."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import nn

import glassrun._tasks.labelled
import glassrun._text.tasks  # noqa: F401  (the two register the tasks of the shipped kinds)
from glassrun._datasets.info import DataInfo
from glassrun._experiments.assembly import trainer_by_name
from glassrun._input.reader import BatchContext, InputReader
from glassrun._tasks.hparams import HParams, with_overrides
from glassrun._tasks.tasks import default_task
from glassrun._training.hooks import Hook, Periodic
from glassrun._training.muon import Muon
from glassrun._training.trainer import Trainer
from glassrun.records import Records


class Recipe:
    """Builds a plain module from `self.hparams` and `self.data`. The rest has defaults.

    @register_model("wide")
    class Wide(Recipe):
        def build(self):
            return nn.Linear(self.data.input_shape[0], len(self.data.kind.class_names))
    """

    hparams_class: ClassVar[type[HParams]] = HParams
    hparams: Any
    # Either may be a method, which is then the Trainer's option of that name.
    update: Any = None
    scheduler: Any = None
    device: torch.device | None = None
    """Where the run will train. `initialize` gets its model before that is moved there."""

    def __init__(self, hparams: HParams, data: DataInfo) -> None:
        self.hparams, self.data = hparams, data
        self._task = default_task(hparams, data)
        self._task._extra_inputs = self.extra_inputs

    @classmethod
    def _stored(cls, hparams: Mapping[str, Any], data: DataInfo) -> Self:
        return cls(with_overrides(cls.hparams_class(), hparams), data)

    @property
    def monitor(self) -> str:
        """The evaluation metric that makes a checkpoint the best."""
        return self._task.monitor if type(self).loss is Recipe.loss else "loss"

    def build(self) -> nn.Module:
        raise NotImplementedError(f"{type(self).__name__} must define build(self).")

    def extra_inputs(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Keyword arguments for the model, as arrays made from a batch of stored features.

        Training, prediction and export all use them: this is where text is cut into tokens.
        """
        return {}

    def initialize(self, model: nn.Module, records: Records) -> None:
        """Set weights from the training data, before a fresh run's first step."""

    def save_assets(self, folder: Path) -> None:
        """Write what `build` needs into a new run, where `self.data.assets` then finds it."""

    def loss(self, model: nn.Module, batch: Any) -> Any:
        """The loss and metrics, in training and in evaluation. The default is the kind's."""
        return self._task.loss(model, batch)

    def reader(self, records: Records, training: bool) -> InputReader:
        return self._task.reader(records, training)

    def transform(self, batch: Any, context: BatchContext) -> Any:
        """Augment a training batch."""
        return batch

    def hooks(self) -> Mapping[str, Hook | Periodic]:
        """Hooks by name. One without a period of its own runs as often as evaluation does."""
        return self._task.hooks()

    def optimizer(self, model: nn.Module) -> Any:
        hparams = self.hparams
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        hidden = _hidden_matrices(model, self.data) if hparams.optimizer == "muon" else []
        hidden_ids = set(map(id, hidden))
        rest = [weight for weight in weights if id(weight) not in hidden_ids]
        # Decay would pull biases and gains towards a zero that means nothing for them.
        groups = [
            {"params": chosen, "weight_decay": decay}
            for decay, is_matrix in ((hparams.weight_decay, True), (0.0, False))
            if (chosen := [weight for weight in rest if (weight.ndim > 1) == is_matrix])
        ]
        rate, momentum = hparams.learning_rate, hparams.momentum
        if hparams.optimizer == "sgd":
            return torch.optim.SGD(groups, rate, momentum, nesterov=momentum > 0)
        if hparams.optimizer == "adadelta":
            return torch.optim.Adadelta(groups, rate, rho=0.95)
        adam = torch.optim.Adam if hparams.optimizer == "adam" else torch.optim.AdamW
        beta1 = 0.9 if hidden else momentum
        optimizers: list[Any] = [adam(groups, rate, (beta1, hparams.beta2), fused=True)]
        if hidden:
            rate, decay = hparams.muon_learning_rate, hparams.weight_decay
            optimizers.append(Muon(hidden, lr=rate, momentum=momentum, weight_decay=decay))
        return optimizers

    def _training_reader(self, records: Records) -> InputReader:
        reader = self.reader(records, True)
        if type(self).transform is Recipe.transform:
            return reader
        own = reader.transform or (lambda batch, context: batch)
        return dataclasses.replace(
            reader, transform=lambda batch, context: self.transform(own(batch, context), context)
        )

    @staticmethod
    def _trainer(run_dir: str, options: Mapping[str, Any]) -> Trainer:
        """A run knows its model only by name, and comes to its trainer through this."""
        return trainer_by_name(run_dir, **options)


def _hidden_matrices(model: nn.Module, data: DataInfo) -> list[nn.Parameter]:
    """Every trained matrix and filter but the embeddings and the output layer."""
    embeddings = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    sizes = {len(getattr(data.kind, "class_names", ()))}
    sizes |= {max((one.num_embeddings for one in embeddings), default=0)}
    widths = {one.embedding_dim for one in embeddings}
    # Where the model multiplies by its embeddings itself, the last layer only leads up to them.
    heads = [one for one in layers if embeddings and one.out_features in sizes - widths]
    heads = heads or [one for one in layers[-1:] if one.out_features not in widths - sizes]
    outer = {id(module.weight) for module in (*embeddings, *heads[-1:])}
    return [w for w in model.parameters() if w.ndim > 1 and w.requires_grad and id(w) not in outer]
