"""Sees to it that a replayed script is given the batches that it had."""

import itertools
import weakref
from pathlib import Path
from typing import Any

import torch

from glassrun._recording.counters import Counters
from glassrun._recording.fingerprints import digest_of
from glassrun._recording.kept_batches import kept_batch
from glassrun._recording.loaders import Fetch, Pass
from glassrun._recording.state.states import Misfit
from glassrun._recording.watcher import Listener, Watcher
from glassrun._runs.recorded import Draw, Recorded
from glassrun._torch.nested import refilled, tensors_in
from glassrun._torch.seeding import globals_preserved


class RecordedData(Listener):
    def __init__(self, watcher: Watcher, folder: Path, counters: Counters) -> None:
        self.recorded = Recorded(folder)
        self._watcher, self._folder, self._counters = watcher, folder, counters
        self._skipped: dict[Pass, int] = {}  # Whose workers have not made the earlier batches
        self._loaders = weakref.WeakKeyDictionary[Any, Any]()  # The script may let go of them.

    def pass_began(self, run: Pass) -> None:
        self._loaders[run.iterator()] = run.loader()

    def move(self, step: int, passes: list[Any], pass_count: int) -> None:
        """To where the loaders were after that step."""
        training = self._watcher.attribution.training
        if len(training) != len(passes) or any(one.loader() is None for one in training):
            raise Misfit
        self._skipped.clear()
        for run, (number, seed, position, waiting) in zip(training, passes, strict=True):
            run.number, run.seed = number, seed
            ahead = self.recorded.rest_of_pass(number, position - waiting, step + 1)
            run.waiting.clear()
            for draw in itertools.islice(ahead, waiting):
                run.waiting.append(Fetch(run, draw.position, draw.keys, None, draw.digest))
            is_numbered = not isinstance(run.loader().dataset, torch.utils.data.IterableDataset)  # type: ignore[union-attr]
            self._restart(run, step + 1, position, skip=is_numbered)
        self._watcher.loaders.count = pass_count

    def fetched(self, fetch: Fetch) -> None:
        self._counters.fetches += 1
        run, step = fetch.run, self._watcher.number + 1
        is_in_doubt = run in self._skipped or run.trains or not fetch.position
        if not (is_in_doubt and (draw := self._draw(fetch, step))) or draw.digest == fetch.digest:
            return
        kept = kept_batch(self._folder, step, (run.number, fetch.position))
        if kept and len(kept) == len(tensors_in(fetch.data)):
            same = refilled(fetch.data, kept)
            if digest_of(same) == draw.digest:
                fetch.data, fetch.keys = same, draw.keys
                return
        if self._skipped.pop(run, None):  # A worker's random numbers depend on its earlier batches.
            with globals_preserved():
                self._restart(run, step, fetch.position, skip=False)
                fetch.data = next(run.source)
            run.position += 1
            run.drawn.popleft()

    def _draw(self, fetch: Fetch, step: int) -> Draw | None:
        """A loop may fetch a batch a step ahead."""
        draws = (draw for number in (step, step + 1) for draw in self.recorded.draws(number))
        return next((one for one in draws if one[:2] == (fetch.run.number, fetch.position)), None)

    def _restart(self, run: Pass, step: int, position: int, skip: bool) -> None:
        skipped = position if skip else 0
        keys = (one.keys for one in self.recorded.rest_of_pass(run.number, skipped, step))
        try:
            self._watcher.loaders.move(run, run.seed, keys, skipped, position - skipped)
        except StopIteration:  # The data has become shorter.
            raise Misfit from None
        if skip and run.loader().num_workers:  # type: ignore[union-attr]
            self._skipped[run] = position
