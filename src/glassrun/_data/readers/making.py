"""Makes the batch of one step from its example numbers, in whichever thread or process."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassrun._data.readers.matching import row_order
from glassrun._data.readers.mixture import layout_of
from glassrun._data.readers.padding import repadded, varying_features
from glassrun._data.readers.reseeding import OwnGenerators
from glassrun._torch.devices import CPU
from glassrun._torch.distributed.processes import Processes
from glassrun._torch.nested import (
    Padding,
    as_tensor,
    map_leaves,
)
from glassrun._torch.seeding import globals_preserved, seed_globals
from glassrun._util.order import Indices, derive_seed

_SURVEY_SECONDS = 0.25
Job = tuple[int, Indices, Indices]  # A step, and its rows' example numbers and epochs.


def in_order(values: Indices, order: Indices | None) -> Indices:
    return np.full_like(values, -1) if order is None else values[order]


def rows_or_stand_ins(processes: Processes, total_rows: int) -> tuple[slice, int]:
    """The rows that a process runs, and how many of them count."""
    part = processes.part_of(total_rows)
    rows = part.stop - part.start
    return (part if rows else slice(0, 2)), rows


@dataclass(frozen=True)
class BatchMaker:
    source: Any
    map: Callable[[Any, np.random.Generator], Any] | None
    collate: Callable[[list[Any]], Any] | None  # None for a source that reads whole batches
    may_reorder: bool
    padding: Padding
    seed: int
    group: Processes
    generators: OwnGenerators
    is_seeded: bool

    def __call__(self, job: Job) -> tuple[Job, Any]:
        if not self.is_seeded:
            return job, self._as_tensors(self.source.batch(self.own_rows(job)[0]))
        with globals_preserved():
            return job, self.generators.run(self._seeded_batch, job)

    def several(self, jobs: list[Job]) -> list[tuple[Job, Any]]:
        layout = layout_of(self.source)
        assert layout
        batches = layout.batches([self.own_rows(job)[0] for job in jobs])
        return [(job, repadded(one, self.padding)) for job, one in zip(jobs, batches, strict=True)]

    def read_ahead(self, jobs: list[Job]) -> None:
        numbers = np.concatenate([self.own_rows(job)[0] for job in jobs])
        with suppress(IndexError):  # A wrapper may pass the call on to records numbered otherwise.
            (layout_of(self.source) or self.source).read_ahead(numbers)

    def row_order(self, job: Job, batch: Any) -> Indices | None:
        def match() -> Indices | None:
            assert self.collate
            items = list(map(self._example, *(one.tolist() for one in self.own_rows(job))))
            return row_order(batch, len(items), items, self.collate)

        with globals_preserved():
            return self.generators.run(match)

    def varying_features(self, rows: Indices) -> set[str]:
        def example_if_readable(number: int) -> Any:
            try:
                return self._example(number, 0)
            except Exception:  # The error belongs to the step that reads this example.
                return None

        def survey() -> set[str]:
            return varying_features(map(example_if_readable, rows.tolist()), _SURVEY_SECONDS)

        with globals_preserved():
            return self.generators.run(survey)

    def _seeded_batch(self, job: Job) -> Any:
        examples, epochs = self.own_rows(job)
        if not self.collate:
            self.generators.seed(derive_seed("batch", self.seed, job[0], self.group.rank))
            return self._as_tensors(self.source.batch(examples))
        batch = self.collate(list(map(self._example, examples.tolist(), epochs.tolist())))
        if (layout := layout_of(self.source)) and layout.key and isinstance(batch, Mapping):
            sources = layout.sources_of(examples)
            if self.may_reorder and np.ptp(sources):
                sources = in_order(sources, self.row_order(job, batch))
            batch = layout.labelled(batch, sources)
        return map_leaves(as_tensor, batch)

    def own_rows(self, job: Job) -> tuple[Indices, Indices]:
        _, examples, epochs = job
        if self.group.size == 1:
            return examples, epochs
        part, _ = rows_or_stand_ins(self.group, len(examples))
        return examples[part], epochs[part]

    def _example(self, number: int, epoch: int) -> Any:
        seed = derive_seed("example", self.seed, epoch, number)
        seed_globals(seed, CPU)
        self.generators.seed(seed)
        example = self.source[number]
        return self.map(example, np.random.default_rng(seed)) if self.map else example

    def _as_tensors(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        return repadded({name: as_tensor(one) for name, one in batch.items()}, self.padding)
