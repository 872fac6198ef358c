"""One interface over what a trainer or evaluator can be fed: an InputReader, or any iterable."""

from collections.abc import Generator, Iterable, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from glassrun._distributed.processes import Processes
from glassrun._input.reader import InputReader, Share, rows_or_stand_ins
from glassrun._torch.nested import as_tensor, count_rows, map_leaves, slice_rows, to_device
from glassrun._util.errors import GlassrunError, warn
from glassrun.records import Records


def check_batches(data: object) -> None:
    indexed = isinstance(data, torch.utils.data.Dataset) and not isinstance(data, IterableDataset)
    if indexed or isinstance(data, Records | dict) or not isinstance(data, Iterable):
        raise GlassrunError(
            f"The data must yield batches, and is a {type(data).__name__}. "
            "Wrap it: InputReader(data, batch_size=...)."
        )


def shares_once(data: Iterable[Any], group: Processes, device: torch.device) -> Generator[Share]:
    if isinstance(data, InputReader):
        return data._shares_once(group, device)
    return (_share_of(batch, data, group, device) for batch in data)


def _share_of(batch: Any, data: Iterable[Any], group: Processes, device: torch.device) -> Share:
    batch = to_device(map_leaves(as_tensor, batch), device)
    total_rows = count_rows(batch)
    if group.size == 1 or not _same_on_every_process(data):
        return Share(batch, total_rows, total_rows * group.size)
    part, rows = rows_or_stand_ins(group, total_rows)
    return Share(slice_rows(batch, total_rows, part), rows, total_rows)


def _same_on_every_process(data: Iterable[Any]) -> bool:
    if isinstance(data, DataLoader):
        sampler = getattr(data.batch_sampler, "sampler", data.sampler)
        return not (isinstance(data.dataset, IterableDataset) or hasattr(sampler, "num_replicas"))
    return isinstance(data, Sequence)


class ReaderFeed:
    """Training batches from an InputReader. The step is all the state there is."""

    def __init__(self, reader: InputReader, seed: int) -> None:
        self.reader, self.plan = reader, reader._plan(seed)
        self.steps_per_epoch: float | None = self.plan.steps_per_epoch

    def settings(self) -> dict[str, Any]:
        return self.reader._settings()

    def shares(self, start: int, group: Processes, device: torch.device) -> Generator[Share]:
        return self.reader._shares(self.plan, start, group, device)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class IterableFeed:
    """Training batches from an iterable, which is started again each time it ends."""

    def __init__(self, data: Iterable[Any]) -> None:
        self.data: Any = data
        self.epoch = 0
        self.stateful = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
        try:
            self.steps_per_epoch: float | None = len(data) if isinstance(data, Sized) else None
        except TypeError:  # A DataLoader has a length only if its dataset does.
            self.steps_per_epoch = None

    def settings(self) -> dict[str, Any]:
        is_global = isinstance(self.data, DataLoader) and _same_on_every_process(self.data)
        return {"batch_size": self.data.batch_size} if is_global else {}

    def shares(self, start: int, group: Processes, device: torch.device) -> Generator[Share]:
        if not self.stateful:
            warn(
                f"The data, a {type(self.data).__name__}, has no state_dict, so a resume will not "
                "be exact: it starts the data again. An InputReader resumes exactly."
            )
        may_be_empty = self.stateful  # It may have been restored to the very end of an epoch.
        while True:
            if hasattr(getattr(self.data, "sampler", None), "set_epoch"):
                self.data.sampler.set_epoch(self.epoch)
            empty = True
            for batch in self.data:
                empty = False
                yield _share_of(batch, self.data, group, device)
            if empty and not may_be_empty:
                return
            may_be_empty = False
            self.epoch += 1

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "data": self.data.state_dict() if self.stateful else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch = state.get("epoch", 0)
        if self.stateful and state.get("data") is not None:
            self.data.load_state_dict(state["data"])
