"""Batches of any step from a DataLoader over a dataset with indexing, or from a list of them."""

import copy
import functools
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any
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
from glassrun._data.readers.prefetch import Workers, unchanged
from glassrun._data.readers.reseeding import OwnGenerators
from glassrun._data.readers.samplers import Draw, SamplerOrder
from glassrun._data.readers.streams import IterableFeed, length_of, own_part, sampler_of
from glassrun._torch.devices import CPU
from glassrun._torch.distributed.processes import ALONE, Processes
from glassrun._torch.nested import as_tensor, map_leaves, tensors_in, to_device
from glassrun._torch.seeding import globals_preserved, seed_globals, step_seed
from glassrun._util.order import Indices, derive_seed, permute

_OPTIONS = (
    *("num_workers", "worker_init_fn", "persistent_workers", "pin_memory", "prefetch_factor"),
    *("timeout", "multiprocessing_context"),
)
_Job = tuple[Draw, int, int | None]  # With its seed, and that of `set_epoch` if it is called
_Loaded = tuple[Any, Indices | None]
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
        self._loaded: Generator[_Loaded] | None = None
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
        data, examples = next(self._loaded)
        self._next = number + 1, draw.epoch
        self.compare_processes(data)
        return own_part(data, self.splitting, examples)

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

    def _load(self, number: int, draw: Draw) -> Generator[_Loaded]:
        """From this step to the end of its epoch."""
        loader, jobs = self._loader, self._jobs(number, draw.epoch)
        if not (loader.num_workers or loader.pin_memory):
            for job in jobs:
                yield self._fetch(job)[0]
            return
        options = {name: getattr(loader, name) for name in _OPTIONS}
        self._workers = (
            self._workers
            or _idle_workers.pop(loader, None)
            or Workers(self._fetch, loader.dataset, **options)
        )
        seed = derive_seed(self._load_seed, 0 if loader.persistent_workers else draw.epoch)
        with closing(self._workers.run(jobs, seed, draw.offset)) as results:
            for loaded, self._fetch.keeps_order in results:  # The next epoch's workers are told.
                yield loaded

    def _jobs(self, number: int, epoch: int) -> Iterator[_Job]:
        epoch_seed = derive_seed(self.seed, epoch) if self._sets_epoch else None
        while (draw := self._order.at(number)) and draw.epoch == epoch:
            yield draw, step_seed(self._load_seed, number), epoch_seed
            number += 1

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
    """These examples, as the loader's workers and collate function give them, with their numbers.

    Rows that cannot be told apart in their batch come alone, and last. One that the collate
    function drops is left out.
    """
    options = {name: getattr(loader, name) for name in _OPTIONS if name != "persistent_workers"}

    def load(keys: list[list[int]], collate: Any) -> Iterator[tuple[list[int], Batch]]:
        order: Any = {"batch_sampler": keys}
        if loader.batch_sampler is None:
            order = {"sampler": keys, "batch_size": None}
        plain = DataLoader(loader.dataset, collate_fn=collate, **order, **options)
        with closing(LoaderFeed(plain, 0, ALONE, device).once()) as loaded:
            yield from zip(keys, loaded, strict=True)

    batches = list(batches)
    alone = [keys for keys in batches if len(keys) == 1]
    for keys, batch in load([keys for keys in batches if len(keys) > 1], loader.collate_fn):
        if batch.examples is None:
            alone += [[key] for key in keys]
        else:
            yield batch
    for keys, batch in load(alone, functools.partial(_collate_or_nothing, loader.collate_fn)):
        if batch.rows:
            yield Batch(batch.data, 1, 1, np.array(keys))


def _collate_or_nothing(collate: Any, items: Any) -> Any:
    try:
        return collate(items)
    except Exception:  # It has dropped the example, and has none left to join.
        return torch.empty(0)


class _Fetch:
    """Loads and collates one batch, here or in a worker, and numbers its rows."""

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
        self.keeps_order: bool | None = True if self.is_default else None

    def __call__(self, job: _Job) -> tuple[_Loaded, bool | None]:
        (epoch, _, keys), seed, epoch_seed = job
        self.start_epoch(epoch, epoch_seed)
        data, examples = self.generators.run(self._seeded, seed, self._batch, keys)
        if examples is not None and self.keeps_order is None:
            self.keeps_order = self.generators.run(self._seeded, 0, self._try_order)
        return (data, examples if self.keeps_order else None), self.keeps_order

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

    def _batch(self, keys: Any) -> _Loaded:
        examples = _as_indices(keys)
        if self.is_tensors and examples is not None:  # One gather, in place of one for each row
            rows = torch.from_numpy(examples)
            return [one[rows].contiguous() for one in self.dataset.tensors], examples
        return self._collated(examples, self._items(keys))

    def _items(self, keys: Any) -> Any:
        if not self.joins:
            return self.dataset[keys]
        several = getattr(self.dataset, "__getitems__", None)
        return several(keys) if several else [self.dataset[key] for key in keys]

    def _collated(self, examples: Indices | None, items: Any) -> _Loaded:
        """The examples are in the order in which the collate function left the list of items."""
        if self.is_default or examples is None or not (self.joins and type(items) is list):
            return self.collate(items), examples
        given = items.copy()
        data = self.collate(items)
        before, after = list(map(id, given)), list(map(id, items))
        if id(None) in before or len(given) != len(examples):  # It may fill the gap with another.
            return data, None
        if after == before:
            return data, examples
        index_of = dict(zip(before, examples.tolist(), strict=True))
        is_clear = list(map(index_of.get, before)) == examples.tolist() and index_of.keys() >= set(
            after
        )
        return data, np.array([index_of[one] for one in after], np.int64) if is_clear else None

    def _try_order(self) -> bool:
        """Collate examples from all through the data, each repeated, and see where twins land."""
        try:
            # Seven come twice and seven three times, so no order of them reads alike backwards.
            spread = np.linspace(0, len(self.dataset) - 1, 14).astype(np.int64)
            keys = spread[permute(0, 35, np.arange(35)) % 14].tolist()
            if self.joins and type(items := self._items(keys)) is list:
                found = {k: one for k, one in zip(keys, items, strict=True) if one is not None}
                keys = [key for key in keys if key in found]
                twins = [copy.deepcopy(found[key]) for key in keys]
                data, examples = self._collated(np.array(keys), twins)
            else:
                data, examples = self._batch(keys)
        except Exception:  # It cannot join these examples, which training may never ask of it.
            return False
        if examples is None:
            return False
        firsts = torch.tensor([examples.tolist().index(one) for one in examples])
        columns = [one for one in tensors_in(map_leaves(as_tensor, data)) if one.ndim]
        return any(
            len(one) == len(firsts) and one.equal(one[firsts]) and not one.equal(one.roll(1, 0))
            for one in columns
            if one.layout is torch.strided and not one.is_nested
        )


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
