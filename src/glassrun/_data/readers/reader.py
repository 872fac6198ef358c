"""Turns a data source into batches of tensors, in an order that the seed and step decide."""

import functools
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Container, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from glassrun._core.batch import Batch
from glassrun._core.generators import generators_in
from glassrun._data.readers import prefetch
from glassrun._data.readers.batching import FixedBatches, TokenBatches, once_by_rows, once_by_tokens
from glassrun._data.readers.columns import Columns
from glassrun._data.readers.mixing import MixedBatches
from glassrun._data.readers.mixture import Mixture
from glassrun._data.readers.padding import check_padded_names, repadded, varying_features
from glassrun._data.readers.reseeding import OwnGenerators
from glassrun._data.readers.sending import on_device
from glassrun._data.readers.sources import as_source, identity_of, lengths_of, reads_batches
from glassrun._torch.devices import CPU
from glassrun._torch.distributed.processes import ALONE, Processes
from glassrun._torch.nested import (
    Padding,
    as_tensor,
    cloned,
    collate_examples,
    map_leaves,
    slice_rows,
)
from glassrun._torch.seeding import globals_preserved, seed_globals
from glassrun._util.errors import GlassrunError
from glassrun._util.order import ExampleOrder, Indices, derive_seed, permute
from glassrun._util.settings import check_fields

_HASHED_BYTES = 16 << 20
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 2048, 1 << 20
_SURVEYED_ROWS, _SURVEY_SECONDS = 4096, 0.25
Plan = FixedBatches | TokenBatches | MixedBatches


@dataclass(frozen=True)
class BatchContext:
    """What a `transform` may depend on: a CPU generator seeded for this step, and its [rows]."""

    generator: torch.Generator
    examples: Tensor
    epochs: Tensor


def rows_or_stand_ins(processes: Processes, total_rows: int) -> tuple[slice, int]:
    """The rows that a process runs, and how many of them count."""
    part = processes.part_of(total_rows)
    rows = part.stop - part.start
    return (part if rows else slice(0, 2)), rows


@dataclass(eq=False)
class InputReader:
    """Batches from `Records`, a dict of arrays, any indexable dataset, or a `Mixture` of those.

        reader = InputReader(records, batch_size=64)
        for batch in itertools.islice(reader, 1000): ...   # endless, shuffled each epoch
        for batch in reader.once(): ...                    # each example once

    Sizes are global, across all processes. `map(example, rng)` runs on each example, in `workers`
    processes; `collate(examples)` joins them; `transform(batch, context)` runs on the whole batch,
    on the device. A feature that varies in length is filled up with `padding_value`, which is a
    number or a dict of them by feature. Without a `seed` the reader takes the trainer's.
    """

    source: Any = field(repr=False)
    _: KW_ONLY
    batch_size: PositiveInt | None = None
    batch_tokens: PositiveInt | None = None
    map: Callable[[Any, np.random.Generator], Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    transform: Callable[[Any, BatchContext], Any] | None = None
    padding_value: float | Mapping[str | int, float] = 0
    max_length: PositiveInt | None = None
    shuffle: bool = True
    shuffle_block: PositiveInt | None = None
    seed: int | None = None
    workers: NonNegativeInt | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        if (self.batch_size is None) == (self.batch_tokens is None):
            raise GlassrunError("InputReader takes either batch_size or batch_tokens.")
        if self.max_length and not self.batch_tokens:
            raise GlassrunError("max_length applies to batch_tokens, not to batch_size.")
        if self.collate and self.padding_value:
            raise GlassrunError("padding_value applies to the default collation, not to `collate`.")
        self._source: Any = as_source(self.source)
        if self._source is None:
            raise GlassrunError(
                "InputReader needs a source with a length and indexing, and got a "
                f"{type(self.source).__name__}. Give a plain iterable straight to the Trainer."
            )
        if len(self._source) == 0:
            raise GlassrunError("The source of this InputReader holds no examples.")
        self._by_example = bool(self.map or self.collate) or not reads_batches(self._source)
        self._mixture = self.source if isinstance(self.source, Mixture) else None
        if self._mixture and not (self.map or self.collate):  # Either may make them alike.
            self._mixture._check_features()

    def __iter__(self) -> Iterator[Any]:
        return self.batches()

    def batches(self, *, start: int = 0) -> Iterator[Any]:
        """The endless batches of training, from the zero-based step `start`."""
        return (batch.data for batch in self._batches_from(self._plan(0), start, ALONE, CPU))

    def once(self) -> Iterator[Any]:
        """Batches that hold each example exactly once."""
        return (batch.data for batch in self._batches_once(ALONE, CPU))

    def _plan(self, default_seed: int) -> Plan:
        seed = default_seed if self.seed is None else self.seed
        order = ExampleOrder(len(self._source), seed, self.shuffle, self.shuffle_block)
        tokens = (self._lengths, self.batch_tokens, self.max_length) if self.batch_tokens else None
        if self._mixture:
            return MixedBatches(self._mixture, order, self.batch_size or 1, tokens)
        if tokens:
            return TokenBatches(order, *tokens)
        return FixedBatches(order, self.batch_size or 1)

    def _steps_per_epoch(self) -> float:
        with warnings.catch_warnings(action="ignore"):  # Training itself reports what is left out.
            return self._plan(0).steps_per_epoch

    def _batches_from(
        self, plan: Plan, start: int, group: Processes, device: torch.device
    ) -> Generator[Batch]:
        jobs = ((step, *plan.at(step)) for step in itertools.count(start))
        return self._deliver(jobs, plan.order.seed, group, device)

    def _batches_once(self, group: Processes, device: torch.device) -> Generator[Batch]:
        spans = [slice(0, len(self._source))]
        if self._mixture and (self._mixture._whole_batches or self.batch_tokens):
            spans = self._mixture._spans()
        if self.batch_tokens:
            batches = once_by_tokens(spans, self._lengths, self.batch_tokens)
        else:
            batches = once_by_rows(spans, self.batch_size or 1)
        jobs = ((step, rows, np.zeros_like(rows)) for step, rows in enumerate(batches))
        return self._deliver(jobs, self.seed or 0, group, device)

    def _deliver(
        self,
        jobs: Iterator["_Job"],
        seed: int,
        group: Processes,
        device: torch.device,
        *,
        ahead: bool = True,
    ) -> Generator[Batch]:
        # A transform sees the global batch, so that its result is the same on any processes.
        loading_group = ALONE if self.transform else Processes(group.rank, group.size)
        load = self._loader(seed, loading_group, self._varying)
        if ahead and self._workers:
            results = prefetch.in_processes(load, jobs, self._workers)
        elif ahead and (steps := self._steps_at_once()) > 1:
            results = prefetch.in_groups(load.several, jobs, steps)
        elif load.is_seeded or isinstance(self._source, Columns) or not ahead:
            results = (load(job) for job in jobs)
        else:
            results = prefetch.in_threads(load, jobs)
        if device is not CPU:
            results = on_device(results, device)
        generators = OwnGenerators(transform=self.transform)

        def transformed(job: _Job, batch: Any, is_first: bool) -> Any:
            generators.seed(own_seed := derive_seed("transform", seed, job[0]))
            generator = torch.Generator().manual_seed(own_seed)
            context = BatchContext(generator, torch.tensor(job[1]), torch.tensor(job[2]))
            # The first may be run twice, and may work in place.
            return self.transform and self.transform(cloned(batch) if is_first else batch, context)

        with closing(results):
            for count, (job, batch) in enumerate(results):
                if not (count or self._mixture):
                    check_padded_names(batch, self.padding_value)
                if self.transform:
                    batch = generators.run(transformed, job, batch, not count)
                rows = total_rows = len(examples := job[1])
                if group.size > 1:
                    part, rows = rows_or_stand_ins(group, total_rows)
                    batch = slice_rows(batch, total_rows, part) if self.transform else batch
                    examples = examples[part]
                yield Batch(batch, rows, total_rows, examples)

    def _loader(self, seed: int, group: Processes, varying: Container[str | int]) -> "_Loader":
        source, padding = self._source, self.padding_value
        collate = self.collate or functools.partial(
            collate_examples, varying=varying, padding=padding
        )
        generators = OwnGenerators(source=source, map=self.map, collate=self.collate)
        is_seeded = self._by_example or bool(generators_in({"source": source}))
        joining = collate if self._by_example else None
        return _Loader(source, self.map, joining, padding, seed, group, generators, is_seeded)

    @property
    def _workers(self) -> int:
        # Where workers are spawned, `map` must be picklable, so there they wait to be asked for.
        by_default = prefetch.spare_cores() if self.map and sys.platform == "linux" else 0
        return by_default if self.workers is None else self.workers

    @functools.cached_property
    def _varying(self) -> set[str | int]:
        """The features that have their `_length` in every batch, whichever rows it holds."""
        named = set(self.padding_value) if isinstance(self.padding_value, Mapping) else set()
        if self.collate or not self._by_example:
            return named
        if isinstance(self._source, list | tuple) and not self.map:
            return named | varying_features(self._source, math.inf)
        size, survey = len(self._source), self._loader(0, ALONE, ()).varying_features
        rows = iter([permute(0, size, np.arange(min(size, _SURVEYED_ROWS)))])
        return named.union(
            *(prefetch.in_processes(survey, rows, 1) if self._workers else map(survey, rows))
        )

    def _steps_at_once(self) -> int:
        """Each source of a mixture gives few rows of a batch, and every read has a fixed cost."""
        if self._by_example or not (self._mixture and self.batch_size):
            return 1
        row_bytes = self._mixture._row_bytes() or _BYTES_AT_ONCE
        return min(_ROWS_AT_ONCE, _BYTES_AT_ONCE // row_bytes) // self.batch_size

    @functools.cached_property
    def _lengths(self) -> Indices:
        return self._mixture._lengths() if self._mixture else lengths_of(self._source)

    def _settings(self) -> dict[str, Any]:
        """What must stay the same for a run to resume."""
        names = ("batch_size", "batch_tokens", "max_length", "shuffle", "shuffle_block", "seed")
        settings = {name: getattr(self, name) for name in names}
        settings["padding_value"] = str(self.padding_value)
        if not self._mixture:
            return settings | identity_of(self._source, _HASHED_BYTES)
        # The run may have begun with the first source alone.
        first = identity_of(self._mixture._sources[0], _HASHED_BYTES)
        return settings | first | self._mixture._identities()


_Job = tuple[int, Indices, Indices]  # A step, and its rows' example numbers and epochs.


@dataclass(frozen=True)
class _Loader:
    source: Any
    map: Callable[[Any, np.random.Generator], Any] | None
    collate: Callable[[list[Any]], Any] | None  # None for a source that reads whole batches
    padding: Padding
    seed: int
    group: Processes
    generators: OwnGenerators
    is_seeded: bool

    def __call__(self, job: _Job) -> tuple[_Job, Any]:
        if not self.is_seeded:
            return job, self._as_tensors(self.source.batch(self._own_rows(job)[0]))
        with globals_preserved():
            return self.generators.run(self._seeded_batch, job)

    def several(self, jobs: list[_Job]) -> list[tuple[_Job, Any]]:
        batches = self.source._batches([self._own_rows(job)[0] for job in jobs])
        return list(zip(jobs, map(self._as_tensors, batches), strict=True))

    def varying_features(self, rows: Indices) -> set[str]:
        def survey() -> set[str]:
            examples = (self._example(number, 0) for number in rows.tolist())
            return varying_features(examples, _SURVEY_SECONDS)

        with globals_preserved():
            return self.generators.run(survey)

    def _seeded_batch(self, job: _Job) -> tuple[_Job, Any]:
        examples, epochs = self._own_rows(job)
        if not self.collate:
            self.generators.seed(derive_seed("batch", self.seed, job[0], self.group.rank))
            return job, self._as_tensors(self.source.batch(examples))
        items = list(map(self._example, examples.tolist(), epochs.tolist()))
        given = items.copy()
        batch = self.collate(items)
        before, after = list(map(id, given)), list(map(id, items))
        if after != before and sorted(after) == sorted(before):  # It sorted its list in place.
            order = np.argsort(before)[np.argsort(np.argsort(after))]
            job = job[0], job[1].copy(), job[2].copy()
            for column in self._own_rows(job):
                column[:] = column[order]
            examples = examples[order]
        if isinstance(self.source, Mixture):
            batch = self.source._labelled(batch, examples)
        return job, map_leaves(as_tensor, batch)

    def _own_rows(self, job: _Job) -> tuple[Indices, Indices]:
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
