"""Takes the readings at their moments, and hands those after a resume to the comparison."""

import functools
import pickle
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from glassrun._core.generators import Generator, is_generator
from glassrun._recording.resuming import readings, schedules
from glassrun._recording.resuming.comparing import Comparison
from glassrun._recording.resuming.memory import Memory, Reading, Save
from glassrun._recording.resuming.order import is_within_an_epoch
from glassrun._recording.state.states import weights_of
from glassrun._recording.state.survey import Survey
from glassrun._recording.watcher import Listener, Step, Watcher
from glassrun._util.patching import Patches

# A script that saves at every step is not surveyed each time.
_FREE_SECONDS, _SHARE = 0.3, 0.005


class Resumes(Listener):
    def __init__(self, watcher: Watcher, tell: Callable[[str, str], None]) -> None:
        """`tell` is given what was lost, in a few words, and a whole message."""
        self._watcher, self._tell = watcher, tell
        self._folders: tuple[Path, Path | None] | None = None
        self._look: Callable[[], Survey] = lambda: Survey({})
        self._memory: Memory | None = None
        self._comparison: Comparison | None = None
        self._save: Save | None = None  # The newest, until a step has followed it
        self._first: Reading | None = None  # Until the second epoch
        self._opening: tuple[int | None, Any] = (None, None)  # The first step's pass and data
        self._began_at, self._thread = 0, threading.current_thread()
        self._optimizers = weakref.WeakSet[Optimizer]()
        self._lead: Callable[[], Optimizer | None] = lambda: None  # Its rate is the step's.
        self._schedulers: list[weakref.ref[LRScheduler]] = []
        self._generators: dict[str, Generator] = {}
        self._surveying, self._start = 0.0, time.monotonic()
        self._unchosen_seed = torch.initial_seed()

    def install(self, patches: Patches) -> None:
        def watch(name: str, module: Any) -> None:
            patches.wrap(module, name, self._write)

        watch("save", torch.serialization)
        patches.replace(torch, "save", torch.serialization.save)
        # `safetensors.torch` may be half loaded, if it is what imports PyTorch.
        patches.after_import("safetensors", functools.partial(watch, "serialize_file"))
        watch("dump", pickle)
        self._watcher.listeners.append(self)

    def begin(
        self, run_dir: Path, step: int, replaced: Path | None, look: Callable[[], Survey]
    ) -> None:
        """At the first update, which follows `step`. The steps that it replaces are in a folder."""
        self._folders, self._began_at, self._look = (run_dir, replaced), step, look
        self._thread = threading.current_thread()

    def close(self) -> None:
        if comparison := self._comparison:
            self._comparison = None
            comparison.finish()

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        if self._folders and not self._memory:
            self._open(*self._folders)
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            if self._comparison:
                self._comparison.optimizer(
                    readings.key_of(optimizer), readings.moments_of(optimizer)
                )
        if self._comparison and self._watcher.number == self._began_at:
            self._comparison.scaler(self._scaler())
        # The script may have changed the state since it saved. A device is not waited for.
        if self._save and (not optimizer.state or weights_of(optimizer)[0].is_cpu):
            self._save.following = Reading(optimizers=_moments([optimizer]))

    def after_update(self, optimizer: Optimizer, step: Step) -> None:
        if step.updates > 1 or not (memory := self._memory):
            return
        self._lead = weakref.ref(optimizer)
        if step.number == self._began_at + 1:
            self._first_step(memory, step)
        elif self._first and self._has_begun_again(step):
            # What is seeded alike for every epoch repeats itself without any resume.
            now, first, self._first = self._read(step).generators, self._first, None
            first.generators = {k: one for k, one in first.generators.items() if now.get(k) != one}
            memory.keep_first(first)
        if save := self._save:
            self._save, moments = None, save.following.optimizers if save.following else []
            save.following = self._read(step)
            save.following.optimizers = moments
            memory.keep(save)
        if self._comparison:
            streams = readings.streams_of(self._all_generators())
            if not self._comparison.step(step, streams, self._watcher.loaders.count):
                self.close()

    def _open(self, run_dir: Path, replaced: Path | None) -> None:
        """Not in `begin`, where a failure would end the recording."""
        self._memory = memory = Memory(run_dir, step := self._began_at)
        if step:
            save = memory.resumed(step, replaced)
            self._comparison = Comparison(run_dir, memory.first(), save, self._tell)

    def _first_step(self, memory: Memory, step: Step) -> None:
        now = self._read(step)
        if self._comparison:
            is_unseeded = torch.initial_seed() == self._unchosen_seed
            self._watcher.pause()  # The copies of schedulers that it steps are not the script's.
            try:
                self._comparison.first_step(now, self._named_schedulers(), is_unseeded)
            finally:
                self._watcher.resume()
        else:
            self._first, self._opening = now, (_pass_of(step), step.data)
            memory.keep_first(now)

    def _has_begun_again(self, step: Step) -> bool:
        if step.fetches:
            return _pass_of(step) != self._opening[0]
        return type(step.data) is int and step.data == self._opening[1]

    def _write(self, original: Any, *arguments: Any, **options: Any) -> Any:
        is_ours = threading.current_thread() is self._thread and not self._watcher.is_paused
        if is_ours and not isinstance(next(iter(arguments), None), Tensor):
            self._watcher.tell("saving")
        return original(*arguments, **options)

    def saving(self) -> None:
        step = self._watcher.number
        if not self._memory or self._save or step == self._began_at:
            return
        lead, last = self._lead(), self._watcher.step
        reading = self._reading(lead and lead.param_groups[0].get("lr"), self._all_generators())
        reading.optimizers, reading.scaler = _moments(self._optimizers), self._scaler()
        self._save = Save(step, self._began_at, bool(last and is_within_an_epoch(last)), reading)
        self._memory.keep(self._save)

    def _read(self, step: Step) -> Reading:
        # The script may have replaced a generator, so one that was found earlier will not do.
        generators = self._all_generators() if self._survey() else readings.global_generators()
        return self._reading(step.rate, generators)

    def _reading(self, rate: Any, generators: dict[str, Generator]) -> Reading:
        numbers = {k: schedules.numbers_of(one) for k, one in self._named_schedulers().items()}
        return Reading(
            rate if type(rate) is float else None, numbers, readings.streams_of(generators)
        )

    def _survey(self) -> bool:
        start = time.monotonic()
        if self._surveying > _FREE_SECONDS + _SHARE * (start - self._start):
            return False
        found = self._look()
        self._schedulers = [weakref.ref(one) for one in found.each(LRScheduler).values()]
        self._generators = {
            f"`{'.'.join(str(key) for key in path[1:] if key != '_modules')}`": place.value
            for path, place in found.places.items()
            if is_generator(place.value)
        }
        self._surveying += time.monotonic() - start
        return True

    def _named_schedulers(self) -> dict[str, LRScheduler]:
        return schedules.by_name(one for held in self._schedulers if (one := held()))

    def _all_generators(self) -> dict[str, Generator]:
        return readings.global_generators() | self._generators

    def _scaler(self) -> dict[str, Any]:
        scaler = self._watcher.scaler()
        return scaler.state_dict() if scaler else {}


def _moments(optimizers: Any) -> list[tuple[str, dict[str, int]]]:
    return [(readings.key_of(one), readings.moments_of(one)) for one in optimizers]


def _pass_of(step: Step) -> int | None:
    return step.fetches[0].run.number if step.fetches else None
