"""Whether training draws fresh random numbers in each step, epoch and worker."""

import contextlib
import functools
import json
import os
import pickle
import random
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import get_worker_info

from glassrun._recording.fingerprints import digest_of
from glassrun._recording.loaders import Pass
from glassrun._recording.loop_checks.loop import Loop, Part
from glassrun._recording.source import Site
from glassrun._recording.watcher import Step
from glassrun._torch.private import loops

_GLOBALS: dict[str, tuple[Any, str, Callable[[], Any]]] = {
    "PyTorch's generator": (torch, "manual_seed", torch.get_rng_state),
    "NumPy's generator": (np.random, "seed", np.random.get_state),
    "Python's generator": (random, "seed", random.getstate),
}
_MOST_SEEDINGS = 48


@dataclass
class _Seeding:
    generator: str
    site: Site
    before: int
    after: int
    evaluations: int
    in_training: int | None = None  # The state at the next backward pass
    lineage: int = -1
    is_direct: bool = False  # No evaluation came between it and that pass.


class Seeds(Part):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._new: dict[str, _Seeding] = {}
        self._earlier: dict[tuple[str, Site], _Seeding] = {}
        self._count = 0
        for generator, (owner, name, _) in _GLOBALS.items():
            loop.patches.wrap(owner, name, functools.partial(self._seed, generator))

    def _seed(self, generator: str, original: Any, *arguments: Any, **options: Any) -> Any:
        loop = self.loop
        # A dataset may seed for each example.
        is_frequent = self._count <= _MOST_SEEDINGS and loop.recurs("seeds", self._count, times=24)
        if is_frequent or self._count > _MOST_SEEDINGS:
            return original(*arguments, **options)
        before = loop.safely(_state_of, generator)
        result = original(*arguments, **options)
        loop.safely(self._seeded, generator, before)
        return result

    def _seeded(self, generator: str, before: int) -> None:
        after, evaluations = _state_of(generator), self.loop.evaluations
        self._new[generator] = _Seeding(generator, Site.here(), before, after, evaluations)

    def backward(self, loss: Tensor) -> None:
        for seeding in self._new.values():
            if seeding.in_training is None:
                seeding.in_training = _state_of(seeding.generator)
                seeding.is_direct = seeding.evaluations == self.loop.evaluations

    def after_update(self, optimizer: Optimizer, step: Step) -> None:
        if not self._new:
            return
        new, self._new, self._count = self._new, {}, self._count + 1
        for now in new.values():
            now.lineage = self.loop.lineage
            first = self._earlier.get((now.generator, now.site))
            if not first or (first.lineage, first.after) != (now.lineage, now.after):
                self._earlier[now.generator, now.site] = now
                continue
            # One that is put back afterwards, or that training never draws on, does no harm.
            repeats = first.before != first.in_training == now.in_training
            draws = now.before != first.in_training
            if repeats and (draws or (now.is_direct and now.in_training != now.after)):
                self.loop.report(
                    "reseeding",
                    f"{now.generator} is given the same seed again at {now.site}, so training "
                    "repeats its random numbers: the same order, dropout or augmentation. Seed "
                    "once, before the loop, and give an evaluation a generator of its own.",
                )


class WorkerSeeds(Part):
    """Only for thorough checks. Forked workers tell which generators their first batch drew on."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._passes: dict[int, tuple[Pass, Site]] = {}
        self._notes: list[Any] = []
        self._uses: dict[tuple[Any, ...], tuple[int, int]] = {}
        self._has_told = False
        self._reader, self._writer = os.pipe()
        for end in (self._reader, self._writer):
            os.set_blocking(end, False)
            loop.patches.callback(os.close, end)
        loop.patches.wrap(loops.IndexedFetcher, "fetch", self._fetch)

    def pass_began(self, run: Pass) -> None:
        if getattr(run.loader(), "num_workers", 0) and len(self._passes) < 64:
            self._passes[run.number] = run, Site.here()

    def _fetch(self, original: Any, fetcher: Any, keys: Any) -> Any:
        if self._has_told or (worker := get_worker_info()) is None:
            return original(fetcher, keys)
        self._has_told = True
        held = dict(_generators_in("dataset", fetcher.dataset))
        before = _states_of(held)
        batch = original(fetcher, keys)
        for name, after in _states_of(held).items():
            if after != before[name]:
                # One that can be seeded for each example must also end alike.
                may_reseed = name in held and not isinstance(held[name], np.random.Generator)
                note = self.loop.watcher.loaders.count, worker.id, name, before[name]
                with contextlib.suppress(OSError):
                    os.write(
                        self._writer, f"{json.dumps([*note, may_reseed and after])}\n".encode()
                    )
        return batch

    def after_update(self, optimizer: Optimizer, step: Step) -> None:
        with contextlib.suppress(BlockingIOError):
            self._notes += map(json.loads, os.read(self._reader, 1 << 16).splitlines())
        for note in [one for one in self._notes if one[0] in self._passes]:
            number, worker, name, *states = note
            run, site = self._passes[number]
            if not run.trains:
                continue
            self._notes.remove(note)
            use = self._uses.setdefault((self.loop.lineage, site, name, *states), (number, worker))
            if use != (number, worker):
                self.loop.report(
                    "same-augmentation",
                    f"{'Each worker' if use[0] == number else 'In each epoch, a worker'} of the "
                    f"loader at {site} starts {name} from the same state, so the random "
                    "augmentation repeats. Seed it in `worker_init_fn` from "
                    "`torch.initial_seed()`, which differs for each worker and epoch.",
                )


def _state_of(generator: str) -> int:
    return _digest(_GLOBALS[generator][2]())


def _digest(state: Any) -> int:
    return digest_of(state) if isinstance(state, Tensor) else zlib.crc32(pickle.dumps(state))


def _states_of(held: dict[str, Any]) -> dict[str, int]:
    own = {k: v.get_state() if isinstance(v, torch.Generator) else v for k, v in held.items()}
    return {name: _state_of(name) for name in _GLOBALS} | {k: _digest(v) for k, v in own.items()}


def _generators_in(path: str, value: Any, depth: int = 5) -> Iterator[tuple[str, Any]]:
    value = getattr(value, "__self__", value) if callable(value) else value
    if type(value) in (np.random.Generator, np.random.RandomState, torch.Generator, random.Random):
        yield f"`{path}`", value
    elif depth and isinstance(value, list | tuple) and len(value) < 32:
        for number, item in enumerate(value):
            yield from _generators_in(f"{path}[{number}]", item, depth - 1)
    elif depth and hasattr(value, "__dict__") and not isinstance(value, type | type(os) | Tensor):
        for name, item in list(vars(value).items())[:64]:
            yield from _generators_in(f"{path}.{name}", item, depth - 1)
        for method in ("__getitem__", "__call__"):
            function = (
                getattr(type(value), method, None) if not hasattr(value, "__code__") else value
            )
            for name in getattr(getattr(function, "__code__", None), "co_names", ()):
                yield from _generators_in(name, function.__globals__.get(name), 0)  # type: ignore[union-attr]
