"""Fetching pieces of many files at once, with few descriptors and few system calls."""

import functools
import math
import os
import sys
import threading
import time
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from glassrun.records._ahead import Errand, Sweep, blocks_from_disk, memory
from glassrun.records._column import Ints, starts_of
from glassrun.records._files import File, is_url
from glassrun.records._kernel import kernel
from glassrun.records._remote import read_remote

_MAPPED_FILES = 8192
_SCRATCH_BYTES = 8 << 20
_AHEAD_BYTES, _TRUSTED_SECONDS = 256 << 20, 0.05


def _descriptor_budget() -> int:
    if sys.platform == "win32":
        return 128
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(4096, limit // 4) if limit > 0 else 4096


_GROUP = min(64, _descriptor_budget())  # the files that one read holds open at once


class _Handle:
    """An open file. It closes with its last user, so eviction never disturbs another thread."""

    def __init__(self, file: File) -> None:
        self.descriptor = os.open(file.path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        weakref.finalize(self, os.close, self.descriptor)
        self._lock = threading.Lock()
        # Another file under the old name could have sound records at the old offsets.
        if os.fstat(self.descriptor).st_mtime_ns != file.modified:
            self.descriptor = -1

    def read(self, offset: int, size: int) -> bytes:
        if self.descriptor < 0:
            return b""
        if sys.platform == "win32":
            with self._lock:
                os.lseek(self.descriptor, offset, os.SEEK_SET)
                return os.read(self.descriptor, size)
        return os.pread(self.descriptor, size, offset)


# All datasets of a process share this cache.
_handle = functools.lru_cache(_descriptor_budget())(_Handle)
_scratch = threading.local()


class Storage:
    def __init__(self, files: list[File], mapped: bool = True) -> None:
        self._files, self._mapped = files, mapped
        self._remote = any(is_url(file.path) for file in files)
        self._is_cold, self._errand, self._sweep = False, Errand(), Sweep(files)
        self._found_cached = -math.inf
        weakref.finalize(self, _handle.cache_clear)  # Windows cannot delete an open file.

    @classmethod
    def of_all(cls, parts: list["Storage"]) -> "Storage":
        return cls([file for part in parts for file in part._files])

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self._files, self._mapped)

    @functools.cached_property
    def _mappings(self) -> kernel.Mappings:
        """A system call for each record takes longer than decoding it, so the files are mapped.

        Data past the size of memory is not: it waits for the disk anyway, and its page tables,
        unlike its pages, are memory that the system cannot take back.
        """
        mappings = kernel.Mappings()
        limit = int(os.environ.get("GLASSRUN_MAPPED_BYTES", memory()))
        fits = sum(file.size for file in self._files) <= limit and len(self._files) <= _MAPPED_FILES
        for file in self._files if fits and self._mapped and not self._remote else ():
            handle = _handle(file)
            mappings.add(handle.descriptor, file.size)
        return mappings

    def read(self, shards: Ints, offsets: Ints, sizes: Ints) -> tuple[memoryview, Ints]:
        """The pieces end to end, valid until this thread reads again, and their bounds.

        What a changed file lacks comes as zeros.
        """
        bounds = starts_of(sizes)
        out = _buffer(int(bounds[-1]))
        if self._remote:
            far = np.array([is_url(self._files[shard].path) for shard in shards], bool)
            files, near, places = [self._files[shard] for shard in shards[far]], ~far, bounds[:-1]
            read_remote(files, offsets[far], sizes[far], places[far], out)
            self._read_local(shards[near], offsets[near], sizes[near], places[near], out)
        elif len(sizes) > 1 and offsets[0] + sizes[0] != offsets[1]:
            before, started = blocks_from_disk(), time.monotonic()
            if self._is_cold:
                self._sweep.go_on()
                self._ask(shards, offsets, sizes)
            if not self._mappings.copy(shards, offsets, sizes, out):
                self._read_local(shards, offsets, sizes, bounds, out)
            self._is_cold = blocks_from_disk() > before
            self._sweep.give_way(started)
        else:
            self._read_local(shards, offsets, sizes, bounds, out)
        return out, bounds

    def lacks(self, shards: Ints, offsets: Ints, sizes: Ints) -> bool:
        """Whether the system says that any of these pieces must come from a disk."""
        before = blocks_from_disk()
        self._ask(shards, offsets, sizes)
        if blocks_from_disk() > before:
            return True
        self._found_cached = time.monotonic()
        return False

    def was_just_cached(self) -> bool:
        """A reader that is quick would notice the cost of asking every time."""
        return time.monotonic() - self._found_cached < _TRUSTED_SECONDS

    def read_ahead(self, shards: Ints, offsets: Ints, sizes: Ints) -> None:
        """In a thread, since even asking waits once the disk's queue is full."""
        near = sizes.cumsum() <= _AHEAD_BYTES
        self._sweep.go_on()
        self._errand.start(self._ask, shards[near], offsets[near], sizes[near])

    def _ask(self, shards: Ints, offsets: Ints, sizes: Ints) -> None:
        """Have the disk work on all the pieces at once."""
        if sys.platform == "linux" and not self._remote:
            with suppress(OSError):  # It is for the read to report.
                self._read_local(shards, offsets, sizes, offsets, None)

    def _read_local(
        self, shards: Ints, offsets: Ints, sizes: Ints, places: Ints, out: memoryview | None
    ) -> None:
        """Without `out`, the pieces are only asked for."""
        if len(self._files) <= _GROUP and not self._remote:
            self._read_group(range(len(self._files)), shards, offsets, sizes, places, out)
            return
        order = np.lexsort((offsets, shards))
        used, firsts, slots = np.unique(shards[order], return_index=True, return_inverse=True)
        ends = [*firsts[_GROUP::_GROUP], len(order)]
        for first, end in zip(range(0, len(used), _GROUP), ends, strict=False):
            rows, group = order[firsts[first] : end], used[first : first + _GROUP].tolist()
            pieces = offsets[rows], sizes[rows], places[rows]
            self._read_group(group, slots[firsts[first] : end] - first, *pieces, out)

    def _read_group(
        self,
        group: range | list[int],
        slots: Ints,
        offsets: Ints,
        sizes: Ints,
        places: Ints,
        out: memoryview | None,
    ) -> None:
        handles = [_handle(self._files[shard]) for shard in group]
        descriptors = np.array([handle.descriptor for handle in handles], np.int64)[slots]
        if out is None:
            kernel.advise(descriptors, offsets, sizes)
            return
        for row in range(kernel.gather(descriptors, offsets, sizes, places, out), len(slots)):
            piece = handles[slots[row]].read(offsets[row], sizes[row])
            out[places[row] : places[row] + sizes[row]] = piece.ljust(sizes[row], b"\0")


def _buffer(size: int) -> memoryview:
    """Fresh memory costs a fault for each page, so each thread keeps a buffer."""
    if size > _SCRATCH_BYTES:
        return np.empty(size, np.uint8).data
    if not hasattr(_scratch, "buffer"):
        _scratch.buffer = _buffer(_SCRATCH_BYTES + 1)
    return memoryview(_scratch.buffer[:size])
