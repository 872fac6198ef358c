"""Writes each step's figures to the journal, without waiting for the device."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from glassrun._core.journal import Entries, entries_of, write_entries
from glassrun._core.program import StepResult
from glassrun._torch.transfers import has_streams
from glassrun._util.errors import write_errors_tolerated

_SECONDS_BETWEEN_WRITES = 1.0
Row = tuple[Any, ...]


class JournalWriter:
    """`on_written` is given the entries as they reach the host."""

    def __init__(
        self, run_dir: Path, on_written: Callable[[Entries], None] = lambda entries: None
    ) -> None:
        self._run_dir, self._on_written = run_dir, on_written
        self._rows: list[Row] = []
        self._transfers: list[RowTransfer] = []
        self._next_write = 0.0

    def add(self, number: int, result: StepResult, factor: float = 1.0, hooks: int = 0) -> None:
        figures = result.loss, result.gradient_norm, result.rates[0]
        self._rows.append((number, *figures, factor, hooks, result.applied))
        if time.monotonic() >= self._next_write:
            self.write(wait=False)

    def write(self, wait: bool = True) -> None:
        self._next_write = time.monotonic() + _SECONDS_BETWEEN_WRITES
        if self._rows:
            self._transfers.append(RowTransfer(self._rows))
        self._rows = []
        while self._transfers and (wait or self._transfers[0].has_arrived()):
            entries = entries_of(self._transfers.pop(0).rows())
            with write_errors_tolerated():
                write_entries(self._run_dir, entries, after=int(entries["step"][0]) - 1)
            self._on_written(entries)


class RowTransfer:
    """Rows on their way to the host, all in one copy for each device."""

    def __init__(self, rows: list[Row]) -> None:
        self._rows, self._copies, self._events = rows, {}, []
        tensors: dict[torch.device, list[Tensor]] = {}
        # Steps are alike, so rows of plain numbers need not be looked through.
        if any(isinstance(value, Tensor) for value in (*rows[0], *rows[-1])):
            for one in (value for row in rows for value in row if isinstance(value, Tensor)):
                if not one.is_cpu:
                    tensors.setdefault(one.device, []).append(one)
        for device, own in tensors.items():
            joined = torch.stack([one.detach().reshape(()) for one in own])
            queued = has_streams(device)
            self._copies[tuple(map(id, own))] = joined.to("cpu", non_blocking=queued)
            if queued:
                stream = torch.get_device_module(device).current_stream(device)
                self._events.append(stream.record_event())

    def has_arrived(self) -> bool:
        return all(event.query() for event in self._events)

    def rows(self) -> list[Row]:
        for event in self._events:
            event.synchronize()
        copies = self._copies.items()
        values = {k: v for keys, one in copies for k, v in zip(keys, one.tolist(), strict=True)}
        if not values:
            return self._rows
        return [tuple(values.get(id(one), one) for one in row) for row in self._rows]
