"""A digest of a source's rows, by which a resume notices other data."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from glassrun._data.readers.mixture import Mixture
from glassrun._torch.devices import CPU
from glassrun._torch.digests import content_digest
from glassrun._torch.seeding import globals_preserved, seed_globals
from glassrun._util.order import permute
from glassrun.records import Records

_MOST_ROWS, _MOST_BYTES, _MOST_SECONDS = 4096, 16 << 20, 0.5


def rows_digest(source: Any, earlier: Any = None) -> str | dict[str, str | None] | None:
    """As `count:checksum`, over rows from all through the source, for as long as that is quick.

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
    count = min(len(source), int(earlier.partition(":")[0]) if earlier else -(-_MOST_ROWS // parts))
    digest, size, read = len(source) & 0xFFFFFFFF, 0, 0
    deadline = time.monotonic() + _MOST_SECONDS / parts
    with globals_preserved():
        seed_globals(0, CPU)
        for row in _rows(source, permute(0, len(source), np.arange(count)).tolist()):
            digest, added = content_digest(row, start=digest)
            size, read = size + added, read + 1
            if not earlier and (size > _MOST_BYTES / parts or time.monotonic() > deadline):
                break
    return f"{read}:{digest:08x}"


def _rows(source: Any, indices: list[int]) -> Iterator[Any]:
    if not isinstance(source, Records):
        return map(source.__getitem__, indices)
    reads = (source.__getitems__(indices[at : at + 32]) for at in range(0, len(indices), 32))
    return itertools.chain.from_iterable(reads)
