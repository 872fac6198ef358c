"""A split's ids end to end in one cached file, so that a corpus need not fit in memory."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from glassrun._data.text.vocabulary import Vocabulary
from glassrun._util.errors import GlassrunError
from glassrun._util.files import TEMPORARY_SUFFIX, atomic_file
from glassrun._util.locks import ProcessLock, holding
from glassrun._util.order import Indices, derive_seed
from glassrun.records._files import File
from glassrun.records._index import _cache_stems, _writable_stem
from glassrun.records._storage import Storage

_FORMAT, _SEAL_BYTES = 1, 32


class TokenStream:
    """All the `pieces` in the narrowest type that fits, after an EOS unless they hold their start.

    The file lies with the index of the first of `paths`, and ends in a seal of its length and of
    the versions of all. `pieces` are asked for only if there is no such file yet.
    """

    def __init__(self, paths: list[str], vocabulary: Vocabulary, pieces: Iterable[Indices]) -> None:
        shards, self._dtype = list(map(File.at, paths)), np.min_scalar_type(len(vocabulary))
        self._dtype = self._dtype.newbyteorder("<")
        names = (Path(path).name for path in paths)
        suffix = f".{derive_seed(len(vocabulary), vocabulary.eos_id, *names):016x}.ids"
        self._versions = repr([_FORMAT, *((one.size, one.version) for one in shards)])
        file = self._found(f"{stem}{suffix}" for stem in _cache_stems(shards[0]))
        if file is None:
            path = Path(f"{_writable_stem(shards[0])}{suffix}")
            with holding(ProcessLock(Path(f"{path}.lock"))):  # One process writes it for all.
                if (file := self._found([str(path)])) is None:
                    first = [] if vocabulary.prefix_ids else [vocabulary.eos_id]
                    self._write(path, first, pieces)
                    file = File.at(str(path))
        self._path, self._bytes = file.path, file.size - _SEAL_BYTES
        # Mapped pages would count as the process's memory, and a batch is only a few long reads.
        self._storage, self._seal = Storage([file], mapped=False), self._seal_of(self._bytes)

    def __len__(self) -> int:
        return self._bytes // self._dtype.itemsize

    def read(self, starts: Indices, width: int) -> tuple[Indices, Indices]:
        """`[rows, width]` ids from each start on, and the id after each. The stream is a loop."""
        period, item = len(self) - 1, self._dtype.itemsize
        firsts = np.append(starts, 0)  # A row that runs past the end goes on in this last piece.
        sizes = np.minimum(width + 1, len(self) - firsts)
        offsets = np.append(firsts * item, self._bytes)
        data, bounds = self._storage.read(
            np.zeros_like(offsets), offsets, np.append(sizes * item, _SEAL_BYTES)
        )
        if data[bounds[-2] :] != self._seal:
            raise GlassrunError(f"{self._path} was cut or replaced while it was being read.")
        ids, bases = np.frombuffer(data[: bounds[-2]], self._dtype), bounds[:-2] // item
        places = bases[:-1, None] + np.arange(width)
        if starts.max() + width > period:
            positions = starts[:, None] + np.arange(width)
            places = np.where(positions < period, places, bases[-1] + positions % period)
        return ids[places].astype(np.int64), ids[places + 1].astype(np.int64)

    def _seal_of(self, size: int) -> bytes:
        return hashlib.sha256(f"{self._versions}{size}".encode()).digest()

    def _found(self, paths: Iterable[str]) -> File | None:
        for path in paths:
            with suppress(OSError), (file := File.at(path)).open() as stream:
                stream.seek(-_SEAL_BYTES, 2)
                if stream.read() == self._seal_of(file.size - _SEAL_BYTES):
                    return file
        return None

    def _write(self, path: Path, first: list[int], pieces: Iterable[Indices]) -> None:
        for other in path.parent.iterdir():  # What a killed writer left is as large as the corpus.
            if other.name.startswith(f".{path.name}.") and other.name.endswith(TEMPORARY_SUFFIX):
                other.unlink(missing_ok=True)
        with atomic_file(path) as file:
            file.write(np.array(first, self._dtype).data)
            for piece in pieces:
                file.write(piece.astype(self._dtype).data)
            file.write(self._seal_of(file.tell()))
