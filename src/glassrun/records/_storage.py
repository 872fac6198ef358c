"""Fetching pieces of many files at once, with few descriptors and few requests."""

import functools
import os
import sys
import threading
import weakref
from collections import Counter
from typing import Any

import numpy as np

from glassrun.records._column import Ints, starts_of
from glassrun.records._files import File, filesystem, is_url
from glassrun.records._kernel import kernel

_MAPPED_BYTES, _MAPPED_FILES = 512 << 20, 8192
_SCRATCH_BYTES = 8 << 20
_PAGE_BYTES = 4 << 20
_CACHED_PAGES = 32
_DENSE = 4  # A remote page is fetched whole once a batch wants this many records from it.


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


# All datasets of a process share these two caches.
_handle = functools.lru_cache(_descriptor_budget())(_Handle)
_pages: dict[tuple[File, int], bytes] = {}
_scratch = threading.local()


class Storage:
    def __init__(self, files: list[File]) -> None:
        self._files = files
        self._remote = any(is_url(file.path) for file in files)
        weakref.finalize(self, _handle.cache_clear)  # Windows cannot delete an open file.

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self._files,)

    @functools.cached_property
    def _mappings(self) -> kernel.Mappings:
        """A system call for each record takes longer than decoding it, so small data is mapped.

        Mapped pages count as resident memory, which is why large data is not.
        """
        mappings = kernel.Mappings()
        limit = int(os.environ.get("GLASSRUN_MAPPED_BYTES", _MAPPED_BYTES))
        fits = sum(file.size for file in self._files) <= limit and len(self._files) <= _MAPPED_FILES
        for file in self._files if fits and not self._remote else ():
            handle = _handle(file)
            mappings.add(handle.descriptor, file.size)
        return mappings

    def read(self, shards: Ints, offsets: Ints, sizes: Ints) -> tuple[memoryview, Ints]:
        """The pieces end to end, valid until this thread reads again, and their bounds.

        What a changed file lacks comes as zeros.
        """
        bounds = starts_of(sizes)
        out = _buffer(int(bounds[-1]))
        scattered = len(sizes) > 1 and offsets[0] + sizes[0] != offsets[1]
        if scattered and self._mappings.copy(shards, offsets, sizes, out):
            return out, bounds
        if len(self._files) <= _GROUP and not self._remote:
            self._read_local(range(len(self._files)), shards, offsets, sizes, bounds, out)
            return out, bounds
        order = np.lexsort((offsets, shards))
        used, firsts, slots = np.unique(shards[order], return_index=True, return_inverse=True)
        step = 1 if self._remote else _GROUP
        ends = [*firsts[step::step], len(order)]
        for first, end in zip(range(0, len(used), step), ends, strict=False):
            rows, group = order[firsts[first] : end], used[first : first + step].tolist()
            pieces = offsets[rows], sizes[rows], bounds[rows]
            if is_url(self._files[group[0]].path):
                _read_remote(self._files[group[0]], *pieces, out)
            else:
                self._read_local(group, slots[firsts[first] : end] - first, *pieces, out)
        return out, bounds

    def _read_local(
        self,
        group: range | list[int],
        slots: Ints,
        offsets: Ints,
        sizes: Ints,
        places: Ints,
        out: memoryview,
    ) -> None:
        handles = [_handle(self._files[shard]) for shard in group]
        descriptors = np.array([handle.descriptor for handle in handles], np.int64)[slots]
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


def _read_remote(file: File, offsets: Ints, sizes: Ints, places: Ints, out: memoryview) -> None:
    """Scattered records are fetched singly and at once; dense ones by the page, which is kept."""
    firsts, lasts = offsets // _PAGE_BYTES, (offsets + sizes - 1) // _PAGE_BYTES
    pages = {page: _pages.get((file, page)) for page in {*firsts.tolist(), *lasts.tolist()}}
    demand = Counter(firsts.tolist())
    dense = [page for page, data in pages.items() if data is None and demand[page] >= _DENSE]
    ranges = [(page * _PAGE_BYTES, min((page + 1) * _PAGE_BYTES, file.size)) for page in dense]
    for page, data in zip(dense, _fetch(file, ranges), strict=True):
        pages[page] = _pages[file, page] = data
    for stale in list(_pages)[:-_CACHED_PAGES]:
        _pages.pop(stale, None)

    pieces: dict[int, bytes] = {}
    for row, (first, last) in enumerate(zip(firsts, lasts, strict=True)):
        start, size = offsets[row] - first * _PAGE_BYTES, sizes[row]
        piece = (pages[first] or b"")[start : start + size]
        if piece and last == first + 1:
            piece += (pages[last] or b"")[: size - len(piece)]
        if len(piece) == size:
            pieces[row] = piece
    rest = [row for row in range(len(offsets)) if row not in pieces]
    ranges = [(int(offsets[row]), int(offsets[row] + sizes[row])) for row in rest]
    pieces.update(zip(rest, _fetch(file, ranges), strict=True))
    for row, piece in pieces.items():
        out[places[row] : places[row] + sizes[row]] = piece.ljust(sizes[row], b"\0")


def _fetch(file: File, ranges: list[tuple[int, int]]) -> list[bytes]:
    if not ranges:
        return []
    system, name = filesystem(file.path, file.options)
    starts, ends = map(list, zip(*ranges, strict=True))
    pieces = system.cat_ranges([name] * len(ranges), starts, ends, on_error="return")
    for piece in pieces:
        if isinstance(piece, Exception):
            raise OSError(f"Cannot read {file.path}: {piece}") from piece
    return list(pieces)
