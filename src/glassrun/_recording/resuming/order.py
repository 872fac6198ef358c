"""The order of the data after a resume, where no later step was recorded to compare it with."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from glassrun._recording.watcher import Step
from glassrun._runs.recorded import Recorded, plain_keys

_BEYOND_CHANCE = 8  # Examples
_REMEMBERED_STEPS = 50
_SHUFFLING = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def examples_of(step: Step) -> list[int] | None:
    keys = [plain_keys(one.keys) for one in step.fetches]
    lists = [one if isinstance(one, list | range) else [one] for one in keys]
    numbers = [number for one in lists for number in one]
    return numbers if numbers and all(isinstance(n, int | np.integer) for n in numbers) else None


def sampler_of(step: Step) -> Any:
    sampler: Any = step.fetches[-1].run.loader()
    while inner := [
        one
        for name in ("batch_sampler", "sampler")
        if (one := getattr(sampler, name, None)) is not None
    ]:
        sampler = inner[0]
    return sampler


class Order:
    def __init__(self, past: Recorded, saved_at: int) -> None:
        self._saved_at, data = saved_at, past.marks["data"]
        self._first_data, self._repeated = float(data[1]), 0
        self._opening = [past.examples(n) for n in range(1, min(saved_at, _BEYOND_CHANCE) + 1)]
        returns = np.flatnonzero(data[2 : saved_at + 1] == data[1])
        self._period = int(returns[0]) + 1 if len(returns) else None

        draws = past.draws(saved_at)
        self._position = draws[-1].position if draws else 0
        began = max(1, saved_at - self._position // max(1, len(draws)))
        self._reshuffles = past.examples(began) != past.examples(1) if began > 1 else None
        steps = range(began, min(saved_at, began + _REMEMBERED_STEPS) + 1)
        self._seen = {number for n in steps for number in past.examples(n) or ()}
        self._pass: int | None = None  # The first after the resume, while it may be starting over
        self._came_again = False

    @property
    def is_undecided(self) -> bool:
        return self._pass is not None

    def fault_in(self, step: Step) -> str | None:
        """Call it for each step in turn."""
        examples = examples_of(step)
        if self._repeats_the_opening(step, examples):
            return f"step {self._saved_at + 1} took the same batch as step 1"
        if self._starts_its_epoch_over(step, examples):
            return f"the epoch that was {self._position + 1} batches in has started over"
        return None

    def _repeats_the_opening(self, step: Step, examples: list[int] | None) -> bool:
        count = step.number - self._saved_at
        if not examples:
            if count > 1 or not self._period or isinstance(step.data, Tensor):
                return False
            return step.data == self._first_data and self._saved_at % self._period > 0
        if count > len(self._opening) or examples != self._opening[count - 1]:
            self._opening = []
            return False
        self._repeated += len(examples)
        if self._repeated < _BEYOND_CHANCE:
            return False
        if self._reshuffles is None:
            return isinstance(sampler_of(step), _SHUFFLING)
        return self._reshuffles

    def _starts_its_epoch_over(self, step: Step, examples: list[int] | None) -> bool:
        """Only a pass that goes further than the old one shows that the old one had not ended."""
        fetch = step.fetches[-1] if examples else None
        if fetch and step.number == self._saved_at + 1 and _gives_each_once(sampler_of(step)):
            self._pass = fetch.run.number
        if not (fetch and examples and fetch.run.number == self._pass):
            self._pass = None
            return False
        if fetch.position <= self._position:
            # A `DistributedSampler` fills its last batch with examples from the first.
            is_last = fetch.position + 1 >= len(fetch.run.loader() or ())
            self._came_again |= not (is_last or self._seen.isdisjoint(examples))
            return False
        self._pass = None
        return self._came_again


def _gives_each_once(sampler: Any) -> bool:
    if isinstance(sampler, RandomSampler):
        return not sampler.replacement and len(sampler) <= len(sampler.data_source)
    return isinstance(sampler, SequentialSampler | DistributedSampler)
