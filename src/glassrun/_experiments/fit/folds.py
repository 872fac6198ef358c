"""Cross-validation, which for few examples chooses the length of training and a linear part."""

import copy
import dataclasses
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glassrun._data.hold_out.sides import FOLDS
from glassrun._data.info import Dataset
from glassrun._experiments.fit.held_out import Trial, loss_of, mean_of, trial_of
from glassrun._experiments.recipe import Recipe, recipe_task
from glassrun._serving.influence import called
from glassrun._torch.devices import CPU
from glassrun._torch.seeding import globals_preserved, seed_globals
from glassrun._training.moving_average import MovingAverage
from glassrun._util.order import derive_seed
from glassrun.records import Records

_PENALTIES = [float(f"{10 ** (-half / 2):.1g}") for half in range(-1, 12)]
_SHARES = (0.5, 0.25, 0.75, 0.0, 1.0)
_PERIOD, _PATIENCE, _MOST_STEPS = 20, 8, 6000
_MOST_OUTPUTS, _FEWEST_ROWS = 200, 20


@dataclasses.dataclass(frozen=True)
class Choice:
    hparams: dict[str, Any]
    trials: list[Trial]
    """Each fold's rows, with a model that has those hparams and never saw them."""


def suits_folds(recipe: Any, dataset: Dataset) -> bool:
    hparams, data = recipe.hparams, dataset.info
    folds = data.hold_out.folds if data.hold_out else ""
    if len(folds) < _FEWEST_ROWS or not hasattr(recipe, "head_and_batch"):
        return False
    is_plain = hparams.schedule == "constant" and not (hparams.epochs or hparams.warmup_steps)
    outputs = math.prod(recipe.data.kind.output_shape(data.features))
    return (
        is_plain and getattr(hparams, "tuning", "frozen") == "frozen" and outputs <= _MOST_OUTPUTS
    )


def cross_validate(
    recipe: Any, dataset: Dataset, fixed: set[str], seconds: float | None = None
) -> Choice | None:
    """`fixed` names the hparams that are not to be chosen. None means that the time ran out."""
    assert dataset.info.hold_out is not None
    hparams, task = recipe.hparams, recipe_task(recipe)
    records = Records([*dataset.paths("train"), *dataset.paths("eval")], dataset.info.features)
    of_row = np.array([*map(int, dataset.info.hold_out.folds.ljust(len(records), "0"))])
    with globals_preserved():
        seed_globals(derive_seed("folds", hparams.seed), CPU)
        head, whole = recipe.head_and_batch(records)
        deadline = time.monotonic() + (seconds or math.inf)
        held = (torch.from_numpy(of_row == fold) for fold in range(FOLDS))
        folds = [_Fold(recipe, copy.deepcopy(head), whole, one) for one in held if one.any()]
        labels = torch.cat([fold.trial.labels for fold in folds])

        def pooled(outputs: list[Tensor]) -> float:
            loss = float(loss_of(task, torch.cat(outputs), labels))
            return math.inf if math.isnan(loss) else loss

        steps = _train_networks(folds, pooled, "train_steps" in fixed, deadline)
        if steps is None:
            return None
        networks = [fold.outputs() for fold in folds]
        tried = [hparams.linear_penalty] if "linear_penalty" in fixed else _PENALTIES
        penalty = _solve_linear_parts(folds, pooled, tried)
        pairs = [*zip(networks, (fold.outputs() for fold in folds), strict=True)]
    shares = [hparams.linear_share] if "linear_share" in fixed else _SHARES
    share = min(shares, key=lambda one: pooled([a.lerp(b, one) for a, b in pairs]))
    for fold in folds:
        fold.net.linear.take_share(share)
    chosen = {"train_steps": steps, "linear_share": share, "linear_penalty": penalty}
    return Choice(chosen, [fold.trial for fold in folds])


class _Fold:
    def __init__(self, recipe: Any, net: Any, whole: dict[str, Tensor], held: Tensor) -> None:
        self.recipe, self.net = recipe, net
        self.rows = {name: values[~held] for name, values in whole.items()}
        self.trial = trial_of(recipe_task(recipe), net, {k: v[held] for k, v in whole.items()})
        self._optimizers = Recipe.optimizer(recipe, net)
        self._average = MovingAverage(net, recipe.hparams.ema or 0.0)
        self._batches = self._shuffled(int((~held).sum()))

    def _shuffled(self, size: int) -> Iterator[dict[str, Tensor]]:
        order = itertools.chain.from_iterable(
            torch.randperm(size).tolist() for _ in itertools.count()
        )
        while rows := [*itertools.islice(order, self.recipe.hparams.batch_size)]:
            yield {name: values[rows] for name, values in self.rows.items()}

    def train(self, numbers: range) -> dict[str, Tensor]:
        """Take these steps, and return the averaged weights."""
        several = isinstance(self._optimizers, list)
        for number, batch in zip(numbers, self._batches, strict=False):
            mean_of(self.recipe.loss(self.net.train(), batch)["loss"]).backward()
            if clip := self.recipe.hparams.clip_norm:
                torch.nn.utils.clip_grad_norm_(self.net.parameters(), clip)
            for optimizer in self._optimizers if several else [self._optimizers]:
                optimizer.step()
                optimizer.zero_grad()
            self._average.update(number)
        with self._average.in_place():
            self.last_outputs = self.outputs()
            return {name: one.clone() for name, one in self.net.state_dict().items()}

    def outputs(self) -> Tensor:
        return called(self.net, self.trial.inputs)


def _train_networks(folds: list[_Fold], pooled: Any, is_fixed: bool, deadline: float) -> int | None:
    """All in step, until they stop getting better together. Each is left as it was at that best."""
    recipe = folds[0].recipe
    most = recipe.hparams.train_steps or _MOST_STEPS
    # The loss of classes that are told apart goes on falling for ever.
    slack = 5e-4 * hasattr(recipe.data.kind, "class_names")
    best, to_beat, waited, kept = math.inf, math.inf, 0, None
    for first in range(1, most + 1, _PERIOD):
        if time.monotonic() > deadline:
            return None
        numbers = range(first, min(first + _PERIOD, most + 1))
        weights = [fold.train(numbers) for fold in folds]
        loss = pooled([fold.last_outputs for fold in folds])
        if is_fixed or loss < best or kept is None:
            best, kept = loss, (numbers[-1], weights)
        to_beat, waited = (0.998 * loss - slack, 0) if loss < to_beat else (to_beat, waited + 1)
        if waited == _PATIENCE and not is_fixed:
            break
    assert kept is not None
    for fold, own in zip(folds, kept[1], strict=True):
        fold.net.load_state_dict(own)
    return kept[0]


def _solve_linear_parts(folds: list[_Fold], pooled: Any, penalties: list[float]) -> float:
    """From the strongest penalty down, until two in a row are worse. Each is left with the best."""
    paths = [fold.recipe.solve_linear(fold.net, fold.rows, penalties) for fold in folds]
    tried = []
    for penalty, *_ in zip(*paths, strict=True):
        parts = [copy.deepcopy(fold.net.linear) for fold in folds]
        tried.append((pooled([fold.outputs() for fold in folds]), penalty, parts))
        best = min(tried, key=lambda one: one[0])
        if len(tried) > 2 and best is tried[-3]:
            break
    for fold, part in zip(folds, best[2], strict=True):
        fold.net.linear = part
    return float(best[1])
