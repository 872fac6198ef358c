"""Decides when a script's state is copied, and which copies go to the run.

The newest two stay in memory, since a spike shows only once the state from before it is gone.
"""

import functools
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from glassrun._core.program import State
from glassrun._core.spikes import LEVEL_STEPS
from glassrun._recording.state.states import on_host, size_of
from glassrun._runs.retention import Earlier
from glassrun._runs.states import write_state
from glassrun._runs.store import Store

_FEWEST_STEPS, _SHARE_OF_TIME, _FREE_SECONDS = 24, 0.005, 0.05
_STEPS_AMONG_PROCESSES = 100  # They must all choose the same steps, so no clock may decide.
_GROWTH = 1.015  # A late step is then within so much of the run from a snapshot.
_MOST_KEPT, _MOST_SPIKES = 64, 32


class _Copy(NamedTuple):
    state: State
    events: list[Any]


class Snapshots:
    def __init__(self, store: Store, gigabytes: float, starts: set[int], in_step: bool) -> None:
        """`starts` are the first steps after resumes. `in_step` is for one of several processes."""
        self.failure: Exception | None = None
        self.too_large = 0  # The bytes of a state that did not fit
        self._earlier = Earlier(store.path, gigabytes)
        self._starts, self._in_step = starts, in_step
        self._before_spikes: deque[int] = deque(maxlen=_MOST_SPIKES)
        self._ring: deque[_Copy] = deque(maxlen=2)
        self._stored: set[int] = set()
        self._last = self._last_stored = 0
        self._not_before = -math.inf
        self._writer = ThreadPoolExecutor(1, "glassrun")
        self._writing: Future[None] | None = None

    def is_due(self, step: int) -> bool:
        if self._in_step:
            return step % _STEPS_AMONG_PROCESSES == 0 and step >= self._last_stored * _GROWTH
        if step < self._last + _FEWEST_STEPS or time.monotonic() < self._not_before:
            return False
        return not self.too_large and (self._writing is None or self._writing.done())

    def take(self, step: int, state_of: Callable[[], State]) -> None:
        began, self._last = time.perf_counter(), step
        state = state_of()
        if (size := size_of(state)) > self._earlier.most_bytes:
            self.too_large = size
            return
        if len(self._ring) == self._ring.maxlen:
            self._ring.popleft()
        self._ring.append(copy := _Copy(*on_host(state)))
        if step in self._starts or step >= self._last_stored * _GROWTH:
            self._last_stored = step
            self._keep(copy)
        if step > 1:  # The first has had to load code and fill caches.
            self._charge(time.perf_counter() - began)

    def withdraw(self, step: int) -> None:
        """A further update has joined the step, so its snapshot is of no boundary."""
        if self._ring and self._ring[-1].state.step == step:
            self._ring.pop()
            self._stored.discard(step)
            self.later(functools.partial(self._earlier.remove, [self._earlier.path(step)]))

    def keep_before(self, spike: int) -> int:
        """Far enough before it for `explain`. Gives the step from which batches are of use."""
        copies = [one for one in self._ring if one.state.step < spike - LEVEL_STEPS - 2]
        if copies and not self._in_step:
            self._keep(copies[-1])
        step = max((one for one in self._stored if one < spike - LEVEL_STEPS - 2), default=0)
        self._before_spikes.append(step)
        return step

    def _charge(self, seconds: float) -> None:
        """Unspent time is saved up for a while only, or a pause would be followed by a burst."""
        saved_up = time.monotonic() - _FREE_SECONDS / _SHARE_OF_TIME
        self._not_before = max(self._not_before, saved_up) + seconds / _SHARE_OF_TIME

    def later(self, job: Callable[[], None]) -> None:
        try:
            self._writing = self._writer.submit(self._work, job)
        except RuntimeError:  # Python is exiting, and has waited for the earlier jobs.
            self._work(job)

    def close(self) -> None:
        if self._ring:
            self._keep(self._ring[-1])
        self._writer.shutdown()

    @property
    def left_out(self) -> list[str]:
        return self._ring[-1].state.summary["left_out"] if self._ring else []

    def _keep(self, copy: _Copy) -> None:
        if copy.state.step not in self._stored:
            self._stored.add(copy.state.step)
            self.later(
                functools.partial(self._write, copy, {0, *self._starts, *self._before_spikes})
            )

    def _write(self, copy: _Copy, wanted: set[int]) -> None:
        for event in copy.events:
            event.synchronize()
        write_state(self._earlier.path(copy.state.step), copy.state)
        self._earlier.thin([self._last], wanted, _MOST_KEPT)

    def _work(self, job: Callable[[], None]) -> None:
        began = time.thread_time()
        try:
            job()
        except Exception as error:
            self.failure = error
        if self._last > 1:
            self._charge(time.thread_time() - began)
