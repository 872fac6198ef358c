"""Writes each step to the run at once, so that a kill loses none. A device is not waited for."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from glassrun._core.journal import ENTRY, JOURNAL, packed_entry
from glassrun._core.journal_writer import RowTransfer
from glassrun._recording.figures import Figure
from glassrun._recording.watcher import Step
from glassrun._runs.recorded import EXAMPLES, MARK, STEPS, Recorded, pack_draw, pack_mark

_SECONDS_BETWEEN_TRANSFERS = 1.0


class StepLog:
    """`on_written` is given each step's entry in the journal, again if an update joins it."""

    def __init__(self, run_dir: Path, after: int, on_written: Callable[[bytes], None]) -> None:
        self._on_written = on_written
        self._end = int(Recorded(run_dir).marks["end"][after]) if after else 0
        sizes = {
            JOURNAL: after * ENTRY.itemsize,
            STEPS: (after + bool(after)) * MARK.itemsize,
            EXAMPLES: self._end,
        }
        flags = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)
        self._files = [os.open(run_dir / name, flags, 0o666) for name in sizes]
        for file, size in zip(self._files, sizes.values(), strict=True):
            os.ftruncate(file, size)
            os.lseek(file, size, os.SEEK_SET)
        self._last = after
        self._rows: list[tuple[Any, ...]] = []
        self._transfers: list[RowTransfer] = []
        self._next_transfer = 0.0

    def add_start(self, weights: Figure, probe: Figure) -> None:
        self._add((0, 0.0, 0.0, 0.0, False, weights, probe, 0, 0))

    def add(self, step: Step, probe: Figure) -> None:
        if step.fetches and step.updates == 1:
            draws = [pack_draw(k.run.number, k.position, k.digest, k.keys) for k in step.fetches]
            self._end += os.write(self._files[2], b"".join(draws))
        figures = step.loss, step.gradient_norm, step.rate
        self._add((step.number, *figures, step.applied, step.data, probe, self._end, step.updates))

    def flush(self, wait: bool = True) -> None:
        if self._rows:
            self._transfers.append(RowTransfer(self._rows))
        self._rows, self._next_transfer = [], time.monotonic() + _SECONDS_BETWEEN_TRANSFERS
        while self._transfers and (wait or self._transfers[0].has_arrived()):
            for row in self._transfers.pop(0).rows():
                self._write(row)

    def close(self) -> None:
        self.flush()
        for file in self._files:
            os.close(file)

    def _add(self, row: tuple[Any, ...]) -> None:
        if not (self._rows or self._transfers or Tensor in map(type, row)):
            self._write(row)
            return
        self._rows.append(tuple(one.float() if type(one) is Tensor else one for one in row))
        if time.monotonic() >= self._next_transfer:
            self.flush(wait=False)

    def _write(self, row: tuple[Any, ...]) -> None:
        number, loss, norm, rate, applied, *mark = row
        journal, steps, _ = self._files
        if number and number == self._last:
            os.lseek(steps, -MARK.itemsize, os.SEEK_CUR)
            os.lseek(journal, -ENTRY.itemsize, os.SEEK_CUR)
        os.write(steps, pack_mark(*mark))
        if number:
            self._last = number
            os.write(journal, entry := packed_entry(number, loss, norm, rate, 1, 0, int(applied)))
            self._on_written(entry)
