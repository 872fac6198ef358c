"""A digest of a source's rows, by which a resume notices other data."""

import time
from typing import Any

import numpy as np

from glassrun._torch.devices import CPU
from glassrun._torch.digests import content_digest
from glassrun._torch.seeding import globals_preserved, seed_globals
from glassrun._util.order import permute

_MOST_ROWS, _MOST_BYTES, _MOST_SECONDS = 4096, 16 << 20, 0.5


def rows_digest(source: Any, earlier: str | None = None) -> str | None:
    """As `count:checksum`, over rows from all through the source, for as long as that is quick.

    Given an `earlier` digest, it reads as many rows as that one did.
    """
    if not (hasattr(source, "__getitem__") and hasattr(source, "__len__") and len(source)):
        return None
    count = min(len(source), int(earlier.partition(":")[0]) if earlier else _MOST_ROWS)
    digest, size, read = len(source) & 0xFFFFFFFF, 0, 0
    deadline = time.monotonic() + _MOST_SECONDS
    with globals_preserved():
        seed_globals(0, CPU)
        for index in permute(0, len(source), np.arange(count)).tolist():
            digest, added = content_digest(source[index], start=digest)
            size, read = size + added, read + 1
            if not earlier and (size > _MOST_BYTES or time.monotonic() > deadline):
                break
    return f"{read}:{digest:08x}"
