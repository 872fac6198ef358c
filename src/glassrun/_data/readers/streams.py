"""Training batches from any iterable, which is started again each time it ends."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from glassrun._core.batch import Batch
from glassrun._data.readers.reader import rows_or_stand_ins
from glassrun._torch.devices import CPU
from glassrun._torch.digests import content_digest
from glassrun._torch.distributed.processes import ALONE, Processes
from glassrun._torch.nested import as_tensor, cloned, count_rows, map_leaves, slice_rows, to_device
from glassrun._torch.seeding import seed_globals, step_seed
from glassrun._util.errors import warn
from glassrun._util.order import derive_seed

_VALUES_COMPARED = 4096
_END = object()


def same_on_every_process(data: Iterable[Any]) -> bool:
    """Whether the data yields global batches, of which each process takes its part."""
    if isinstance(data, DataLoader):
        sampler = getattr(data.batch_sampler, "sampler", data.sampler)
        return not (isinstance(data.dataset, IterableDataset) or hasattr(sampler, "num_replicas"))
    return isinstance(data, Sequence)


def own_part(batch: Any, group: Processes, device: torch.device) -> Batch:
    batch = map_leaves(as_tensor, batch)
    rows = total_rows = count_rows(batch)
    if group.size > 1:
        part, rows = rows_or_stand_ins(group, total_rows)
        batch = slice_rows(batch, total_rows, part)
    return Batch(to_device(batch, device), rows, total_rows)


def slices(batch: Batch, processes: int) -> tuple[Batch, ...]:
    """Each process's part of a global batch."""
    parts = (rows_or_stand_ins(Processes(rank, processes), batch.rows) for rank in range(processes))
    return tuple(
        Batch(
            slice_rows(batch.data, batch.rows, part),
            rows,
            batch.rows,
            None if batch.examples is None else batch.examples[part],
        )
        for part, rows in parts
    )


class StreamFeed:
    """A position is the data's state from before the step's batch, and that batch's digest.

    So a step that fails leaves the one before it fit to be saved. And a resume, by reading the
    batch again, finds out whether the data really came back to where it was.
    """

    def __init__(
        self, data: Iterable[Any], seed: int, processes: Processes, device: torch.device
    ) -> None:
        self.data: Any = data
        self.processes, self.device = processes, device
        self._seed = derive_seed("input", seed)
        self._sliced = same_on_every_process(data)
        self._stateful = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
        self.resumes_exactly = self._stateful
        self.source = getattr(data, "dataset", data) if self._sliced or _has_sampler(data) else None
        lengths = processes.gather(_length(data))
        self.steps_per_epoch: float | None = None if None in lengths else max(map(int, lengths))
        self._epoch, self._spent = 0, False
        self._batches: Iterator[Any] | None = None
        self._restored: Any = None
        self._positions: dict[int, dict[str, Any]] = {}
        self._to_read_again = 0
        self._started = False
        # A loader's state leaves out where these stand, and the next epoch's order comes from them.
        owners = data, getattr(data, "sampler", None)
        generators = (getattr(owner, "generator", None) for owner in owners)
        self._generators = [one for one in generators if isinstance(one, torch.Generator)]
        self._at_start: list[torch.Tensor] = []

    def batch(self, number: int) -> Batch | None:
        if self._to_read_again and self._to_read_again != number:
            self.batch(self._to_read_again)
        self._to_read_again = 0
        seed_globals(step_seed(self._seed, number - 1), self.device)
        position = {"epoch": self._epoch, "spent": self._spent, "data": self._state_of_data()}
        saved = self._positions.get(number, {})
        if (found := self._read(saved.get("generators_at_start"))) is None:
            return None
        self._put_generators(saved.get("generators"))
        if self._stateful:
            position |= {
                "generators": self._generator_states(),
                "generators_at_start": self._at_start,
            }
        batch, everyone_has_one = found
        share = None if batch is _END else own_part(batch, self._sharers(), CPU)
        if self._stateful or not self._started:
            position["digest"] = share and content_digest(share.data, most=_VALUES_COMPARED)[0]
        if not self._started:
            self._check_start(batch, position, saved)
        self._positions = {number - 1: self._positions.get(number - 1, {}), number: position}
        if not everyone_has_one:
            share = self._own_or_stand_in(share)
        assert share is not None
        total_rows = share.total_rows if self._sliced else self.processes.sum(share.rows)
        return Batch(to_device(share.data, self.device), share.rows, total_rows)

    def per_process(self, number: int, batch: Batch, processes: int) -> tuple[Batch, ...]:
        return slices(batch, processes) if self._sliced else ()

    def settings(self) -> dict[str, Any]:
        is_global = isinstance(self.data, DataLoader) and self._sliced
        return {"batch_size": self.data.batch_size} if is_global else {}

    def figures(self, after: int, last: int) -> dict[str, float]:
        return {}

    def state_after(self, number: int) -> dict[str, Any]:
        if not number:  # Asked before it is iterated, a loader would start its workers.
            asked = self._stateful and not isinstance(self.data, DataLoader)
            return {"epoch": 0, "data": cloned(self.data.state_dict()) if asked else None}
        position = self._positions[number]
        return position if self._stateful else {"epoch": self._epoch, "data": None}

    def go_on_after(self, number: int, states: list[Any]) -> None:
        same_count = len(states) == self.processes.size
        position = dict(states[self.processes.rank if same_count else 0] or {})
        self._epoch = position.get("epoch", 0)
        self._positions = {number: position}
        if not self._stateful:
            return
        if not same_count and not self._sliced:
            self._epoch += 1
            self._positions = {number: {"epoch": self._epoch, "data": None}}
            warn(
                f"The data was read by {len(states)} processes and is now read by "
                f"{self.processes.size}. Its position cannot be carried over, so this resume is "
                "not exact: the data starts a new epoch, and rows may be repeated or passed over."
            )
            return
        self._spent, self._restored = position.get("spent", False), position.get("data")
        self._to_read_again = number if "digest" in position else 0
        if not same_count:  # The digest is of another part of the batch.
            position.pop("digest", None)
        if self._restored is not None:
            self._set_epoch()
            self.data.load_state_dict(cloned(self._restored))

    def close(self) -> None:
        self._batches = None

    def _generator_states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators]

    def _put_generators(self, states: Any) -> None:
        for generator, state in zip(self._generators, states or (), strict=False):
            generator.set_state(state)

    def _sharers(self) -> Processes:
        return self.processes if self._sliced else ALONE

    def _state_of_data(self) -> Any:
        # Asked before it is iterated, a loader would start its workers.
        started = self._stateful and self._batches is not None
        return cloned(self.data.state_dict()) if started else self._restored

    def _read(self, generators_at_start: Any) -> tuple[Any, bool] | None:
        """This process's batch or `_END`, and whether all have one. None when none ever will."""
        # Restored to the very end of an epoch, the data is empty once.
        fresh = self._batches is None and self._restored is None and not self._spent
        while True:
            if self._batches is None and not self._spent:
                self._set_epoch()
                self._put_generators(generators_at_start)
                self._at_start = self._generator_states()
                self._batches = iter(self.data)
            batch = _END if self._spent else next(self._batches, _END)  # type: ignore[arg-type]
            self._spent = batch is _END
            some_have, some_lack = self.processes.any([not self._spent, self._spent])
            if some_have:
                return batch, not some_lack
            if fresh:
                return None
            self._epoch, self._spent, self._batches, fresh = self._epoch + 1, False, None, True

    def _own_or_stand_in(self, share: Batch | None) -> Batch:
        """A process whose epoch has ended early runs borrowed rows that count for nothing."""
        offered = share and to_device(slice_rows(share.data, share.rows, slice(0, 2)), CPU)
        lent = next(one for one in self.processes.gather(offered) if one is not None)
        return share or Batch(lent, 0, count_rows(lent))

    def _set_epoch(self) -> None:
        data, batch_sampler = self.data, getattr(self.data, "batch_sampler", None)
        parts: list[Any] = [data, getattr(data, "dataset", None), getattr(data, "sampler", None)]
        parts += [batch_sampler, getattr(batch_sampler, "sampler", None)]
        for part in {id(part): part for part in parts if hasattr(part, "set_epoch")}.values():
            part.set_epoch(self._epoch)

    def _check_start(self, batch: Any, position: dict[str, Any], saved: dict[str, Any]) -> None:
        self._started, kind = True, type(self.data).__name__
        if not self._stateful:
            warn(
                f"The data, a {kind}, has no state_dict, so a resume will not be exact: it "
                "starts the data again. An InputReader resumes exactly."
            )
        elif saved.get("digest", position["digest"]) != position["digest"]:
            warn(
                f"This resume is not exact: put back to its saved state, the data, a {kind}, gave "
                "another batch than it did then. Its rows have changed, or its state leaves "
                "something out, such as a shuffle buffer or a random generator."
            )
        if self.processes.size > 1:
            self._compare_processes(None if batch is _END else content_digest(batch)[0])

    def _compare_processes(self, digest: int | None) -> None:
        digests = [one for one in self.processes.gather(digest) if one is not None]
        if self._sliced and len(set(digests)) > 1:
            warn(
                "The processes read different batches from data that is taken to yield the global "
                "batch, so each drops all but its part of the rows. Give every process the same "
                "data, or use a DistributedSampler."
            )
        elif not self._sliced and len(set(digests)) < len(digests):
            warn(
                "Several processes read the same batch, so they train on identical rows. A stream "
                "must yield each process its own, by torch.distributed.get_rank()."
            )


def _has_sampler(data: Iterable[Any]) -> bool:
    return isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset)


def _length(data: Iterable[Any]) -> Any:
    try:
        return len(data) if isinstance(data, Sized) else None
    except TypeError:  # A DataLoader has a length only if its dataset does.
        return None
