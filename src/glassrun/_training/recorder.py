"""Writes down what it takes to replay a run: each sitting's settings, and each step's figures."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from glassrun._core.journal import HOOK_BITS, entries_of, sync_journal, write_entries
from glassrun._runs.checkpoints import Checkpoint
from glassrun._runs.history import History, Sitting
from glassrun._runs.retention import Earlier
from glassrun._runs.tensor_files import pack
from glassrun._torch.modules import named_state
from glassrun._torch.transfers import has_streams
from glassrun._training.program import Program
from glassrun._training.reporting import write_errors_tolerated
from glassrun._training.skips import skipping
from glassrun._training.step import Step

_SECONDS_BETWEEN_WRITES = 1.0
Row = tuple[Any, ...]


def hook_bits(names: list[str]) -> dict[str, int]:
    return {name: 1 << place for place, name in enumerate(names[:HOOK_BITS])}


def row_of(step: Step, program: Program, hooks: int = 0) -> Row:
    """A step's journal entry. Its figures may be tensors that a device is still working on."""
    outcome = step._outcome
    loss, norm = outcome.metrics["loss"].compute(), outcome.gradient_norm()
    factor = program.state.optimizers.factor(step.number)
    return step.number, loss, norm, outcome.rates[0], factor, hooks, outcome.applied


class _Transfer:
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


class Recorder:
    """Every process has one, and only the first writes."""

    def __init__(
        self, run_dir: Path, program: Program, checkpoint: Checkpoint | None, gigabytes: float
    ) -> None:
        self._run_dir, self._program, self._checkpoint = run_dir, program, checkpoint
        processes = program.engine.forward.processes
        self._writes = processes.rank == 0
        self.earlier = Earlier(run_dir, gigabytes)
        self._history = processes.on_first(
            lambda: History.read(run_dir) if checkpoint else History()
        )
        program.feed = skipping(program.feed, self._history.forks, processes)
        self._bits = hook_bits(list(program.hooks.hooks))
        self._rows: list[Row] = []
        self._transfers: list[_Transfer] = []
        self._next_write = 0.0

    def begin(self, config: Mapping[str, Any]) -> None:
        """Forget what lies past the restored step, and note this sitting's settings."""
        state, saved = self._program.state, self._checkpoint
        schedulers = pack(state.schedulers.state_dict()["initial"])
        sitting = Sitting(
            after=state.number,
            settings=dict(config),
            optimizers=pack(state.optimizers.initial).structure,
            schedulers=None if schedulers.tensors else schedulers.structure,
            follows_an_end=bool(saved and saved.state["finished"]),
            epoch=(self._program.feed.state_after(state.number) or {}).get("epoch", 0),
        )
        history = self._history.until(state.number)
        history.sittings.append(sitting)
        history.write(self._run_dir)
        write_entries(self._run_dir, entries_of([]), after=state.number)
        self.earlier.forget_from(state.number + bool(saved))

    def can_keep_start(self) -> bool:
        """A module that arrives built, or a stream's position, cannot be had again otherwise."""
        state = self._program.state
        tensors = [one for one in named_state(state.model).values() if isinstance(one, Tensor)]
        if self._checkpoint or any(map(nn.parameter.is_lazy, tensors)):
            return False
        size = sum(one.numel() * one.itemsize for one in tensors)
        return size * (2 if state.average else 1) < self.earlier.most_bytes

    def note(self, step: Step) -> None:
        if self._writes or self._program.engine.forward.sharded:  # Its norm takes every process.
            owed = self._program.hooks.owed
            due = sum(self._bits.get(name, 0) for name in owed) if owed else 0
            self._rows.append(row_of(step, self._program, due))
            if time.monotonic() >= self._next_write:
                self.write(wait=False)

    def write(self, wait: bool = True) -> None:
        self._next_write = time.monotonic() + _SECONDS_BETWEEN_WRITES
        if self._rows and self._writes:
            self._transfers.append(_Transfer(self._rows))
        self._rows = []
        with write_errors_tolerated():
            while self._transfers and (wait or self._transfers[0].has_arrived()):
                rows = self._transfers.pop(0).rows()
                write_entries(self._run_dir, entries_of(rows), after=rows[0][0] - 1)

    def sync(self) -> None:
        """From the thread that saves, so that no checkpoint is on the disk before its steps are."""
        with suppress(OSError):
            sync_journal(self._run_dir)
