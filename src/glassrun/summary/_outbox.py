"""Takes events from the caller's threads to the disk, in bulk and in the background."""

import atexit
import os
import re
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from glassrun._util.errors import warn
from glassrun._util.files import sync_directory, sync_file
from glassrun.summary._codec import codec

# Wall time, step, tag, and a float (a scalar), the rest of an Event, or a function giving either.
Pending = tuple[float, int, bytes, float | bytes | Callable[[], float | bytes]]

EVENT_SIZE = 160  # About what Python needs to hold one pending scalar.
BULK_SIZE = 1 << 20  # This much is worth writing before the period ends.
MAX_SIZE = 32 << 20  # Past this, callers wait for the disk.
FORKED_SUFFIX = ".forked"  # Tells readers that a file goes with the others and is no restart.
_FILE_VERSION = b"\x1a\x0dbrain.Event:2"
_SESSION_START = b"\x3a\x02\x08\x01"


class EventFile:
    """One run's file. It is open only while being written, so runs cost no descriptors."""

    def __init__(self, folder: Path, suffix: str, purge_step: int | None) -> None:
        self.folder, self.suffix, self.purge_step = folder, suffix, purge_step
        self.pending: list[Pending] = []
        self.path: Path | None = None
        self._unwritten = b""
        self._size = self._synced_size = 0

    def create(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        path = _claim_last_name(self.folder, self.suffix)
        header: list[Pending] = [(time.time(), 0, b"", _FILE_VERSION)]
        if self.purge_step is not None:
            # TensorBoard's Python loader ignores a run's first START, so one is not enough.
            header += [(time.time(), self.purge_step, b"", _SESSION_START)] * 2
        self._unwritten = codec.encode_events(header)
        self.path, self.purge_step, self._size, self._synced_size = path, None, 0, 0

    def write(self, sync: bool) -> None:
        """Events are dropped only once written, and at a known offset, so a retry is harmless."""
        if self.pending and self.path is None:
            self.create()
        if count := len(self.pending):
            self._unwritten += codec.encode_events(self.pending[:count])
            del self.pending[:count]
        end = self._size + len(self._unwritten)
        if self.path is None or end == (self._synced_size if sync else self._size):
            return
        try:
            # Unbuffered, so that a child forked just now has nothing of ours to flush.
            with self.path.open("r+b", buffering=0) as file:
                file.seek(self._size)
                rest = memoryview(self._unwritten)
                while rest:
                    rest = rest[file.write(rest) :]
                if sync:
                    sync_file(file.fileno())
        except OSError as error:
            message = f"Cannot write summaries: {error.strerror}"
            raise OSError(error.errno, message, str(self.path)) from error
        self._size, self._unwritten = end, b""
        if sync:
            if not self._synced_size:
                sync_directory(self.folder)
            self._synced_size = end

    def begin_again(self) -> None:
        warn(f"{self.path} was deleted. Summaries from here on go to a new file.")
        unwritten = self._unwritten
        self.create()
        self._unwritten += unwritten

    def drop_pending(self) -> None:
        self.pending.clear()
        self._unwritten = b""

    def disown(self) -> None:
        """Leave the file and what is pending to the parent process."""
        self.pending.clear()
        self.path, self.purge_step, self._unwritten = None, None, b""
        self.suffix = self.suffix.removesuffix(FORKED_SUFFIX) + FORKED_SUFFIX


def _claim_last_name(folder: Path, suffix: str) -> Path:
    """Create a file that sorts after the others, for that is the order in which they load."""
    writer = f"{socket.gethostname()}.{os.getpid()}.0{suffix}"
    while True:
        last = max((path.name for path in folder.glob("*tfevents*")), default="")
        seconds = int(time.time())
        if stamp := re.match(r"events\.out\.tfevents\.(\d{10})", last):
            seconds = max(seconds, int(stamp[1]) + 1)
        name = f"events.out.tfevents.{seconds:010}.{writer}"
        path = folder / (name if name > last else f"{last}.0{suffix}")
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            continue
        return path


class Outbox:
    """The pending events of one writer. A thread exists only while some are waiting."""

    def __init__(self, folder: Path, suffix: str, purge_step: int | None, period: float) -> None:
        self.folder, self._suffix, self._purge_step = folder, suffix, purge_step
        self._period = period
        self._complain: Callable[[OSError], None] | None = None
        self._files: dict[str, EventFile] = {}
        self._reset(write_through=period <= 0)
        self._open()

    def _open(self) -> None:
        self.file(".").create()
        self.drain()
        _outboxes.add(self)
        # multiprocessing ends its forked workers without running atexit.
        if "multiprocessing.util" in sys.modules:
            from multiprocessing import parent_process, util

            if parent_process() is not None:
                util.Finalize(None, _drain_at_exit, exitpriority=0)

    def _reset(self, write_through: bool) -> None:
        self.error: Exception | None = None
        self.write_through = write_through
        self.lock = threading.RLock()
        self._hurry = threading.Event()
        self._size = 0
        self._scheduled = self._draining = False

    def tolerate(self, complain: Callable[[OSError], None]) -> None:
        """Report errors of the disk to `complain`, and go on. A deleted file is begun again."""
        self._complain = complain

    def _drop_pending(self) -> int:
        for file in self._files.values():
            file.drop_pending()
        return self._size

    def file(self, run: str) -> EventFile:
        return self._files.get(run) or self._files.setdefault(
            run, EventFile(self.folder / run, self._suffix, self._purge_step)
        )

    def put(self, file: EventFile, event: Pending, size: int = EVENT_SIZE) -> None:
        if self._size > MAX_SIZE:
            self.drain()
        file.pending.append(event)
        self._size += size
        if not self._scheduled:
            self._schedule()
        if self._size > BULK_SIZE and not self._hurry.is_set():
            self._hurry.set()
        if self.error is not None:
            self.raise_error()

    def _schedule(self) -> None:
        if self.write_through or _exiting.is_set():
            self.drain()
            return
        self._scheduled = True
        try:
            threading.Thread(target=self._drain_later, name="summaries", daemon=True).start()
        except RuntimeError:  # The interpreter is shutting down, or out of threads.
            self._scheduled = False
            self.drain()

    def _drain_later(self) -> None:
        self._hurry.wait(self._period)
        with self.lock:
            self._hurry.clear()
            self._scheduled = False
            try:
                self.drain()
            except Exception as error:
                self.error = error

    def drain(self, *, sync: bool = False, close: bool = False) -> None:
        with self.lock:
            if self._draining:  # A signal handler has interrupted this very thread.
                return
            self._draining = True
            try:
                size, failures = self._size, []
                for file in list(self._files.values()):
                    try:
                        if self._complain and file.path and not file.path.exists():
                            file.begin_again()
                        file.write(sync)
                    except OSError as error:  # One run's trouble must not hold up the others.
                        failures.append(error)
                    else:
                        file.path = None if close else file.path
                if failures:
                    self.error = None
                    if self._complain is None:
                        raise failures[0]
                    self._complain(failures[0])
                    size = self._drop_pending() if size > MAX_SIZE else 0
                self._size -= size
            finally:
                self._draining = False

    def raise_error(self) -> None:
        """Report what went wrong in the background."""
        error, self.error = self.error, None
        if error is not None:
            raise error

    def after_fork(self) -> None:
        # A forked child often ends in os._exit or by a signal, with no chance to flush.
        self._reset(write_through=True)
        self._suffix = self._suffix.removesuffix(FORKED_SUFFIX) + FORKED_SUFFIX
        self._purge_step = None
        for file in self._files.values():
            file.disown()


class Wastebasket(Outbox):
    """Makes no file, and drops every event."""

    def _open(self) -> None:
        pass

    def put(self, file: EventFile, event: Pending, size: int = EVENT_SIZE) -> None:
        pass


_outboxes: weakref.WeakSet[Outbox] = weakref.WeakSet()
_exiting = threading.Event()


def drain_all_in(folder: Path) -> None:
    for outbox in list(_outboxes):
        if outbox.folder == folder:
            outbox.drain()


@atexit.register
def _drain_at_exit() -> None:
    _exiting.set()
    for outbox in list(_outboxes):
        outbox._scheduled = False
        try:
            outbox.drain()
        except OSError as error:
            warn(f"Some summaries were lost at exit. {error}")


def _after_fork() -> None:
    for outbox in _outboxes:
        outbox.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
