"""Every step's figures, packed small enough to mail."""

import base64
import math
import zlib
from typing import Any

import numpy as np

from glassrun._core.journal import Entries

_MOST_BYTES = 3_000_000
_FRACTION_BITS = (23, 15, 10, 7, 4, 2)  # float32 has 23.
_SAMPLE = 50_000
_SERIES = ("loss", "gradient_norm", "rate")


def packed_curves(journal: Entries) -> dict[str, Any]:
    """No step is left out. A long run's figures are rounded instead, to `digits` digits."""
    sample = journal[-_SAMPLE:]
    share = len(sample) / max(1, len(journal))
    fitting = (bits for bits in _FRACTION_BITS if len(_packed(sample, bits)) <= _MOST_BYTES * share)
    bits = next(fitting, _FRACTION_BITS[-1]) if len(journal) else _FRACTION_BITS[0]
    return {
        "steps": len(journal),
        "digits": math.ceil(bits * math.log10(2)),
        "packed": base64.b64encode(_packed(journal, bits)).decode(),
    }


def _packed(journal: Entries, bits: int) -> bytes:
    """Each series as four planes of bytes, since the high ones hardly change. Then each status."""
    planes, dropped = [], 23 - bits
    for name in _SERIES:
        words = np.ascontiguousarray(journal[name]).view("<u4")
        rounded = (words + ((1 << dropped) >> 1)) >> dropped << dropped
        words = np.where(np.isfinite(journal[name]), rounded, words).astype("<u4")
        planes.append(words.view(np.uint8).reshape(-1, 4).T.tobytes())
    status = np.where(journal["step"] > 0, 1 + journal["applied"], 0).astype(np.uint8)
    return zlib.compress(b"".join([*planes, status.tobytes()]), 4)
