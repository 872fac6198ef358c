"""A digest of a source's rows, by which a resume notices other data."""

import itertools
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from glassrun._core.reachable import holds_state
from glassrun._core.snapshot import Snapshot
from glassrun._data.readers.mixture import Mixture
from glassrun._data.readers.prefetch import spare_cores
from glassrun._data.readers.reseeding import OwnGenerators, outside_rows
from glassrun._data.readers.sources import reads_batches
from glassrun._torch.devices import CPU
from glassrun._torch.digests import content_digest
from glassrun._torch.nested import parts_of
from glassrun._torch.seeding import globals_preserved, seed_globals
from glassrun._util.errors import GlassrunError
from glassrun._util.order import permute
from glassrun.records import Records

_MOST_ROWS, _MOST_BYTES, _MOST_SECONDS = 4096, 16 << 20, 0.5
_FEW, _MOST_HELD = 64, 5000  # Nothing inside a longer list or dict is reachable.
_PIECE_BYTES, _MOST_MAPPED_BYTES = 4 << 20, 4 << 30


def rows_digest(source: Any, earlier: Any = None) -> str | dict[str, str | None] | None:
    """As `count:sample:whole`. The sample is of rows from all through the source, read for as long
    as that is quick, and the whole is of the arrays and files behind them.

    Given an `earlier` digest, it reads as many rows as that one did. A mixture has one by source.
    """
    if not isinstance(source, Mixture):
        return _digest(source, earlier if isinstance(earlier, str) else None, 1)
    # Together they get a quarter of the budget, since a mixture has more to do at its start.
    known, parts = earlier if isinstance(earlier, dict) else {}, 4 * len(source.names)
    sources = zip(source.names, source._sources, strict=True)
    return {name: _digest(one, known.get(name), parts) for name, one in sources}


def _digest(source: Any, earlier: str | None, parts: int) -> str | None:
    if not (hasattr(source, "__getitem__") and hasattr(source, "__len__") and len(source)):
        return None
    count, *checksums = (earlier or str(-(-_MOST_ROWS // parts))).split(":")
    is_older = len(checksums) == 1  # Formats 1 and 2 have only the sample's, and seeded less.
    generators = OwnGenerators(source=source)

    def sample() -> tuple[int, int]:
        seed_globals(0, CPU)
        if not is_older:
            generators.seed(0)
        digest, size, read = len(source) & 0xFFFFFFFF, 0, 0
        deadline = time.monotonic() + _MOST_SECONDS / parts
        indices = permute(0, len(source), np.arange(min(len(source), int(count))))
        for row in _rows(source, indices.tolist()):
            digest, added = content_digest(row, start=digest)
            size, read = size + added, read + 1
            if not earlier and (size > _MOST_BYTES / parts or time.monotonic() > deadline):
                break
        return read, digest

    # A file that reading opens here must not be inherited by workers.
    with globals_preserved(), Snapshot() as snapshot:
        for _, one in outside_rows({"source": source}):
            if holds_state(one) and hasattr(one, "__dict__"):
                snapshot.add_container(vars(one))
        try:
            read, digest = generators.run(sample)
        except GlassrunError:
            raise
        except Exception:  # It may need a worker, or a sampler's keys. If not, training will say.
            read = 0
        digest = digest if read else 0
        if is_older:
            return f"{read}:{digest:08x}"
        is_needed = read < len(source) or reads_batches(source)
        return f"{read}:{digest:08x}:{_whole_checksum(source) if is_needed else 0:08x}"


def is_edited(then: str, now: str) -> bool:
    """Whether two digests are of other bytes, and not only of rows that came out otherwise."""
    return str(then).split(":")[2:] != str(now).split(":")[2:]


def _whole_checksum(source: Any) -> int:
    """Of all the arrays, lists of numbers and record files that a source holds."""
    objects, rows = [one for _, one in outside_rows({"source": source})], len(source)
    # A long dict or list of small arrays may be a cache, which fills as training goes on.
    tables = (one for one in objects if isinstance(one, dict | list) and len(one) > _FEW)
    held = (part for one in tables if len(one) <= _MOST_HELD for _, part in parts_of(one))
    cached = {id(one) for one in held if getattr(one, "shape", (rows,))[:1] != (rows,)}
    checksums = [one.checksum for one in objects if isinstance(one, Records)]
    pieces = [piece for one in objects if id(one) not in cached for piece in _pieces(one, rows)]
    with ThreadPoolExecutor(spare_cores() + 1) as threads:
        checksums += threads.map(lambda piece: content_digest(piece)[0], pieces)
    return content_digest(checksums)[0]


def _pieces(value: Any, rows: int) -> list[Any]:
    if type(value) is list and len(value) >= rows and type(value[0]) in (int, float):
        return [value]
    is_dense = isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested
    is_data = isinstance(value, np.ndarray) or (is_dense and not isinstance(value, nn.Parameter))
    if not (is_data and value.ndim and math.prod(value.shape) > 1):  # That may be a counter.
        return []
    if isinstance(value, np.memmap) and value.filename and value.nbytes > _MOST_MAPPED_BYTES:
        return [Path(value.filename).stat().st_mtime_ns]
    each = max(1, len(value) * _PIECE_BYTES // max(1, value.nbytes))
    return [value[start : start + each] for start in range(0, len(value), each)]


def _rows(source: Any, indices: list[int]) -> Iterator[Any]:
    if not isinstance(source, Records):
        return map(source.__getitem__, indices)
    reads = (source.__getitems__(indices[at : at + 32]) for at in range(0, len(indices), 32))
    return itertools.chain.from_iterable(reads)
