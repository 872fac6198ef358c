"""The model `table_net`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from glassrun import DataInfo, GlassrunError, HParams, InputReader, Mean, Recipe, register_model
from glassrun._recipes.tables.hashing import ngram_ids
from glassrun._recipes.tables.network import TableNet
from glassrun._recipes.tables.renumbering import renumbered
from glassrun.records import Records

_MOST_SOLVED_ROWS = 10_000
_MOST_SAMPLED_ROWS, _MOST_SAMPLED_VALUES = 100_000, 20_000_000


@dataclass(frozen=True, kw_only=True)
class TableHParams(HParams):
    """`members` is the number of networks in the ensemble, which share most of their weights.

    Each numeric column is cut into `bins`: by default one for every 100 training rows, from 4
    to 128. A linear model gives `linear_share` of the answer. It is solved before the first step,
    with `linear_penalty` on its squared weights, unless that is None.
    """

    members: PositiveInt = 8
    hidden_sizes: tuple[PositiveInt, ...] = (128, 128)
    embedding_size: PositiveInt = 12
    bins: Annotated[int, Field(ge=2)] | None = None
    linear_share: Annotated[float, Field(ge=0, le=1)] = 0.0
    linear_penalty: PositiveFloat | None = 0.01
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
        self._describe_to(model, records)
        if self.hparams.linear_share and self.hparams.linear_penalty:
            if len(records) > _MOST_SOLVED_ROWS:
                raise GlassrunError(
                    f"A linear part is solved in memory, for at most {_MOST_SOLVED_ROWS:,} "
                    "examples. Leave the hparam 'linear_share' at 0."
                )
            net, batch = self._head_of(model), self._whole_batch(model, records)
            next(self.solve_linear(net, batch, [self.hparams.linear_penalty]))
            net.linear.take_share(self.hparams.linear_share)

    def _describe_to(self, model: Any, records: Records) -> None:
        """Give the model what it takes from the inputs alone."""
        model.fit(self.kind, self._sample(records))

    def _head_of(self, model: Any) -> Any:
        return model

    def _whole_batch(self, model: Any, records: Records) -> dict[str, Tensor]:
        """All the examples, as the head takes them."""
        reader = replace(self._plain_reader(records), batch_size=len(records))
        names = (self.kind.input_key, self.kind.label, "model:ngrams", "model:features")
        return {name: one for name, one in next(iter(reader.once())).items() if name in names}

    def _plain_reader(self, records: Records) -> InputReader:
        return self.reader(records, False)

    def head_and_batch(self, records: Records) -> tuple[Any, dict[str, Tensor]]:
        """For cross-validation: a `TableNet` with a linear part that has seen no label."""
        given, self.hparams = self.hparams, replace(self.hparams, linear_share=1.0)
        try:
            model = self.build()
        finally:
            self.hparams = given
        self._describe_to(model, records)
        return self._head_of(model), self._whole_batch(model, records)

    def solve_linear(
        self, net: Any, batch: Mapping[str, Tensor], penalties: list[float]
    ) -> Iterator[float]:
        return net.linear.solve(*self._linear_problem(net, batch), penalties)  # type: ignore[no-any-return]

    def _linear_problem(self, net: Any, batch: Mapping[str, Tensor]) -> tuple[Any, Any]:
        """What the linear part reads, and its loss."""
        terms = net.terms(
            batch[self.kind.input_key], batch.get("model:ngrams"), batch.get("model:features")
        )

        def loss(outputs: Tensor) -> Any:
            answered = {
                self.kind.input_key: net.in_units(outputs),
                self.kind.label: batch[self.kind.label],
            }
            found = Recipe.loss(self, nn.Identity(), answered)["loss"]
            return found.compute() if isinstance(found, Mean) else found

        return terms, loss

    def _solved(self, model: nn.Module, records: Records) -> "_LinearPart | None":
        net = self._head_of(model)
        if not (self.hparams.linear_penalty and net.linear and net.linear.share):
            return None
        batch = self._whole_batch(model, records)
        return _LinearPart(self, net, {k: one.to(net.bias.device) for k, one in batch.items()})

    def _renumbered(
        self, model: nn.Module, weights: dict[str, Any], old: DataInfo
    ) -> dict[str, Any] | None:
        before: Any = old.kind
        if type(before) is not type(self.kind) or before.input_names != self.kind.input_names:
            return None
        net = self._head_of(model)
        prefix = "" if net is model else "head."
        own = {
            name.removeprefix(prefix): one
            for name, one in weights.items()
            if name.startswith(prefix)
        }
        if before.categories.keys() != self.kind.categories.keys() or "heads" not in own:
            return None
        return weights | {
            prefix + k: one for k, one in renumbered(own, before, self.kind, net).items()
        }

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


@dataclass
class _LinearPart:
    recipe: TableRecipe
    net: Any
    batch: dict[str, Tensor]

    @property
    def weights(self) -> list[Tensor]:
        return [self.net.linear.dense, self.net.linear.looked_up, self.net.linear.bias]

    def slopes(self, gradients: Sequence[Tensor]) -> Tensor:
        problem = self.recipe._linear_problem(self.net, self.batch)
        return self.net.linear.slopes(*problem, self.recipe.hparams.linear_penalty, gradients)  # type: ignore[no-any-return]

    def leave_out(self, examples: Sequence[int]) -> None:
        hparams, rows = self.recipe.hparams, len(self.batch[self.recipe.kind.label])
        if kept := np.setdiff1d(np.arange(rows), examples).tolist():
            batch = {name: one[kept] for name, one in self.batch.items()}
            next(self.recipe.solve_linear(self.net, batch, [hparams.linear_penalty]))
            self.net.linear.take_share(hparams.linear_share)
