"""Leaves out of training the examples and steps that a run's forks name."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from glassrun._data.readers.feeds import Feed
from glassrun._data.readers.reader import Share
from glassrun._runs.history import Fork
from glassrun._torch.distributed.processes import Processes
from glassrun._torch.nested import slice_rows


def without_rows(share: Share, dropped: Sequence[int], processes: Processes) -> Share:
    """The other rows make the batch. A step that is left with none is passed over."""
    kept = np.delete(np.arange(share.rows), np.asarray(dropped, int))
    total = processes.sum(len(kept))
    if not total:
        return share._replace(passed_over=True)
    if not dropped:
        return share._replace(total_rows=total)
    batch = slice_rows(share.batch, share.rows, kept.tolist() or slice(0, 2))
    examples = None if share.examples is None else share.examples[kept]
    return share._replace(batch=batch, rows=len(kept), total_rows=total, examples=examples)


class SkippingFeed:
    """Every other example keeps its step, so that a fork can be compared with its parent."""

    def __init__(self, feed: Feed, forks: Sequence[Fork], processes: Processes) -> None:
        self._feed, self._processes = feed, processes
        self._steps = {step for fork in forks for step in fork.skip_steps}
        self._examples = [(f.after, set(f.skip_examples)) for f in forks if f.skip_examples]

    def share(self, number: int) -> Share | None:
        if (share := self._feed.share(number)) is None:
            return None
        skipped = [examples for after, examples in self._examples if after < number]
        if skipped and share.examples is not None:
            numbered = enumerate(share.examples[: share.rows].tolist())
            dropped = [row for row, one in numbered if any(one in each for each in skipped)]
            share = without_rows(share, dropped, self._processes)
        return share._replace(passed_over=True) if number in self._steps else share

    def __getattr__(self, name: str) -> Any:
        return getattr(self._feed, name)


def skipping(feed: Feed, forks: Sequence[Fork], processes: Processes) -> Feed:
    return SkippingFeed(feed, forks, processes) if forks else feed
