"""Follows the journal as it grows: writes TensorBoard's curves, and looks for spikes."""

import math
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from glassrun._core.journal import ENTRY, Entries
from glassrun._core.spikes import LEVEL_STEPS, NOISE_STEPS, Spike, find_spikes
from glassrun.summary import SummaryWriter

_TAGS = {"loss": "loss", "gradient_norm": "gradient_norm", "rate": "learning_rate"}
_MOST_WAITING, _MOST_SECONDS, _MOST_SPIKES = 160, 1.0, 10_000
# The steps that a limit depends on: the run's first, and the last
_FIRST, _PAST = 4, 2 * NOISE_STEPS


class Curves:
    def __init__(self, folder: Path, before: Entries, on_spike: Callable[[Spike], None]) -> None:
        self.spikes: list[Spike] = []
        self.is_finite = True  # Whether the latest loss is
        self._writer = SummaryWriter(folder, purge_step=len(before) + 1)
        self._on_spike, self._next_look = on_spike, 0.0
        self._waiting: dict[bytes, bytes] = {}  # Each entry by its step
        self.recent = _shortened(before)

    def add(self, entry: bytes) -> None:
        is_due = len(self._waiting) >= _MOST_WAITING or time.monotonic() >= self._next_look
        if is_due and entry[:4] not in self._waiting:  # The steps before it are whole.
            self._look()
        self._waiting[entry[:4]] = entry

    def close(self) -> None:
        self._look()
        self._writer.close()

    def _look(self) -> None:
        self._next_look = time.monotonic() + _MOST_SECONDS
        if not self._waiting:
            return
        new, self._waiting = np.frombuffer(b"".join(self._waiting.values()), ENTRY), {}
        entries = np.concatenate([self.recent, new])
        was_finite, self.is_finite = self.is_finite, math.isfinite(new["loss"][-1])
        shown = new["step"] % 10 ** max(0, len(str(new["step"][0])) - 4) == 0
        for found in find_spikes(entries) if was_finite or self.is_finite else ():
            step, last = entries["step"][[found.step - 1, found.last - 1]].tolist()
            shown = shown | ((new["step"] >= step) & (new["step"] <= last))
            if last >= new["step"][0]:
                self._note(found._replace(step=step, last=last))
        for name, tag in _TAGS.items():
            for step, value in zip(
                new["step"][shown].tolist(), new[name][shown].tolist(), strict=True
            ):
                self._writer.add_scalar(tag, value, step)
        self.recent = _shortened(entries)

    def _note(self, spike: Spike) -> None:
        known = self.spikes[-1] if self.spikes else None
        is_soon = known and spike.step - known.last <= LEVEL_STEPS and spike.level > known.limit
        if known and (spike.step <= known.last + 1 or (is_soon and math.isfinite(spike.peak))):
            self.spikes[-1] = known._replace(last=spike.last, peak=max(known.peak, spike.peak))
        elif len(self.spikes) < _MOST_SPIKES:
            self.spikes.append(spike)
            self._on_spike(spike)


def _shortened(entries: Entries) -> Entries:
    """Levels are found for four steps at a time, so steps are dropped in fours."""
    dropped = max(0, len(entries) - _FIRST - _PAST) // 4 * 4
    return np.concatenate([entries[:_FIRST], entries[_FIRST + dropped :]])
