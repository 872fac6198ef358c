"""Training batches from any iterable, which is started again each time it ends."""

import itertools
import logging
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from glassrun._core.batch import Batch
from glassrun._core.generators import Generators, generators_in
from glassrun._core.snapshot import Snapshot
from glassrun._data.readers.reader import part_for
from glassrun._torch.devices import CPU
from glassrun._torch.digests import content_digest
from glassrun._torch.distributed.processes import ALONE, Processes
from glassrun._torch.nested import as_tensor, cloned, count_rows, map_leaves, slice_rows, to_device
from glassrun._torch.seeding import seed_globals, step_seed
from glassrun._util.errors import warn
from glassrun._util.order import derive_seed

log = logging.getLogger("glassrun")

_VALUES_COMPARED = 4096
_SLOW_TO_READ_AGAIN = 1000
_END = object()


def sampler_of(loader: DataLoader[Any]) -> Any:
    """The one that gives single examples."""
    outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return outer if hasattr(outer, "num_replicas") else getattr(outer, "sampler", outer)


def yields_global_batches(data: Iterable[Any]) -> bool:
    """Whether the data is the same on every process, each of which then takes its part."""
    if isinstance(data, DataLoader):
        return _has_sampler(data) and not hasattr(sampler_of(data), "num_replicas")
    return isinstance(data, Sequence)


def own_part(data: Any, group: Processes) -> Batch:
    rows = count_rows(data := map_leaves(as_tensor, data))
    return part_for(group, Batch(data, rows, rows))


def slices(batch: Batch, processes: int) -> tuple[Batch, ...]:
    """Each process's part of a global batch."""
    return tuple(part_for(Processes(rank, processes), batch) for rank in range(processes))


class IterableFeed:
    """What the feeds of loaders and of streams have in common."""

    def __init__(
        self, data: Iterable[Any], seed: int, processes: Processes, device: torch.device
    ) -> None:
        self.data: Any = data
        self.processes, self.device, self.seed = processes, device, derive_seed("input", seed)
        self.is_global = yields_global_batches(data)
        self.splitting = processes if self.is_global else ALONE
        has_rows = self.is_global or _has_sampler(data)
        self.source = getattr(data, "dataset", data) if has_rows else None
        self._compared = processes.size == 1
        lengths = processes.gather(length_of(data))
        self.steps_per_epoch: float | None = None if None in lengths else max(map(int, lengths))

    def per_process(self, number: int, batch: Batch, processes: int) -> tuple[Batch, ...]:
        return slices(batch, processes) if self.is_global else ()

    def settings(self) -> dict[str, Any]:
        is_global = isinstance(self.data, DataLoader) and self.is_global
        return {"batch_size": self.data.batch_size} if is_global else {}

    def figures(self, after: int, last: int) -> dict[str, float]:
        return {}

    def set_epoch(self, epoch: int, but: Any = None) -> None:
        data, batch_sampler = self.data, getattr(self.data, "batch_sampler", None)
        parts: list[Any] = [data, getattr(data, "dataset", None), getattr(data, "sampler", None)]
        parts += [batch_sampler, getattr(batch_sampler, "sampler", None)]
        for part in {id(part): part for part in parts if part is not but}.values():
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def counted(self, own: Batch | None, some_lack: bool) -> Batch:
        """On the device, with the rows of all processes counted."""
        if some_lack:  # A process whose epoch ended early runs borrowed rows, which do not count.
            offered = own and to_device(slice_rows(own.data, own.rows, slice(0, 2)), CPU)
            lent = next(one for one in self.processes.gather(offered) if one is not None)
            own = own or Batch(lent, 0, 0)
        assert own is not None
        total_rows = own.total_rows if self.is_global else self.processes.sum(own.rows)
        data = own.data if self.device is CPU else to_device(own.data, self.device)
        return own._replace(data=data, total_rows=total_rows)

    def compare_processes(self, data: Any) -> None:
        """Once, with the first batch as it was read, or None."""
        if self._compared:
            return
        self._compared = True
        digest = None if data is None else content_digest(data)[0]
        digests = [one for one in self.processes.gather(digest) if one is not None]
        if self.is_global and len(set(digests)) > 1:
            warn(
                "The processes read different batches from data that is taken to yield the global "
                "batch, so each drops all but its part of the rows. Give every process the same "
                "data, or use a DistributedSampler."
            )
        elif not self.is_global and len(set(digests)) < len(digests):
            warn(
                "Several processes read the same batch, so they train on identical rows. A stream "
                "must yield each process its own, by torch.distributed.get_rank()."
            )


class StreamFeed(IterableFeed):
    """A position is the data's state from before the step's batch, and that batch's digest.

    So a step that fails leaves the one before it fit to be saved. And a resume, by reading the
    batch again, finds out whether the data really came back to where it was. Data with no state
    is read again from the step at which its epoch began, unless `catches_up` is false. If it
    carries something from epoch to epoch, such as a count or an order, it is read from step 1.
    """

    def __init__(
        self,
        data: Iterable[Any],
        seed: int,
        processes: Processes,
        device: torch.device,
        catches_up: bool = True,
    ) -> None:
        super().__init__(data, seed, processes, device)
        self._has_state = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
        self.resumes_exactly = self._has_state or catches_up
        self._beginning: dict[str, Any] = {}
        self._origin: dict[str, Any] | None = None  # The position of step 1
        self._latest: Any = None
        self._epoch, self._spent, self._started = 0, False, False
        self._batches: Iterator[Any] | None = None
        self._restored: Any = None
        self._positions: dict[int, dict[str, Any]] = {}
        self._to_read_again = 0
        self._generators = Generators({"data": data} if self.resumes_exactly else {})
        self._at_start: dict[str, Any] = {}

    def batch(self, number: int) -> Batch | None:
        if again := self._to_read_again:
            self._to_read_again = 0
            batch = self._read_again(again) if self._has_state else self._catch_up(again)
            if batch is None or again == number:
                return batch
        return self._take(number)

    def state_after(self, number: int) -> dict[str, Any]:
        if not self.resumes_exactly:
            return {"epoch": self._epoch if number else 0, "data": None}
        if not number:  # Asked before it is iterated, a loader would start its workers.
            is_asked = self._has_state and not isinstance(self.data, DataLoader)
            state = cloned(self.data.state_dict()) if is_asked else None
            return {"epoch": 0, "data": state, "generators_now": self._generators.state_dict()}
        if self._to_read_again:
            return self._positions[number]
        now = self._positions.get(number + 1, {}).get("generators_before")
        return self._positions[number] | {"generators_now": now or self._generators.state_dict()}

    def go_on_after(self, number: int, states: list[Any]) -> None:
        same_count = len(states) == self.processes.size
        position = dict(states[self.processes.rank if same_count else 0] or {})
        self._epoch, self._batches, self._spent = position.get("epoch", 0), None, False
        self._positions, self._origin = {number: position}, position.get("origin")
        if not self.resumes_exactly:
            return
        if not same_count and not self.is_global:
            self._epoch += 1
            self._positions = {number: {"epoch": self._epoch, "data": None}}
            warn(
                f"The data was read by {len(states)} processes and is now read by "
                f"{self.processes.size}. Its position cannot be carried over, so this resume is "
                "not exact: the data starts a new epoch, and rows may be repeated or passed over."
            )
            return
        self._to_read_again = number if "digest" in position else 0
        if number and not (self._has_state or self._to_read_again):
            self._warn_of_difference("has no state_dict and no saved place, so it starts again")
        if not same_count:  # The digests are of another part of the batch.
            position.pop("digest", None)
            position.pop("first_digest", None)
            self._origin = None
        self._put_back(position, position.get("generators_now"))

    def close(self) -> None:
        self._batches = None

    def _put_back(self, position: dict[str, Any], generators: Any) -> None:
        self._epoch, self._batches = position.get("epoch", 0), None
        self._spent, self._restored = position.get("spent", False), position.get("data")
        if self._restored is not None:
            self.set_epoch(self._epoch)
            self.data.load_state_dict(cloned(self._restored))
        self._put_generators(generators)

    def _generator_states(self) -> dict[str, Any]:
        """Of those that are known, since looking for more takes too long for every batch."""
        return Generators(self._generators.found).state_dict()

    def _put_generators(self, states: Any) -> None:
        if isinstance(states, dict):
            self._generators.load_state_dict(states)
            return
        # Format 2 has a list of those of a loader and its sampler.
        owners = self.data, getattr(self.data, "sampler", None)
        found = (getattr(owner, "generator", None) for owner in owners)
        generators = (one for one in found if isinstance(one, torch.Generator))
        for generator, state in zip(generators, states or (), strict=False):
            generator.set_state(state)

    def _read_again(self, number: int) -> Batch | None:
        """A generator that shuffles must stand as at the epoch's start, and one that adds noise
        as before the batch. The digest tells which these are.
        """
        saved = self._positions[number]
        batch = self._take(number, saved.get("generators_at_start"))
        differs = "digest" in saved and saved["digest"] != self._positions[number].get("digest")
        if self.processes.any([differs and bool(saved.get("generators_before"))])[0]:
            self._put_back(saved, saved.get("generators_before"))
            batch = self._take(number)
            differs = saved.get("digest") != self._positions[number].get("digest")
        if differs:
            self._warn_of_difference(
                "was put back to its saved state and gave another batch than it did then. Its "
                "rows have changed, or its state leaves something out, such as a shuffle buffer"
            )
        self._put_generators(saved.get("generators_now", saved.get("generators")))
        self._at_start = saved.get("generators_at_start", {})
        self._positions[number] |= {k: v for k, v in saved.items() if k.startswith("generators_")}
        return batch

    def _catch_up(self, number: int) -> Batch | None:
        saved, given = self._positions[number], Snapshot()
        starts = [saved]
        passed: dict[Any, Any] = {}  # The first batches that were read in vain, by digest
        if self._origin and saved["began"] > 1:
            given.add_reachable({"data": self.data})
            # Putting a deque back would drop what another thread has added to it.
            if not self.processes.any([any(type(one) is deque for one in given.objects)])[0]:
                starts.append(self._origin)
        for start in starts:
            if start is not saved:
                self._batches, self._spent, self._epoch = None, False, 0
                given.restore()
            batch = self._take(start["began"], start["generators_at_start"])
            first = self._beginning.get("first_digest")
            if not self.processes.any([start.get("first_digest", first) != first])[0]:
                break
            passed |= {} if self._spent else {first: self._latest}
        else:
            # It may be a queue, whose batches would be lost if they were passed over.
            self._warn_of_difference(
                "has no state_dict and begins with another batch than it did, so it goes on there"
            )
            self._batches = itertools.chain(passed.values(), self._batches or ())
            self._epoch, self._spent, self._origin = saved["epoch"], False, None
            self._beginning, self._positions = {}, {number: saved}
            return batch
        if (count := number - start["began"] + 1) >= _SLOW_TO_READ_AGAIN:
            log.info(f"Reading {count:,} batches again, since the data has no state_dict.")
        for step in range(start["began"] + 1, number + 1):
            batch = self._take(step)
        digest = self._positions.get(number, {}).get("digest")
        if saved.get("digest", digest) != digest:
            self._warn_of_difference("was read again, and gave another batch than it did then")
        self._positions.setdefault(number, saved)
        return batch

    def _warn_of_difference(self, what: str) -> None:
        name = type(self.data).__name__
        advice = "" if self._has_state else " Give it a state_dict and a load_state_dict."
        warn(f"This resume is not exact: the data, a {name}, {what}.{advice}")

    def _take(self, number: int, generators: Any = None) -> Batch | None:
        seed_globals(step_seed(self.seed, number - 1), self.device)
        # Asked before it is iterated, a loader would start its workers.
        is_running = self._has_state and self._batches is not None
        state = cloned(self.data.state_dict()) if is_running else self._restored
        position = {"epoch": self._epoch, "spent": self._spent, "data": state}
        position["generators_before"] = self._generator_states()
        if (found := self._read(generators)) is None:
            return None
        position["generators_at_start"] = self._at_start
        if not self._started:
            self._generators.look_again()
        self._started, (data, some_lack) = True, found
        self.compare_processes(data)
        own = None if data is None else own_part(data, self.splitting)
        position["digest"] = own and content_digest(own.data, most=_VALUES_COMPARED)[0]
        if not self._has_state:
            self._latest = data
            here = {"began": number, "first_digest": position["digest"]}
            self._beginning = self._beginning or here
            if number == 1:
                self._origin = here | {"generators_at_start": self._at_start}
            position |= self._beginning | {"epoch": self._epoch, "spent": False}
            position["origin"] = self._origin
        self._positions = {number - 1: self._positions.get(number - 1, {}), number: position}
        return self.counted(own, some_lack)

    def _read(self, generators: Any) -> tuple[Any, bool] | None:
        """This process's batch or None, and whether any has none. None when none ever will.

        An iteration that begins here begins from these states of its `generators`.
        """
        # Restored to the very end of an epoch, the data is empty once.
        fresh = self._batches is None and self._restored is None and not self._spent
        while True:
            if self._batches is None and not self._spent:
                self.set_epoch(self._epoch)
                self._put_generators(generators)
                self._at_start = self._generator_states()
                self._batches, self._beginning = iter(self.data), {}
            batch = _END if self._spent else next(self._batches, _END)  # type: ignore[arg-type]
            self._spent = batch is _END
            some_have, some_lack = self.processes.any([not self._spent, self._spent])
            if some_have:
                return None if self._spent else batch, bool(some_lack)
            if fresh:
                return None
            self._epoch, self._spent, self._batches, fresh = self._epoch + 1, False, None, True


def stream_once(data: Iterable[Any], group: Processes, device: torch.device) -> Generator[Batch]:
    """Its generators are put back, so that no pass depends on how many came before."""
    with Snapshot() as snapshot:
        snapshot.add_generators(generators_in({"data": data}).values())
        group = group if yields_global_batches(data) else ALONE
        for batch in (own_part(one, group) for one in data):
            yield batch._replace(data=to_device(batch.data, device))


def _has_sampler(data: Iterable[Any]) -> bool:
    return isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset)


def length_of(data: Iterable[Any]) -> Any:
    try:
        return len(data) if isinstance(data, Sized) else None
    except TypeError:  # A DataLoader has a length only if its dataset and sampler do.
        return None
