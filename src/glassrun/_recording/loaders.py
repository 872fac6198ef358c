"""Follows each pass over a DataLoader, and can put one at any place of a recorded pass."""

import itertools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from numbers import Integral
from types import FrameType
from typing import Any, Protocol

from torch.utils.data import DataLoader

from glassrun._runs.recorded import plain_keys
from glassrun._torch.private import loops
from glassrun._util.patching import Patches

_MOST_WAITING = 4096


@dataclass(eq=False)
class Pass:
    """One iteration over a loader. It keeps neither the loader nor its workers alive."""

    number: int
    loader: "weakref.ref[DataLoader[Any]]"
    iterator: "weakref.ref[Any]"
    seed: int  # Its workers'
    position: int = 0  # The batches that it has given
    has_ended: bool = False
    trains: bool = False  # A backward pass has followed one of its batches.
    limit: int | None = None  # Set this to have it end early.
    waiting: deque["Fetch"] = field(default_factory=lambda: deque(maxlen=_MOST_WAITING))
    drawn: deque[Any] = field(default_factory=lambda: deque(maxlen=_MOST_WAITING))
    planned: Iterator[Any] | None = None  # Keys that replace the sampler's
    to_skip: int = 0
    source: Any = None  # An iterator that gives the batches in place of the script's own


@dataclass(eq=False, slots=True)
class Fetch:
    """One batch. `data` is there only while listeners hear of it, and they may replace it."""

    run: Pass
    position: int
    keys: Any  # What the sampler gave, or None for an iterable dataset
    data: Any
    digest: int = 0


def examples_in(fetches: Iterable[Fetch]) -> list[int] | None:
    """In the order in which they were drawn, or None unless the sampler gave numbers."""
    keys = [plain_keys(one.keys) for one in fetches]
    numbers = [k for one in keys for k in (one if isinstance(one, list | range) else [one])]
    return (
        list(map(int, numbers))
        if numbers and all(isinstance(k, Integral) for k in numbers)
        else None
    )


class Audience(Protocol):
    is_paused: bool

    def on_pass(self, run: Pass) -> None: ...

    def on_fetch(self, fetch: Fetch, caller: FrameType) -> None: ...

    def on_end_of_pass(self, run: Pass) -> None: ...


class Loaders:
    def __init__(self, audience: Audience) -> None:
        self.count = 0
        self._audience = audience
        self._passes: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
        self._moving: Pass | None = None

    def install(self, patches: Patches) -> None:
        patches.wrap(loops.LoaderIterator, "__init__", self._begin)
        patches.wrap(loops.LoaderIterator, loops.NEXT_EPOCH, self._begin_again)
        patches.wrap(loops.LoaderIterator, loops.NEXT_KEYS, self._next_keys)
        patches.wrap(loops.LoaderIterator, "__next__", self._next)

    def move(self, run: Pass, seed: int, keys: Iterable[Any], skipped: int, loaded: int) -> None:
        """Have `run` go on after `skipped + loaded` batches. `keys` follow the skipped ones.

        A worker's random numbers depend on the batches that it made before, which is why those
        may have to be `loaded`.
        """
        loader = run.loader()
        assert loader is not None
        run.seed, run.position, run.has_ended = seed, skipped, False
        run.planned, run.to_skip, run.source = iter(keys), skipped, None
        run.drawn.clear()
        self._moving = run
        try:
            run.source = loops.new_iterator(loader)
        finally:
            self._moving = None
        self._skip(run, getattr(type(run.source), loops.NEXT_KEYS).__wrapped__, run.source)
        for _ in itertools.islice(run.source, loaded):
            run.position += 1
            if run.drawn:
                run.drawn.popleft()

    def _begin(self, original: Callable[..., None], iterator: Any, loader: Any) -> None:
        original(iterator, loader)
        if run := self._moving:
            setattr(iterator, loops.WORKERS_SEED, run.seed)
            self._passes[iterator] = run
        elif not self._audience.is_paused:
            self._add(iterator, loader)

    def _begin_again(
        self, original: Callable[..., None], iterator: Any, loader: Any, first_iter: bool = False
    ) -> None:
        original(iterator, loader, first_iter)
        if not (first_iter or self._audience.is_paused):
            self._add(iterator, loader)

    def _add(self, iterator: Any, loader: Any) -> None:
        self.count += 1
        seed = getattr(iterator, loops.WORKERS_SEED)
        run = Pass(self.count, weakref.ref(loader), weakref.ref(iterator), seed)
        self._passes[iterator] = run
        self._audience.on_pass(run)

    def _next_keys(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        if (run := self._passes.get(iterator)) is None:
            return original(iterator)
        self._skip(run, original, iterator)
        keys = original(iterator)
        if run.planned and (planned := next(run.planned, None)) is not None:
            keys = planned
        run.drawn.append(keys)
        return keys

    def _skip(self, run: Pass, next_keys: Callable[[Any], Any], iterator: Any) -> None:
        """The sampler keeps in step, since it ends the pass, and may draw on a generator then."""
        while run.to_skip:
            run.to_skip -= 1
            next_keys(iterator)

    def _next(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        run = self._passes.get(iterator)
        if run is None or iterator is not run.iterator() or self._audience.is_paused:
            return original(iterator)
        try:
            if run.limit is not None and run.position >= run.limit:
                raise StopIteration
            data = original(iterator) if run.source is None else next(run.source)
        except StopIteration:
            if not run.has_ended:
                run.has_ended, run.source = True, None
                self._audience.on_end_of_pass(run)
            raise
        keys = run.drawn.popleft() if run.drawn else None
        fetch = Fetch(run, run.position, keys, data)
        run.position += 1
        self._audience.on_fetch(fetch, sys._getframe(2))
        data, fetch.data = fetch.data, None
        return data
