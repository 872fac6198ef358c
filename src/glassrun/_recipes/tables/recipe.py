"""The model `table_net`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import nn

from glassrun import HParams, Recipe, register_model
from glassrun._recipes.tables.network import TableNet
from glassrun._recipes.tables.ngrams import ngram_ids
from glassrun.records import Records

_MOST_SAMPLED_ROWS, _MOST_SAMPLED_VALUES = 100_000, 20_000_000


@dataclass(frozen=True, kw_only=True)
class TableHParams(HParams):
    """`members` is the number of networks in the ensemble, which share most of their weights.

    Each numeric column is cut into `bins`: by default one for every 100 training rows, from 4
    to 128.
    """

    members: PositiveInt = 8
    hidden_sizes: tuple[PositiveInt, ...] = (128, 128)
    embedding_size: PositiveInt = 12
    bins: Annotated[int, Field(ge=2)] | None = None
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    batch_size: PositiveInt = 256
    eval_batch_size: PositiveInt | None = 1024
    learning_rate: NonNegativeFloat = 0.002
    weight_decay: NonNegativeFloat = 0.01
    clip_norm: PositiveFloat | None = 1.0
    ema: Annotated[float, Field(gt=0, lt=1)] | None = 0.99
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "float32"


@register_model("table_net")
class TableRecipe(Recipe):
    """An ensemble of small networks for a table's numbers, categories, dates and text."""

    hparams_class = TableHParams

    @property
    def kind(self) -> Any:
        return self.data.kind

    def build(self) -> nn.Module:
        return TableNet(self.data, self.hparams)

    def extra_inputs(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return {"ngrams": ngram_ids(stored, self.kind.texts)} if self.kind.texts else {}

    def initialize(self, model: Any, records: Records) -> None:
        model.fit(self.kind, self._sample(records))

    def _sample(self, records: Records) -> Iterator[Mapping[str, Any]]:
        most = min(_MOST_SAMPLED_ROWS, _MOST_SAMPLED_VALUES // math.prod(self.data.input_shape))
        rows = np.linspace(0, len(records) - 1, min(len(records), max(1000, most)), dtype=np.int64)
        return map(records.batch, np.array_split(rows, math.ceil(len(rows) / 1024)))

    def loss(self, model: nn.Module, batch: Any) -> Any:
        """Each member trains on its own loss. Trained on their mean, they would grow alike."""
        if model.training and hasattr(self.kind, "label"):  # A user's kind may have none.
            labels = batch[self.kind.label]
            labels = labels.expand(self.hparams.members, *labels.shape).flatten(0, 1)
            batch = {**batch, self.kind.label: labels, "model:each": True}
        return super().loss(model, batch)
