"""Locks that end with their process: on one machine by the kernel, across machines by a lease."""

import errno
import json
import os
import socket
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from glassrun._util.files import TEMPORARY_SUFFIX

RENEWAL_SECONDS, LEASE_SECONDS = 5.0, 20.0
_CLOCKS_DIFFER_BY_LESS = 120.0
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class ProcessLock:
    """A lock on a file that ends with its process. Forked children do not keep it alive."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.works = True  # Where the file system has no locks, taking one always succeeds.
        self._file: BinaryIO | None = None

    def acquire(self) -> bool:
        """Take the lock if it is free. Never waits."""
        file = self.path.open("ab")
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            file.close()
            return False
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            self.works = False
        self._file = file
        _held_locks.add(self)
        return True

    def is_taken(self) -> bool:
        """Whether anyone holds it. Asking takes it for an instant."""
        if not self.path.exists():
            return False
        probe = ProcessLock(self.path)
        free = probe.acquire()
        probe.release()
        self.works = probe.works
        return not free

    def release(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None


_held_locks: weakref.WeakSet[ProcessLock] = weakref.WeakSet()


def _close_inherited_locks() -> None:
    for lock in _held_locks:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_locks)


class Lease:
    """A record that its holder rewrites every few seconds. One that stops changing has lapsed.

    `read` gives None if there is no record. Clocks are trusted only to within minutes.
    """

    def __init__(self, read: Callable[[], bytes | None], write: Callable[[bytes], object]) -> None:
        self._read, self._write = read, write
        self.token, self.is_lost = uuid.uuid4().hex, False
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None
        self._seen: tuple[Any, float] = None, 0.0

    def record(self) -> dict[str, Any]:
        with suppress(ValueError, TypeError):
            return dict(json.loads(self._read() or b"{}"))
        return {}

    def is_taken(self, *, only_elsewhere: bool = False) -> bool:
        """True until it is known to have lapsed. `only_elsewhere` overlooks this machine."""
        record = self.record()
        if record != self._seen[0]:
            self._seen = record, time.monotonic()
        if time.time() - record.get("time", 0) > _CLOCKS_DIFFER_BY_LESS:
            return False
        if record.get("machine") == _machine() and (only_elsewhere or _has_ended(record)):
            return False
        return time.monotonic() - self._seen[1] < LEASE_SECONDS

    def acquire(self, *, only_elsewhere: bool = False) -> bool:
        """Waits until the holder, if there is one, has shown whether it is alive."""
        first = None
        while self.is_taken(only_elsewhere=only_elsewhere):
            first = first or self._seen[0]
            if self._seen[0] != first:
                return False
            time.sleep(RENEWAL_SECONDS / 10)
        self._renew()
        self._ended.clear()
        self._thread = threading.Thread(target=self._keep, name="glassrun-lease", daemon=True)
        self._thread.start()
        return True

    def is_held(self) -> bool:
        """Look whether another has taken it, as may happen after this one could not renew it."""
        self.is_lost |= self.record().get("token", self.token) != self.token
        return not self.is_lost

    def release(self) -> None:
        if self._thread is not None:
            self._ended.set()
            self._thread.join()
            self._thread = None
            with suppress(OSError):
                if self.is_held():
                    self._write(json.dumps({"token": self.token}).encode())

    def _renew(self) -> None:
        holder = {"machine": _machine(), "processes": _process_table(), "pid": os.getpid()}
        self._write(json.dumps({"token": self.token, "time": time.time(), **holder}).encode())

    def _keep(self) -> None:
        while not self._ended.wait(RENEWAL_SECONDS) and not self.is_lost:
            with suppress(OSError):
                if self.is_held():
                    self._renew()


class SharedLock:
    """For a folder that several machines may see.

    `flock` covers only one machine on GPFS, and is missing on some Lustre mounts.
    """

    def __init__(self, path: Path) -> None:
        self._here, record = ProcessLock(path), path.with_name(f"{path.name}.lease")

        def read() -> bytes | None:
            with suppress(FileNotFoundError):
                return record.read_bytes()
            return None

        def write(content: bytes) -> None:
            temporary = record.with_name(f"{record.name}.{os.getpid()}{TEMPORARY_SUFFIX}")
            temporary.write_bytes(content)
            temporary.replace(record)

        self.lease = Lease(read, write)

    def acquire(self) -> bool:
        # One who only looks holds it for an instant.
        for _ in range(10):
            if self._here.acquire():
                if self.lease.acquire(only_elsewhere=self._here.works):
                    return True
                self._here.release()
                return False
            time.sleep(0.05)
        return False

    def is_taken(self) -> bool:
        return self._here.is_taken() or self.is_leased()

    def is_leased(self) -> bool:
        """Whether there may be a holder that the kernel cannot see."""
        return self.lease.is_taken(only_elsewhere=self._here.works)

    def release(self) -> None:
        self.lease.release()
        self._here.release()


def wait_for_signs_of_life(locks: Iterable[SharedLock]) -> None:
    """Watch all at once until each lease is renewed or has lapsed, so that `is_taken` is sure."""
    records = {lock: lock.lease.record() for lock in locks if lock.is_taken()}
    while records := {
        lock: record
        for lock, record in records.items()
        if lock.is_leased() and lock.lease.record() == record
    }:
        time.sleep(RENEWAL_SECONDS / 10)


def _machine() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text().strip() if boot.exists() else socket.gethostname()


def _process_table() -> str | None:
    """Containers on one machine number their processes apart."""
    link = Path("/proc/self/ns/pid")
    return str(link.readlink()) if link.is_symlink() else None


def _has_ended(record: dict[str, Any]) -> bool:
    if _process_table() is None or record.get("processes") != _process_table():
        return False
    with suppress(OSError):
        status = Path(f"/proc/{int(record['pid'])}/stat").read_text()
        return status.rpartition(") ")[2].startswith("Z")
    return True


@contextmanager
def holding(lock: ProcessLock | SharedLock) -> Iterator[None]:
    """Wait for the lock, and hold it for the block."""
    while not lock.acquire():
        time.sleep(0.05)
    try:
        yield
    finally:
        lock.release()
