"""Which source stands at any position of a mixture, and how often it has stood there before.

The sources are the leaves of a Huffman tree of their shares. Each fork deals the positions that
reach it to its two sides, as evenly as rounding allows. A fork's rounding error reaches a leaf
scaled by the leaf's share of that fork, and in a Huffman tree the forks above a leaf grow at least
as the Fibonacci numbers do. So a count is off by less than 1.7, however many sources there are.

Stored runs resume by these functions, so their values never change; tests pin them.
"""

import bisect
import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from glassrun._util.order import Indices


class _Fork(NamedTuple):
    """Of its first `n` positions, `floor(n * share + lead)` go to the lighter side."""

    lighter: "_Fork | int"
    heavier: "_Fork | int"
    share: float
    lead: float


class Interleaving:
    """A stage is its first position and each source's share from there on. The first is at 0.

    No stage depends on those that follow it. Each makes up for the rounding of those before it.
    """

    def __init__(self, stages: Sequence[tuple[int, Sequence[float]]]) -> None:
        self._firsts = [first for first, _ in stages]
        self._trees: list[_Fork | int] = []
        self._counts: list[Indices] = []
        counts, owed = np.zeros(len(stages[0][1]), np.int64), np.zeros(len(stages[0][1]))
        for (first, shares), end in zip(stages, [*self._firsts[1:], self._firsts[-1]], strict=True):
            self._trees.append(_tree(shares, _payable(owed, shares)))
            self._counts.append(counts)
            dealt = _dealt(self._trees[-1], end - first, len(shares))
            counts, owed = counts + dealt, owed + (np.multiply(shares, end - first) - dealt)

    def counts(self, position: int) -> Indices:
        """How many of the positions before this one each source has."""
        stage = bisect.bisect_right(self._firsts, position) - 1
        before = self._counts[stage]
        return before + _dealt(self._trees[stage], position - self._firsts[stage], len(before))

    def between(self, first: int, end: int) -> Iterator[tuple[int, Indices, int]]:
        """Each source that stands in `first:end`, its places there, and its count before them."""
        found: dict[int, list[Indices]] = defaultdict(list)
        for stage in range(bisect.bisect_right(self._firsts, first) - 1, len(self._firsts)):
            start, stop = [*self._firsts[stage : stage + 2], end][:2]
            if start >= end:
                break
            places = np.arange(max(start, first), min(stop, end)) - first
            for source, own in _deal(self._trees[stage], places, max(0, first - start)):
                found[source].append(own)
        counts = self.counts(first).tolist()
        return ((source, np.concatenate(own), counts[source]) for source, own in found.items())


def _deal(tree: _Fork | int, places: Indices, before: int) -> Iterator[tuple[int, Indices]]:
    """Each source's part of `places`, which follow `before` other positions of their stage."""
    pending = [(tree, places, before)]
    while pending:
        node, places, before = pending.pop()
        if len(places) and isinstance(node, _Fork):
            reached = np.arange(before, before + len(places) + 1)
            dealt = np.minimum(reached, np.maximum(0, np.floor(reached * node.share + node.lead)))
            is_lighter, lighter = dealt[1:] > dealt[:-1], int(dealt[0])
            pending.append((node.lighter, places.compress(is_lighter), lighter))
            pending.append((node.heavier, places.compress(~is_lighter), before - lighter))
        elif len(places) and isinstance(node, int):
            yield node, places


def _payable(owed: NDArray[np.float64], shares: Sequence[float]) -> list[float]:
    """What the sources in use can settle among themselves. The others keep their debts."""
    debts = [debt if share else 0.0 for debt, share in zip(owed.tolist(), shares, strict=True)]
    behind, ahead = (math.fsum(max(0.0, sign * debt) for debt in debts) for sign in (1, -1))
    settled = min(behind, ahead)
    return [debt and debt * settled / (behind if debt > 0 else ahead) for debt in debts]


def _tree(shares: Sequence[float], owed: Sequence[float]) -> _Fork | int:
    # The least source below a node breaks ties, so that adding an unused source changes nothing.
    heap: list[tuple[float, int, float, _Fork | int]] = [
        (share, source, owed[source], source) for source, share in enumerate(shares) if share
    ]
    heapq.heapify(heap)
    while len(heap) > 1:
        light, one, its_debt, lighter = heapq.heappop(heap)
        heavy, other, others_debt, heavier = heapq.heappop(heap)
        share, debt = light / (light + heavy), its_debt + others_debt
        fork = _Fork(lighter, heavier, share, 0.5 + its_debt - share * debt)
        heapq.heappush(heap, (light + heavy, min(one, other), debt, fork))
    return heap[0][3]


def _dealt(tree: _Fork | int, positions: int, sources: int) -> Indices:
    counts, pending = np.zeros(sources, np.int64), [(tree, positions)]
    while pending:
        node, reached = pending.pop()
        if isinstance(node, _Fork):
            lighter = min(reached, max(0, math.floor(reached * node.share + node.lead)))
            pending += [(node.lighter, lighter), (node.heavier, reached - lighter)]
        else:
            counts[node] = reached
    return counts
