"""Which examples of a mixture make up the batch of any step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from glassrun._data.readers.batching import FixedBatches, TokenBatches
from glassrun._data.readers.interleaving import Interleaving
from glassrun._data.readers.mixture import Layout, Stage, named
from glassrun._util.errors import GlassrunError
from glassrun._util.order import ExampleOrder, Indices, derive_seed

_POSITIONS_AT_ONCE, _STEPS_AT_ONCE = 65536, 1024


class MixedBatches:
    """The sources take turns, a row at a time or a batch at a time. Each has an order of its own.

    The stages of weights are all the state there is: where each source stands follows from them.
    """

    def __init__(
        self,
        mixture: Layout,
        order: ExampleOrder,
        batch_size: int,
        by_tokens: tuple[Indices, int, int | None] | None,
    ) -> None:
        self.mixture, self.order, self.batch_size = mixture, order, batch_size
        self._orders: list[ExampleOrder] = []
        self._plans: list[FixedBatches | TokenBatches] = []
        for name, span in zip(mixture.names, mixture.spans(), strict=True):
            # The first goes as it would alone, so that a run of one source can be given a second.
            seed = derive_seed("source", order.seed, name) if span.start else order.seed
            self._orders.append(own := replace(order, size=span.stop - span.start, seed=seed))
            if by_tokens:
                with named(name):
                    self._plans.append(TokenBatches(own, by_tokens[0][span], *by_tokens[1:], name))
            elif mixture.whole_batches:
                self._plans.append(FixedBatches(own, batch_size))
        self._turns_a_step = 1 if self._plans else batch_size
        self._at_once = _STEPS_AT_ONCE if self._plans else max(1, _POSITIONS_AT_ONCE // batch_size)
        # For each source, the examples and the turns of one epoch.
        self._sizes = np.array([one.size for one in self._plans or self._orders])
        self._turns = np.array([one.steps_per_epoch for one in self._plans] or self._sizes)
        self.steps_per_epoch: float = float(self._turns.sum()) / self._turns_a_step
        self._follow(mixture.stages)

    def _follow(self, stages: Sequence[Stage]) -> None:
        self._stages: list[Stage] = []
        turns: list[tuple[int, list[float]]] = []
        for after, weights in stages:
            # A weight is a share of the examples, and a batch of long ones holds fewer.
            scaled = (np.array(weights) * (self._turns / self._sizes)).tolist()
            total = math.fsum(scaled)
            shares = [one / total for one in scaled]
            if not turns or shares != turns[-1][1]:
                self._stages.append((after, weights))
                turns.append((after * self._turns_a_step, shares))
        self._interleaving = Interleaving(turns)
        self._worked_out: tuple[int, Indices, Indices] | None = None

    def at(self, step: int) -> tuple[Indices, Indices]:
        """The example numbers and epochs of a zero-based step's rows."""
        stretch, row = divmod(step, at_once := self._at_once)
        known = self._worked_out
        if known is None or known[0] != stretch:
            known = self._worked_out = (stretch, *self._work_out(stretch * at_once, at_once))
        if not self._plans:
            return known[1][row], known[2][row]
        source = known[1].item(row)
        examples, epochs = self._plans[source].at(known[2].item(row))
        return examples + self.mixture.firsts[source], epochs

    def _work_out(self, step: int, steps: int) -> tuple[Indices, Indices]:
        """Each row's example and epoch. For whole batches, each step's source and its turn."""
        first, count = step * self._turns_a_step, steps * self._turns_a_step
        which, when = np.empty(count, np.int64), np.empty(count, np.int64)
        for source, places, before in self._interleaving.between(first, first + count):
            turns = np.arange(before, before + len(places))
            if self._plans:
                which[places], when[places] = source, turns
            else:
                examples, when[places] = self._orders[source].at(turns)
                which[places] = examples + self.mixture.firsts[source]
        return which.reshape(steps, -1), when.reshape(steps, -1)

    def figures(self, after: int, last: int) -> dict[str, float]:
        """Each source's share of the steps from `after + 1` to `last`, and its epochs so far."""
        before, now = (self._interleaving.counts(n * self._turns_a_step) for n in (after, last))
        examples = (now - before) * self._sizes / self._turns
        figures = {"share": examples / examples.sum(), "epoch": now / self._turns}
        return {
            f"mixture_{what}/{name}": value
            for what, values in figures.items()
            for name, value in zip(self.mixture.names, values.tolist(), strict=True)
        }

    def state_after(self, number: int) -> dict[str, Any]:
        stages = [[after, weights] for after, weights in self._stages if after < number]
        return {"sources": list(self.mixture.names), "stages": stages}

    def go_on_after(self, number: int, state: Mapping[str, Any] | None) -> None:
        """The steps so far keep the weights that they had, and today's apply from here."""
        names, stages = self.mixture.names, self.mixture.stages
        state = state or {"sources": names[:1], "stages": [(0, [1.0])] if number else []}
        if tuple(state["sources"]) != names[: len(state["sources"])]:
            raise sources_changed(state["sources"], names)
        added = [0.0] * (len(names) - len(state["sources"]))
        past = [(after, [*weights, *added]) for after, weights in state["stages"]]
        present = next(weights for after, weights in reversed(stages) if after <= number)
        self._follow([*past, (number, present), *(one for one in stages if one[0] > number)])


def sources_changed(before: Sequence[str], now: Sequence[str]) -> GlassrunError:
    found = f"and is now given {', '.join(now)}" if now else "and is now given a single one"
    return GlassrunError(
        f"The run cannot resume: it has read the sources {', '.join(before)}, {found}. Examples "
        "are numbered through the sources, so keep them in that order, and add new ones at the "
        "end. To stop reading one, give it the weight 0."
    )
