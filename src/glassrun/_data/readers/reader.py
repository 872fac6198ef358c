"""Turns a data source into batches of tensors, in an order that the seed and step decide."""

import functools
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Container, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor
from torch.utils.data import default_collate

from glassrun._core.batch import Batch
from glassrun._core.generators import generators_in
from glassrun._data.readers import prefetch
from glassrun._data.readers.batching import FixedBatches, TokenBatches, once_by_rows, once_by_tokens
from glassrun._data.readers.columns import Columns
from glassrun._data.readers.making import BatchMaker, Job, in_order, rows_or_stand_ins
from glassrun._data.readers.mixing import MixedBatches
from glassrun._data.readers.mixture import layout_of
from glassrun._data.readers.padding import check_padded_names, varying_features
from glassrun._data.readers.reseeding import OwnGenerators
from glassrun._data.readers.sending import on_device
from glassrun._data.readers.sources import (
    as_source,
    identity_of,
    lengths_of,
    reads_ahead,
    reads_batches,
)
from glassrun._torch.devices import CPU
from glassrun._torch.distributed.processes import ALONE, Processes
from glassrun._torch.nested import (
    cloned,
    collate_examples,
)
from glassrun._util.errors import GlassrunError
from glassrun._util.order import ExampleOrder, Indices, derive_seed, permute
from glassrun._util.settings import check_fields
from glassrun.records._ahead import announced

_HASHED_BYTES = 16 << 20
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 4096, 1 << 20
_SURVEYED_ROWS = 4096
Plan = FixedBatches | TokenBatches | MixedBatches
_Order = Callable[[], Indices | None]


@dataclass(frozen=True)
class BatchContext:
    """What a `transform` may depend on: a CPU generator seeded for this step, and its [rows]."""

    generator: torch.Generator
    examples: Tensor
    epochs: Tensor


class _MatchedContext(BatchContext):
    """After a `collate`, the rows are matched to their examples only if the transform asks."""

    def __init__(self, generator: torch.Generator, job: Job, order: _Order) -> None:
        vars(self).update(generator=generator, _job=job, _order=order)

    def __getattr__(self, name: str) -> Tensor:
        if name not in ("examples", "epochs"):
            raise AttributeError(name)
        own = vars(self)
        return torch.tensor(in_order(own["_job"][1 if name == "examples" else 2], own["_order"]()))


def part_for(group: Processes, whole: Batch) -> Batch:
    return whole.part(*rows_or_stand_ins(group, whole.rows)) if group.size > 1 else whole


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
        if (source := as_source(self.source)) is None:
            raise GlassrunError(
                "InputReader needs a source with a length and indexing, and got a "
                f"{type(self.source).__name__}. Give a plain iterable straight to the Trainer."
            )
        if len(source) == 0:
            raise GlassrunError("The source of this InputReader holds no examples.")
        self._reading = Reading(self, source)
        layout = self._reading.layout
        if layout and layout.whole is None and not (self.map or self.collate):
            layout.check_features()  # Either function may make them alike.

    def __copy__(self) -> "InputReader":
        return replace(self)

    def __iter__(self) -> Iterator[Any]:
        return self.batches()

    def batches(self, *, start: int = 0) -> Iterator[Any]:
        """The endless batches of training, from the zero-based step `start`."""
        batches = self._reading.batches_from(self._reading.plan(0), start, ALONE, CPU)
        return (batch.data for batch in batches)

    def once(self) -> Iterator[Any]:
        """Batches that hold each example exactly once."""
        return (batch.data for batch in self._reading.once(ALONE, CPU))


def reading_of(reader: InputReader) -> "Reading":
    return reader._reading


class Reading:
    """The work behind an InputReader, for training, evaluation and the debugging tools."""

    def __init__(self, reader: InputReader, source: Any) -> None:
        self.reader, self.source, self.layout = reader, source, layout_of(source)
        self.by_example = bool(reader.map or reader.collate) or not reads_batches(source)

    def plan(self, default_seed: int) -> Plan:
        seed = default_seed if self.reader.seed is None else self.reader.seed
        order = ExampleOrder(len(self.source), seed, self.reader.shuffle, self.reader.shuffle_block)
        tokens = (
            (self._lengths, self.reader.batch_tokens, self.reader.max_length)
            if self.reader.batch_tokens
            else None
        )
        if self.layout:
            return MixedBatches(self.layout, order, self.reader.batch_size or 1, tokens)
        if tokens:
            return TokenBatches(order, *tokens)
        return FixedBatches(order, self.reader.batch_size or 1)

    def steps_per_epoch(self) -> float:
        with warnings.catch_warnings(action="ignore"):  # Training itself reports what is left out.
            return self.plan(0).steps_per_epoch

    def batches_from(
        self, plan: Plan, start: int, group: Processes, device: torch.device
    ) -> Generator[Batch]:
        jobs = ((step, *plan.at(step)) for step in itertools.count(start))
        return self.deliver(jobs, plan.order.seed, group, device, shuffled=plan.order.shuffle)

    def once(self, group: Processes, device: torch.device) -> Generator[Batch]:
        spans = [slice(0, len(self.source))]
        if self.layout and (self.layout.whole_batches or self.reader.batch_tokens):
            spans = self.layout.spans()
        if self.reader.batch_tokens:
            batches = once_by_tokens(spans, self._lengths, self.reader.batch_tokens)
        else:
            batches = once_by_rows(spans, self.reader.batch_size or 1)
        jobs = ((step, rows, np.zeros_like(rows)) for step, rows in enumerate(batches))
        return self.deliver(jobs, self.reader.seed or 0, group, device)

    def alone(self, examples: list[int], device: torch.device) -> Generator[Batch]:
        """Each of these as a batch of one row."""
        jobs = ((0, np.array([number]), np.zeros(1, np.int64)) for number in examples)
        return self.deliver(jobs, self.reader.seed or 0, ALONE, device)

    def deliver(
        self,
        jobs: Iterator[Job],
        seed: int,
        group: Processes,
        device: torch.device,
        *,
        ahead: bool = True,
        shuffled: bool = False,
    ) -> Generator[Batch]:
        # A transform sees the global batch, so that its result is the same on any processes.
        transform = self.reader.transform
        loading_group = ALONE if transform else Processes(group.rank, group.size)
        load = self._maker(seed, loading_group, self._varying)
        if (self.layout.reads_ahead() if self.layout else reads_ahead(self.source)) and shuffled:
            rows = math.ceil((self.reader.batch_size or 1) / loading_group.size)
            jobs = announced(jobs, rows, load.read_ahead)
        if ahead and self._workers:
            results = prefetch.in_processes(load, jobs, self._workers)
        elif ahead and (steps := self._steps_at_once()) > 1:
            results = prefetch.in_groups(load.several, jobs, steps)
        elif load.is_seeded or isinstance(self.source, Columns) or not ahead:
            results = (load(job) for job in jobs)
        else:
            results = prefetch.in_threads(load, jobs)
        if device is not CPU:
            results = on_device(results, device)
        generators = OwnGenerators(transform=transform)

        def transformed(job: Job, batch: Any, order: _Order | None, is_first: bool) -> Any:
            generators.seed(own_seed := derive_seed("transform", seed, job[0]))
            generator = torch.Generator().manual_seed(own_seed)
            context = BatchContext(generator, torch.tensor(job[1]), torch.tensor(job[2]))
            context = _MatchedContext(generator, job, order) if order else context
            # It may work in place, and the first may be run twice.
            return transform and transform(cloned(batch) if is_first or order else batch, context)

        with closing(results):
            for count, (job, data) in enumerate(results):
                if not (count or self.layout):
                    check_padded_names(data, self.reader.padding_value)
                drawn, order = load.own_rows(job)[0], None
                if load.may_reorder and len(drawn) > 1:
                    order = functools.cache(functools.partial(load.row_order, job, data))
                if transform:
                    data = generators.run(transformed, job, data, order, not count)
                _, rows = rows_or_stand_ins(loading_group, len(job[1]))
                batch = Batch(data, rows, len(job[1]), drawn, order=order)
                yield part_for(group, batch) if transform else batch

    def _maker(self, seed: int, group: Processes, varying: Container[str | int]) -> BatchMaker:
        source, padding = self.source, self.reader.padding_value
        collate = self.reader.collate or functools.partial(
            collate_examples, varying=varying, padding=padding
        )
        generators = OwnGenerators(source=source, map=self.reader.map, collate=self.reader.collate)
        is_seeded = self.by_example or bool(generators_in({"source": source}))
        joining = collate if self.by_example else None
        may_reorder = self.reader.collate not in (None, default_collate)
        how = self.reader.map, joining, may_reorder, padding
        return BatchMaker(source, *how, seed, group, generators, is_seeded)

    @property
    def _workers(self) -> int:
        # Where workers are spawned, `map` must be picklable, so there they wait to be asked for.
        by_default = prefetch.spare_cores() if self.reader.map and sys.platform == "linux" else 0
        return by_default if self.reader.workers is None else self.reader.workers

    @functools.cached_property
    def _varying(self) -> set[str | int]:
        """The features that have their `_length` in every batch, whichever rows it holds."""
        named = (
            set(self.reader.padding_value)
            if isinstance(self.reader.padding_value, Mapping)
            else set()
        )
        if self.reader.collate or not self.by_example:
            return named
        if isinstance(self.source, list | tuple) and not self.reader.map:
            return named | varying_features(self.source, math.inf)
        size, survey = len(self.source), self._maker(0, ALONE, ()).varying_features
        rows = iter([permute(0, size, np.arange(min(size, _SURVEYED_ROWS)))])
        return named.union(
            *(prefetch.in_processes(survey, rows, 1) if self._workers else map(survey, rows))
        )

    def _steps_at_once(self) -> int:
        """Each source of a mixture gives few rows of a batch, and every read has a fixed cost."""
        if self.by_example or not (self.layout and self.reader.batch_size):
            return 1
        row_bytes = self.layout.row_bytes() or _BYTES_AT_ONCE
        return min(_ROWS_AT_ONCE, _BYTES_AT_ONCE // row_bytes) // self.reader.batch_size

    @functools.cached_property
    def _lengths(self) -> Indices:
        return self.layout.lengths() if self.layout else lengths_of(self.source)

    def settings(self) -> dict[str, Any]:
        """What must stay the same for a run to resume."""
        names = ("batch_size", "batch_tokens", "max_length", "shuffle", "shuffle_block", "seed")
        settings = {name: getattr(self.reader, name) for name in names}
        settings["padding_value"] = str(self.reader.padding_value)
        if not self.layout:
            return settings | identity_of(self.source, _HASHED_BYTES)
        # The run may have begun with the first source alone.
        first = identity_of(self.layout.sources[0], _HASHED_BYTES)
        return settings | first | self.layout.identities()
