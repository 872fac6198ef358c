"""Filling the system's cache with what will soon be read. None of it changes what a read gives."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from glassrun.records._files import File

Job = TypeVar("Job")
_ROWS_AT_ONCE, _BATCHES_AT_ONCE = 4096, 64
_STRETCH_BYTES, _SWEEP_SECONDS = 32 << 20, 1.0
_PATIENCE = 16  # How many times as long as its own read a reader may wait for the sweep


def announced(jobs: Iterable[Job], rows: int, tell: Callable[[list[Job]], None]) -> Iterator[Job]:
    """The same jobs, of about `rows` each. `tell` hears of them in groups, before their turn."""
    group = min(_BATCHES_AT_ONCE, max(1, _ROWS_AT_ONCE // rows))
    coming: deque[Job] = deque()
    for count, job in enumerate(jobs, 1):
        coming.append(job)
        if count % group == 0:
            tell(list(coming)[-group:])
        if count % 2 or len(coming) > 2 * group:  # The lead grows slowly, so that no job waits.
            yield coming.popleft()
    yield from coming


def blocks_from_disk() -> int:
    """How much this thread has had to fetch, where the system can both tell and read ahead."""
    if sys.platform != "linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock


def memory() -> int:
    if sys.platform == "win32":
        return 0
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _room_in_cache() -> int:
    """Half the memory, or half of what a container or a scheduler allows."""
    limits, lines = [memory()], []
    with suppress(OSError):
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    for own in (Path(line.split(":/", 1)[-1]) for line in lines):
        for group in (own, *own.parents):
            for name in (f"{group}/memory.max", f"memory/{group}/memory.limit_in_bytes"):
                with suppress(OSError, ValueError):
                    limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits) // 2


class Errand:
    """A thread for work that may be left undone, as it is while earlier work is under way."""

    _thread = threading.Thread()

    def start(self, work: Callable[..., None], *arguments: Any) -> None:
        if not self._thread.is_alive():
            thread = threading.Thread(None, work, "glassrun-ahead", arguments, daemon=True)
            with suppress(RuntimeError):  # No more threads are allowed.
                thread.start()
                self._thread = thread

    def wait(self, seconds: float) -> None:
        if self._thread.is_alive():
            self._thread.join(seconds)


class Sweep:
    """One pass through files that the cache can hold, for as long as a reader misses them there.

    An epoch wants every byte, and a disk gives them many times as quickly in order.
    """

    _errand = Errand()  # Two at once would not be in order.
    _until = _last_read = 0.0

    def __init__(self, files: list[File]) -> None:
        self._files = files

    @cached_property
    def _left(self) -> deque[tuple[str, int]]:
        files = self._files if sum(file.size for file in self._files) <= _room_in_cache() else []
        return deque((one.path, at) for one in files for at in range(0, one.size, _STRETCH_BYTES))

    def go_on(self) -> None:
        if self._left:
            self._until = time.monotonic() + _SWEEP_SECONDS
            self._errand.start(self._run)

    def give_way(self, started: float) -> None:
        """After a scattered read. If those take most of the reader's time, it waits for the sweep.

        Each one leaves pages in the sweep's path, and so cuts its long requests short.
        """
        if started < self._until and self._left:
            if (taken := time.monotonic() - started) > started - self._last_read:
                self.go_on()
                self._errand.wait(min(_SWEEP_SECONDS / 2, _PATIENCE * taken))
            self._last_read = time.monotonic()

    def _run(self) -> None:
        # One small buffer many times over, so that a long read needs neither memory nor the GIL.
        buffers = [bytearray(_STRETCH_BYTES // 128)] * 128
        with suppress(OSError, IndexError):
            while sys.platform == "linux" and time.monotonic() < self._until:
                path, at = self._left.popleft()
                with Path(path).open("rb", 0) as file:
                    os.preadv(file.fileno(), buffers, at)
