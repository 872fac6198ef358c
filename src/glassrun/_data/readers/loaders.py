"""Batches of any step from a DataLoader over a dataset with indexing, or from a list of them."""

import copy
import functools
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    default_collate,
)

from glassrun._core.batch import Batch
from glassrun._data.readers.matching import row_order
from glassrun._data.readers.prefetch import Workers, unchanged
from glassrun._data.readers.reader import part_for
from glassrun._data.readers.reseeding import OwnGenerators
from glassrun._data.readers.samplers import Draw, SamplerOrder
from glassrun._data.readers.streams import IterableFeed, length_of, own_part, sampler_of
from glassrun._torch.devices import CPU
from glassrun._torch.distributed.processes import ALONE, Processes
from glassrun._torch.nested import as_tensor, map_leaves, to_device
from glassrun._torch.seeding import globals_preserved, seed_globals, step_seed
from glassrun._util.order import Indices, derive_seed

_OPTIONS = (
    *("num_workers", "worker_init_fn", "persistent_workers", "pin_memory", "prefetch_factor"),
    *("timeout", "multiprocessing_context"),
)
_Job = tuple[Draw, int, int | None]  # With its seed, and that of `set_epoch` if it is called
# Persistent workers outlast an evaluation or a run, as the loader's own would.
_idle_workers: WeakKeyDictionary[DataLoader[Any], Workers] = WeakKeyDictionary()


def is_indexed(data: Iterable[Any]) -> bool:
    """A loader with an iteration or a state of its own is a stream, since only it can run that."""
    if hasattr(data, "state_dict") or not isinstance(data, DataLoader):
        return isinstance(data, Sequence) and not hasattr(data, "state_dict")
    names = ("__iter__", "_get_iterator")
    is_plain = all(getattr(type(data), k, None) is getattr(DataLoader, k, None) for k in names)
    return is_plain and not isinstance(data.dataset, IterableDataset)


class LoaderFeed(IterableFeed):
    """The user's sampler, dataset and collate function do the work, each batch from its own seed.

    The loader itself is never iterated. It only says what to use.
    """

    resumes_exactly = True

    def __init__(
        self, data: Iterable[Any], seed: int, processes: Processes, device: torch.device
    ) -> None:
        super().__init__(data, seed, processes, device)
        self._loader: DataLoader[Any] = (
            data
            if isinstance(data, DataLoader)
            else DataLoader(self.data, None, collate_fn=unchanged)
        )
        self._run_seed, self._fetch = seed, _Fetch(self._loader)
        sampler = sampler_of(self._loader)
        rank = 0 if self.is_global else getattr(sampler, "rank", processes.rank)
        self._load_seed = derive_seed("load", seed, rank)
        # A position holds as it stands only among loaders that agree on these.
        self._layout = [rank, getattr(sampler, "num_replicas", 1), length_of(data)]
        group = ALONE if self.is_global else processes
        self._order = SamplerOrder(self._loader, self.seed, group, self._start_epoch)
        self._workers: Workers | None = None
        self._loaded: Generator[Any] | None = None
        self._next: tuple[int, int] | None = None  # The step and epoch of what `_loaded` gives
        self._restored: tuple[int, Any] = 0, None
        self._ranks: list[LoaderFeed] = []
        self._sets_epoch = True

    def batch(self, number: int) -> Batch | None:
        some_have, some_lack = self._order.reach(number)
        return self.counted(self._own_batch(number), some_lack) if some_have else None

    def _own_batch(self, number: int) -> Batch | None:
        if not (draw := self._order.at(number)):
            self.compare_processes(None)
            return None
        if self._loaded is None or self._next != (number, draw.epoch):
            self._stop_loading()
            self._loaded = self._load(number, draw)
        self._next = None  # A load that fails starts again.
        data = next(self._loaded)
        self._next = number + 1, draw.epoch
        self.compare_processes(data)
        batch = own_part(data, ALONE)._replace(drawn=_as_indices(draw.keys))
        if not self._fetch.is_default:
            find = functools.partial(self._row_order, self._job(number, draw), batch)
            batch = batch._replace(order=functools.cache(find))
        elif batch.drawn is not None and len(batch.drawn) != batch.rows:
            batch = batch._replace(drawn=None)
        return part_for(self.splitting, batch)

    def _row_order(self, job: _Job, batch: Batch) -> Indices | None:
        loader, find = self._loader, functools.partial(self._fetch.row_order, batch)
        if not (loader.num_workers and loader.worker_init_fn):
            with globals_preserved(), suppress(*[Exception] if loader.num_workers else []):
                return find(job)
        # The dataset may work only in a worker.
        options = {k: getattr(loader, k) for k in ("worker_init_fn", "multiprocessing_context")}
        [order] = Workers(find, loader.dataset, num_workers=1, **options).run(iter([job]))
        return cast(Indices | None, order)

    def once(self) -> Generator[Batch]:
        """One pass, the same each time, in which no process waits for another."""
        self._order, self._sets_epoch = (
            SamplerOrder(self._loader, self.seed, ALONE, unchanged),
            False,
        )
        self._compared = True
        with closing(self):
            for number in itertools.count(1):
                with globals_preserved():
                    if not self._order.at(number):
                        return
                    self._order.reach(number)
                    batch = self._own_batch(number)
                assert batch
                yield batch._replace(data=to_device(batch.data, self.device))

    def per_process(self, number: int, batch: Batch, processes: int) -> tuple[Batch, ...]:
        """Under a DistributedSampler these are no parts of `batch`, and have examples of theirs."""
        # Started alone, a script may have another batch size, or no such sampler at all.
        then = self._restored[1] or {}
        sharding = then.get("sharding") if then.get("layout", [0, 1])[1] == processes else None
        if not (sharding or isinstance(sampler_of(self._loader), DistributedSampler)):
            return super().per_process(number, batch, processes)
        if len(self._ranks) != processes:
            self._close_ranks()
            for rank in range(processes):
                loader = _of_rank(self._loader, rank, processes, sharding)
                self._ranks.append(LoaderFeed(loader, self._run_seed, ALONE, self.device))
                self._ranks[-1].go_on_after(self._restored[0], [self._restored[1]])
        parts = [part for feed in self._ranks if (part := feed.batch(number))]
        return tuple(part._replace(total_rows=sum(one.rows for one in parts)) for part in parts)

    def state_after(self, number: int) -> dict[str, Any]:
        position = self._order.position() | {"layout": self._layout}
        position["sharding"] = _sharding_of(self._loader)
        if self._ranks:
            position["replayed"] = self._ranks[0].state_after(number)
        elif number == self._restored[0] and self._restored[1]:
            return dict(self._restored[1])
        return position

    def go_on_after(self, number: int, states: list[Any]) -> None:
        self._stop_loading()
        self._close_ranks()
        position = states[self.processes.rank % len(states)] or {"epoch": 0}
        self._restored = number, position.get("replayed", position)
        position = self._restored[1] if self.processes.size > 1 else position
        epoch, length = position["epoch"], self._layout[-1] or 0
        if "first" not in position:  # Formats 1 and 2 have only the epoch.
            never_restarted = length and epoch == max(0, number - 1) // length
            position = {"epoch": epoch, "first": epoch * length + 1 if never_restarted else number}
        elif position["layout"] != self._layout:  # It goes on from the same part of the epoch.
            done, before = number + 1 - position["first"], position["layout"][-1]
            done = max(min(done, 1), done * length // before) if before and length else done
            position = {
                "epoch": epoch,
                "first": number + 1 - done,
                "at_start": position["at_start"],
            }
        self._order.restore(number, position)

    def close(self) -> None:
        self._stop_loading()
        self._close_ranks()
        self._order.reset()
        self._fetch.reset()
        if self._workers and self._loader.persistent_workers:
            _idle_workers[self._loader] = self._workers
        self._workers = None

    def _start_epoch(self, epoch: int) -> None:
        with globals_preserved():
            self._fetch.start_epoch(epoch, derive_seed(self.seed, epoch))
        self.set_epoch(epoch, but=self._loader.dataset)

    def _load(self, number: int, draw: Draw) -> Generator[Any]:
        """From this step to the end of its epoch."""
        loader, jobs = self._loader, self._jobs(number, draw.epoch)
        if not (loader.num_workers or loader.pin_memory):
            yield from map(self._fetch, jobs)
            return
        options = {name: getattr(loader, name) for name in _OPTIONS}
        self._workers = (
            self._workers
            or _idle_workers.pop(loader, None)
            or Workers(self._fetch, loader.dataset, **options)
        )
        seed = derive_seed(self._load_seed, 0 if loader.persistent_workers else draw.epoch)
        yield from self._workers.run(jobs, seed, draw.offset)

    def _jobs(self, number: int, epoch: int) -> Iterator[_Job]:
        while (draw := self._order.at(number)) and draw.epoch == epoch:
            yield self._job(number, draw)
            number += 1

    def _job(self, number: int, draw: Draw) -> _Job:
        epoch_seed = derive_seed(self.seed, draw.epoch) if self._sets_epoch else None
        return draw, step_seed(self._load_seed, number), epoch_seed

    def _stop_loading(self) -> None:
        if self._loaded:
            self._loaded.close()
        self._loaded = None

    def _close_ranks(self) -> None:
        while self._ranks:
            self._ranks.pop().close()


def load_examples(
    loader: DataLoader[Any], batches: Iterable[list[int]], device: torch.device
) -> Generator[Batch]:
    """As the loader's workers and collate function give them. A batch may be left with no rows."""
    options = {name: getattr(loader, name) for name in _OPTIONS if name != "persistent_workers"}
    order: Any = {"batch_sampler": list(batches)}
    if loader.batch_sampler is None:
        order = {"sampler": order["batch_sampler"], "batch_size": None}
    collate = loader.collate_fn
    if collate is not default_collate:
        collate = functools.partial(_collate_or_nothing, collate)
    plain = DataLoader(loader.dataset, collate_fn=collate, **order, **options)
    return LoaderFeed(plain, 0, ALONE, device).once()


def order_of_rows(loader: DataLoader[Any], keys: Any, batch: Batch) -> Indices | None:
    """Each row's place among the keys of a batch that the loader itself gave."""
    fetch, in_order = _Fetch(loader), np.arange(batch.rows)
    if fetch.is_default:
        return in_order
    with globals_preserved():
        # Augmentation hides which row is which, but not whether the collate function moves rows.
        if fetch.joins and type(items := fetch.items(keys)) is list and len(items) == batch.rows:
            again = map_leaves(as_tensor, fetch.collate(copy.deepcopy(items)))
            if np.array_equal(row_order(again, batch.rows, items, fetch.collate), in_order):  # type: ignore[arg-type]
                return in_order
        return fetch.row_order(batch, ((0, 0, keys), 0, None))  # type: ignore[arg-type]


def _collate_or_nothing(collate: Any, items: Any) -> Any:
    try:
        return collate(items)
    except Exception:  # It has dropped the examples, and has none left to join.
        return torch.empty(0)


class _Fetch:
    """Loads and collates one batch, here or in a worker."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self.collate, self.joins = loader.collate_fn, loader.batch_sampler is not None
        self.generators = OwnGenerators(dataset=self.dataset, collate=self.collate)
        self.epoch: int | None = None
        self._as_given: dict[str, Any] = {}
        self.is_default = self.joins and self.collate is default_collate
        tensors = self.dataset.tensors if type(self.dataset) is TensorDataset else [None]
        is_dense = all(type(one) is Tensor and one.layout is torch.strided for one in tensors)
        self.is_tensors = self.is_default and is_dense

    def __call__(self, job: _Job) -> Any:
        return self._run(job, self._batch)

    def row_order(self, batch: Batch, job: _Job) -> Indices | None:
        def match(keys: Any) -> Indices | None:
            if self.joins and type(items := self.items(keys)) is list and len(items) == len(keys):
                return row_order(batch.data, batch.rows, items, self.collate)
            return row_order(batch.data, batch.rows, list(keys), self._batch)

        # It may be asked in a later epoch, or after training, and must leave the dataset as it is.
        epoch, as_given, self._as_given = self.epoch, self._as_given, {}
        try:
            return cast(Indices | None, self._run(job, match))
        finally:
            self.reset()
            self.epoch, self._as_given = epoch, as_given

    def _run(self, job: _Job, work: Any) -> Any:
        (epoch, _, keys), seed, epoch_seed = job
        self.start_epoch(epoch, epoch_seed)
        return self.generators.run(self._seeded, seed, work, keys)

    def start_epoch(self, epoch: int, seed: int | None) -> None:
        if seed is not None and epoch != self.epoch and hasattr(self.dataset, "set_epoch"):
            before = dict(attributes := getattr(self.dataset, "__dict__", {}))
            self.generators.run(self._seeded, seed, self.dataset.set_epoch, epoch)
            changed = {k: v for k, v in before.items() if attributes.get(k) is not v}
            self.epoch, self._as_given = epoch, changed | self._as_given

    def reset(self) -> None:
        """Undo `set_epoch`, so that the rows are those that the run began with."""
        getattr(self.dataset, "__dict__", {}).update(self._as_given)
        self.epoch, self._as_given = None, {}

    def _seeded(self, seed: int, work: Any, *arguments: Any) -> Any:
        seed_globals(seed, CPU)
        self.generators.seed(seed)
        return work(*arguments)

    def _batch(self, keys: Any) -> Any:
        if self.is_tensors and (examples := _as_indices(keys)) is not None:
            rows = torch.from_numpy(examples)  # One gather, in place of one for each row
            return [one[rows].contiguous() for one in self.dataset.tensors]
        return self.collate(self.items(keys))

    def items(self, keys: Any) -> Any:
        if not self.joins:
            return self.dataset[keys]
        several = getattr(self.dataset, "__getitems__", None)
        return several(keys) if several else [self.dataset[key] for key in keys]


def _as_indices(keys: Any) -> Indices | None:
    """A sampler may also give names, or pairs of an index and a size."""
    is_flat = isinstance(keys, list | range | np.ndarray | Tensor)
    if not (is_flat and getattr(keys, "ndim", 1) == 1 and len(keys)):
        return None
    if isinstance(keys[0], tuple | list) or (indices := np.array(keys)).dtype.kind not in "iu":
        return None
    return indices.astype(np.int64, copy=False)


def _sharding_of(loader: DataLoader[Any]) -> dict[str, Any] | None:
    """All that it takes to build it again, if it has PyTorch's own DistributedSampler."""
    if type(sampler := loader.sampler) is not DistributedSampler:
        return None
    return {
        "sampler": {name: getattr(sampler, name) for name in ("shuffle", "seed", "drop_last")},
        "loader": {"batch_size": loader.batch_size, "drop_last": loader.drop_last},
    }


def _of_rank(loader: DataLoader[Any], rank: int, processes: int, sharding: Any) -> DataLoader[Any]:
    """The loader that another process has: as the run stored it, or else like this one's."""
    shared = {name: getattr(loader, name) for name in (*_OPTIONS, "collate_fn")}
    if sharding:
        own: Any = DistributedSampler(loader.dataset, processes, rank, **sharding["sampler"])
        return DataLoader(loader.dataset, sampler=own, **sharding["loader"], **shared)
    samplers = {"batch_sampler": loader.batch_sampler}
    if loader.batch_sampler is None:
        samplers = {"sampler": loader.sampler, "batch_size": None}
    options: Any = copy.deepcopy(samplers, {id(loader.dataset): loader.dataset})
    other = DataLoader(loader.dataset, **options, **shared)
    own = sampler_of(other)
    if own.num_replicas != processes:
        settings = own.shuffle, own.seed, own.drop_last
        DistributedSampler.__init__(own, own.dataset, processes, rank, *settings)
    own.rank = rank
    return other
