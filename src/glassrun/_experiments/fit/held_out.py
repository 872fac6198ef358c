"""What rows that a model never saw say of it: its scores, and the columns that matter."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from glassrun._core.metrics import Mean
from glassrun._data.kinds import KEYWORD
from glassrun._experiments.recipe import Recipe, recipe_task
from glassrun._serving.influence import Tensors, called, each_replaced, read_once
from glassrun._training.evaluation.evaluator import Evaluator
from glassrun.records import Records

_MOST_TRIED_ROWS, _FEWEST_TRIED_ROWS, _MOST_CELLS = 5000, 100, 200_000
_LEAST_RISE = 0.002


class Trial(NamedTuple):
    model: nn.Module
    inputs: Tensors
    labels: Tensor


def trial_of(task: Any, model: nn.Module, batch: Mapping[str, Any]) -> Trial:
    keywords = {k.removeprefix(KEYWORD): v for k, v in batch.items() if k.startswith(KEYWORD)}
    inputs = read_once(model, {"inputs": batch[task.kind.input_key], **keywords})
    return Trial(model, inputs, batch[task.kind.label].to(inputs["inputs"].device))


@dataclass(frozen=True)
class Trials:
    """A split, batch by batch, as often as it is asked for."""

    recipe: Recipe
    model: nn.Module
    records: Records

    def __iter__(self) -> Iterator[Trial]:
        batches = self.recipe.reader(self.records, False).once()
        return (trial_of(recipe_task(self.recipe), self.model, batch) for batch in batches)


def mean_of(loss: Any) -> Any:
    return loss.compute() if isinstance(loss, Mean) else loss


def loss_of(task: Any, outputs: Tensor, labels: Tensor) -> Any:
    return mean_of(task.score(outputs, labels, True)["loss"])


@dataclass(frozen=True)
class _Answered:
    trials: Iterable[Trial]

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((called(one.model, one.inputs), one.labels) for one in self.trials)


def scores_of(task: Any, trials: Iterable[Trial]) -> dict[str, Any]:
    return Evaluator(lambda _, pair: task.score(*pair, False), _Answered(trials)).run(nn.Identity())


def answers_of(trials: Iterable[Trial]) -> tuple[Tensor, Tensor]:
    """All the outputs, and the labels."""
    outputs, labels = zip(*_Answered(trials), strict=True)
    return torch.cat(outputs).cpu(), torch.cat(labels).cpu()


def importances(task: Any, trials: Iterable[Trial], examples: int) -> dict[str, float]:
    """By how much the loss rises when a column's values are shuffled. The largest come first."""
    wanted = min(
        _MOST_TRIED_ROWS, max(_FEWEST_TRIED_ROWS, _MOST_CELLS // len(task.kind.input_names))
    )
    random, rises, tried = torch.Generator().manual_seed(0), Counter[str](), 0
    for model, inputs, labels in trials:
        size = len(labels)
        for _ in range(min(5, max(1, wanted // examples))):
            rows, others = (
                torch.randperm(size, generator=random)[: max(2, size * wanted // examples)]
                for _ in range(2)
            )
            own, donors = ({k: v[some] for k, v in inputs.items()} for some in (rows, others))
            before = loss_of(task, called(model, own), labels[rows])
            for name, shuffled in each_replaced(task, own, donors):
                after = loss_of(task, called(model, shuffled), labels[rows])
                rises[name] += len(rows) * float(after - before)  # type: ignore[assignment]
            tried += len(rows)
    return {name: rise / tried for name, rise in rises.most_common() if rise > _LEAST_RISE * tried}
