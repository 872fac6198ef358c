"""Leaves out of training the examples and steps that a run's forks name."""

from collections.abc import Sequence
from typing import Any

from glassrun._core.batch import Batch
from glassrun._data.readers.feeds import Feed
from glassrun._runs.history import Fork
from glassrun._torch.distributed.processes import Processes


class SkippingFeed:
    """Every other example keeps its step, so that a fork can be compared with its parent."""

    def __init__(self, feed: Feed, forks: Sequence[Fork], processes: Processes) -> None:
        self._feed, self._processes = feed, processes
        self._steps = {step for fork in forks for step in fork.skip_steps}
        self._examples = [(f.after, set(f.skip_examples)) for f in forks if f.skip_examples]

    def batch(self, number: int) -> Batch | None:
        if (share := self._feed.batch(number)) is None:
            return None
        skipped = [examples for after, examples in self._examples if after < number]
        if skipped and share.examples is not None:
            numbered = enumerate(share.examples[: share.rows].tolist())
            dropped = [row for row, one in numbered if any(one in each for each in skipped)]
            share = share.without(dropped, self._processes.sum)
        return share._replace(skipped=True) if number in self._steps else share

    def __getattr__(self, name: str) -> Any:
        return getattr(self._feed, name)


def skipping(feed: Feed, forks: Sequence[Fork], processes: Processes) -> Feed:
    return SkippingFeed(feed, forks, processes) if forks else feed
