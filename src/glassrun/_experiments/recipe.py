"""The base class of a model that the command line can train."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

import glassrun._tasks.chats
import glassrun._tasks.labelled
import glassrun._tasks.text  # noqa: F401  (they register the tasks of the shipped kinds)
from glassrun._core.program import Solved
from glassrun._data.info import DataInfo
from glassrun._data.readers.reader import BatchContext, InputReader
from glassrun._experiments.optimizers import default_optimizer
from glassrun._tasks.hparams import HParams
from glassrun._tasks.tasks import Task, default_task
from glassrun._training.hooks import Hook, Periodic
from glassrun.records import Records


class Recipe:
    """A model that can be trained by name, and rebuilt from its run directory.

        @register_model("wide")
        class Wide(Recipe):
            def build(self):
                return nn.Linear(self.data.input_shape[0], len(self.data.kind.class_names))

    You need only write `build`. `self.hparams` holds the settings, and `self.data` is the
    `DataInfo` of the training data.
    """

    hparams_class: ClassVar[type[HParams]] = HParams
    """The dataclass of this model's settings, with their defaults."""
    hparams: Any
    update: Any = None
    """Define it as a method to give the `Trainer` an update rule."""
    scheduler: Any = None
    """Define it as a method to give the `Trainer` its `scheduler`."""
    device: torch.device | None = None
    """Where the run will train. `initialize` gets its model before that is moved there."""

    def __init__(self, hparams: HParams, data: DataInfo) -> None:
        self.hparams, self.data = hparams, data
        self._task = default_task(hparams, data)
        self._task._extra_inputs = self.extra_inputs

    @property
    def monitor(self) -> str:
        """The evaluation metric that picks the best checkpoint."""
        return self._task.monitor if type(self).loss is Recipe.loss else "loss"

    def build(self) -> nn.Module:
        """Return a new, untrained module."""
        raise NotImplementedError(f"{type(self).__name__} must define build(self).")

    def extra_inputs(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Keyword arguments for the model, as arrays made from a batch of stored features.

        Training, prediction and export all use them: this is where text is cut into tokens.
        """
        return {}

    def initialize(self, model: nn.Module, records: Records) -> None:
        """Set weights from the training data, before a fresh run's first step."""

    def _solved(self, model: nn.Module, records: Records) -> Solved | None:
        """For `why`: the part of the model that `initialize` solved, if there is one."""
        return None

    def _renumbered(
        self, model: nn.Module, weights: dict[str, Any], old: DataInfo
    ) -> dict[str, Any] | None:
        """A warm start's weights with categories and classes matched by name, if they can be."""
        return None

    def save_assets(self, folder: Path) -> None:
        """Write any files that `build` needs. The run keeps them, in `self.data.assets`."""

    def _save_tokenizer(self, path: Path) -> None:
        """For an export: the file from which the package tokenizers gives the model's `tokens`."""

    def loss(self, model: nn.Module, batch: Any) -> Any:
        """The loss and metrics, in training and in evaluation. The default is the kind's."""
        return self._task.loss(model, batch)

    def reader(self, records: Records, training: bool) -> InputReader:
        """Make the reader of a split's batches. The default is the kind's."""
        return self._task.reader(records, training)

    def transform(self, batch: Any, context: BatchContext) -> Any:
        """Augment a training batch."""
        return batch

    def hooks(self) -> Mapping[str, Hook | Periodic]:
        """Hooks by name. One without a period of its own runs as often as evaluation does."""
        return self._task.hooks()

    def optimizer(self, model: nn.Module) -> Any:
        """Make the optimizer, or a list of them. The default follows the hparam `optimizer`."""
        return default_optimizer(model, self.hparams, self.data)


def recipe_task(recipe: Recipe) -> Task:
    return recipe._task


def training_reader(recipe: Recipe, records: Records) -> InputReader:
    reader = recipe.reader(records, True)
    if type(recipe).transform is Recipe.transform:
        return reader
    own = reader.transform or (lambda batch, context: batch)
    return dataclasses.replace(
        reader, transform=lambda batch, context: recipe.transform(own(batch, context), context)
    )
