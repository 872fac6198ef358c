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

from glassrun._recording.resuming.memory import Save
from glassrun._recording.watcher import Step
from glassrun._runs.recorded import Recorded, plain_keys
from glassrun._torch.private import loops

_BEYOND_CHANCE = 8  # Examples
_REMEMBERED_STEPS = 50
_SHUFFLING = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def examples_of(step: Step) -> list[int] | None:
    keys = [plain_keys(one.keys) for one in step.fetches]
    lists = [one if isinstance(one, list | range) else [one] for one in keys]
    numbers = [number for one in lists for number in one]
    return numbers if numbers and all(isinstance(n, int | np.integer) for n in numbers) else None


def is_within_an_epoch(step: Step) -> bool:
    """Whether a further step is left in a pass that gives each example once."""
    sampler = _sampler_of(step)
    if isinstance(sampler, RandomSampler):
        if sampler.replacement or len(sampler) > len(sampler.data_source):
            return False
    elif not isinstance(sampler, SequentialSampler | DistributedSampler):
        return False
    fetch = step.fetches[-1]
    batches = loops.index_sampler(fetch.run.iterator())
    return not fetch.run.has_ended and fetch.position + len(step.fetches) < len(batches)


def _sampler_of(step: Step) -> Any:
    if not step.fetches or (iterator := step.fetches[-1].run.iterator()) is None:
        return None
    sampler = loops.index_sampler(iterator)
    for name in ("batch_sampler", "batch_sampler", "sampler"):  # Accelerate wraps up to twice.
        sampler = getattr(sampler, name, sampler)
    return sampler


class Order:
    def __init__(self, past: Recorded, save: Save) -> None:
        self._saved_at = saved_at = save.step
        data = past.marks["data"]
        self._first_data, self._repeated = float(data[1]), 0
        self._opening = [past.examples(n) for n in range(1, min(saved_at, _BEYOND_CHANCE) + 1)]
        returns = np.flatnonzero(data[2 : saved_at + 1] == data[1])
        self._period = int(returns[0]) + 1 if len(returns) else None

        draws = past.draws(saved_at)
        self._position = draws[-1].position if draws else 0
        began = max(1, saved_at - self._position // max(1, len(draws)))
        # After an earlier resume, a pass may have begun in the middle of its epoch.
        is_whole = not save.attempt_after or began > save.attempt_after + 1
        self._reshuffles = None
        if began > 1 and is_whole:
            self._reshuffles = past.examples(began) != past.examples(1)
        steps = range(began, min(saved_at, began + _REMEMBERED_STEPS) + 1)
        self._seen = {number for n in steps for number in past.examples(n) or ()}
        self.is_undecided = save.is_within_an_epoch and is_whole
        self._furthest = max((one.position for one in past.draws(began - 1)), default=0)
        self._passes: set[int] = set()  # Since the resume
        self._came_again = False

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
            return isinstance(_sampler_of(step), _SHUFFLING)
        return self._reshuffles

    def _starts_its_epoch_over(self, step: Step, examples: list[int] | None) -> bool:
        """A script may cut each epoch short, unless some other pass has gone further."""
        if not (self.is_undecided and examples):
            self.is_undecided = False
            return False
        fetch = step.fetches[-1]
        self._passes.add(fetch.run.number)
        self._furthest = max(self._furthest, fetch.position)
        is_early = len(self._passes) == 1 and fetch.position <= self._position
        # A `DistributedSampler` fills its last batch with examples from the first.
        if is_early and is_within_an_epoch(step):
            self._came_again |= not self._seen.isdisjoint(examples)
        has_started_over = self._came_again and self._furthest > self._position
        may_yet = is_early or (self._came_again and len(self._passes) < 3)
        self.is_undecided = may_yet and not has_started_over
        return has_started_over
