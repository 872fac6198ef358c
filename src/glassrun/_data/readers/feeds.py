"""From a step's number to this process's batch, for an InputReader or for any iterable."""

import functools
from collections.abc import Generator, Iterable
from typing import Any, Protocol

import torch
from torch.utils.data import IterableDataset

from glassrun._core.batch import Batch
from glassrun._data.readers.loaders import LoaderFeed, is_indexed
from glassrun._data.readers.mixing import MixedBatches, sources_changed
from glassrun._data.readers.mixture import Mixture
from glassrun._data.readers.reader import InputReader, reading_of
from glassrun._data.readers.streams import StreamFeed, slices, stream_once
from glassrun._torch.distributed.processes import Processes
from glassrun._torch.seeding import seed_globals, step_seed
from glassrun._util.errors import GlassrunError
from glassrun._util.order import derive_seed
from glassrun.records import Records


class Feed(Protocol):
    steps_per_epoch: float | None
    source: Any
    """What the examples can be looked up in, if anything."""
    resumes_exactly: bool
    """False for data whose position cannot be restored."""

    def batch(self, number: int) -> Batch | None:
        """The batch of step `number`, or None past the end. Every process asks for the same."""

    def per_process(self, number: int, batch: Batch, processes: int) -> tuple[Batch, ...]:
        """What each of that many processes would have been given, or () where that is unknown.

        One process asks this right after `batch(number)`, to replay a run of several.
        """

    def settings(self) -> dict[str, Any]:
        """What must stay the same for a run to resume."""

    def figures(self, after: int, last: int) -> dict[str, float]:
        """Curves of the data, for the steps from `after + 1` to `last`."""

    def state_after(self, number: int) -> dict[str, Any] | None:
        """This process's position after that step, if the number alone does not give it."""

    def go_on_after(self, number: int, states: list[Any]) -> None:
        """Take up what each process of the earlier attempt gave as its `state_after`."""

    def close(self) -> None: ...


def check_batches(data: object) -> None:
    indexed = isinstance(data, torch.utils.data.Dataset) and not isinstance(data, IterableDataset)
    if indexed or isinstance(data, Records | Mixture | dict) or not isinstance(data, Iterable):
        raise GlassrunError(
            f"The data must yield batches, and is a {type(data).__name__}. "
            "Wrap it: InputReader(data, batch_size=...)."
        )


def feed_for(
    data: Iterable[Any],
    seed: int,
    processes: Processes,
    device: torch.device,
    as_stream: bool = False,
) -> Feed:
    """`as_stream` reads as formats 1 and 2 did: a DataLoader's own way, and anew on a resume."""
    if isinstance(data, InputReader):
        return ReaderFeed(data, seed, processes, device)
    if is_indexed(data) and not as_stream:
        return LoaderFeed(data, seed, processes, device)
    return StreamFeed(data, seed, processes, device, catches_up=not as_stream)


def batches_once(data: Iterable[Any], group: Processes, device: torch.device) -> Generator[Batch]:
    if isinstance(data, InputReader):
        return reading_of(data).once(group, device)
    if is_indexed(data):
        return LoaderFeed(data, 0, group, device).once()
    return stream_once(data, group, device)


class ReaderFeed:
    """The step's number is all the state there is, but for the weights that a mixture has had."""

    resumes_exactly = True

    def __init__(
        self, reader: InputReader, seed: int, processes: Processes, device: torch.device
    ) -> None:
        self.reading, self.processes, self.device = reading_of(reader), processes, device
        self.plan, self.source = self.reading.plan(seed), self.reading.source
        self.steps_per_epoch: float | None = self.plan.steps_per_epoch
        self._seed, self._next = derive_seed("input", seed), 0
        self._batches: Generator[Batch] | None = None

    def batch(self, number: int) -> Batch:
        if self._batches is None or number != self._next:
            self.close()
            self._batches = self.reading.batches_from(
                self.plan, number - 1, self.processes, self.device
            )
        if self.reading.reader.transform:
            seed_globals(step_seed(self._seed, number - 1), self.device)
        self._next = number + 1
        return next(self._batches)

    def per_process(self, number: int, batch: Batch, processes: int) -> tuple[Batch, ...]:
        if self.reading.reader.transform:  # It sees the global batch.
            return slices(batch, processes)
        job = (number - 1, *self.plan.at(number - 1))
        groups, seed = (Processes(n, processes) for n in range(processes)), self.plan.order.seed
        deliver = functools.partial(self.reading.deliver, device=self.device, ahead=False)
        return tuple(part for group in groups for part in deliver(iter([job]), seed, group))

    def settings(self) -> dict[str, Any]:
        return self.reading.settings()

    def figures(self, after: int, last: int) -> dict[str, float]:
        return self.plan.figures(after, last) if isinstance(self.plan, MixedBatches) else {}

    def state_after(self, number: int) -> dict[str, Any] | None:
        return self.plan.state_after(number) if isinstance(self.plan, MixedBatches) else None

    def go_on_after(self, number: int, states: list[Any]) -> None:
        mixed = states[0] if "stages" in (states[0] or ()) else None
        if isinstance(self.plan, MixedBatches):
            self.close()
            self.plan.go_on_after(number, mixed)
        elif mixed and number and len(mixed["sources"]) > 1:
            raise sources_changed(mixed["sources"], ())

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()
            self._batches = None
