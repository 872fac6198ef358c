"""A table's rows as records, made column by column. Row by row takes five times as long."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._data.kinds import Batch
from glassrun.records import Feature
from glassrun.records._writer import _cell, _entry, _field


def encoded(batch: Batch, features: Mapping[str, Feature]) -> Iterator[bytes]:
    """The same bytes that `RecordWriter` makes of each row."""
    columns = [_entries(name, batch[name], feature) for name, feature in features.items()]
    return (_field(1, b"".join(row)) for row in zip(*columns, strict=True))


def _entries(name: str, values: NDArray[Any], feature: Feature) -> list[bytes]:
    if not len(values):
        return []
    if feature.dtype in ("string", "int64"):
        rows = values.tolist()
        known = {value: _entry(name, _cell(value, feature)) for value in set(rows)}
        return [known[value] for value in rows]
    # The other types have a fixed size, and their bytes come last.
    stored = np.ascontiguousarray(values, np.dtype(feature.dtype).newbyteorder("<"))
    tails = stored.reshape(len(values), -1).view(np.uint8)
    first = np.frombuffer(_entry(name, _cell(stored[0], feature)), np.uint8)
    entries = np.tile(first, (len(values), 1))
    entries[:, -tails.shape[1] :] = tails
    return entries.view(f"V{len(first)}").ravel().tolist()  # type: ignore[no-any-return]
