"""Batches of results as text: one block of lines for each batch, with no last line break."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._data.distinct import each_of
from glassrun._data.kinds import Batch
from glassrun._util.spreadsheet import csv_cell


def as_csv(batches: Iterable[Batch]) -> Iterator[str]:
    """An array becomes the columns code.0, code.1 and so on. What is not finite is empty."""
    for number, batch in enumerate(batches):
        if number == 0:
            yield ",".join(
                csv_cell(".".join(map(str, (name, *place))))
                for name, values in batch.items()
                for place in np.ndindex(values.shape[1:])
            )
        columns = (_csv_cells(one).reshape(len(one), -1).T.tolist() for one in batch.values())
        yield "\n".join(map(",".join, zip(*itertools.chain(*columns), strict=True)))


def as_json_lines(batches: Iterable[Batch]) -> Iterator[str]:
    return ("\n".join(map(json.dumps, as_objects(batch))) for batch in batches)


def as_objects(batch: Batch) -> list[dict[str, Any]]:
    """Each row as JSON values."""
    rows = zip(*(_plain(values).tolist() for values in batch.values()), strict=True)
    return [dict(zip(batch, row, strict=True)) for row in rows]


def _csv_cells(values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype.kind not in "biuf":
        texts = values if set(map(type, values.flat)) <= {str, type(None)} else _plain(values)
        return each_of(texts, lambda text: csv_cell(_text(text) or ""))
    cells = values.astype(str)
    cells[~np.isfinite(values)] = ""
    return cells


def _plain(values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype.kind == "f":
        # By way of text, float32's 0.1 stays 0.1, and does not become 0.10000000149011612.
        return np.where(np.isfinite(values), values.astype(str).astype(float), None)  # type: ignore[call-overload,no-any-return]
    return values if values.dtype.kind in "biu" else np.vectorize(_text, [object])(values)


def _text(value: Any) -> str | None:
    """Bytes and the names of files need not be valid UTF-8."""
    if value is None:
        return None
    raw = value if isinstance(value, bytes) else str(value).encode(errors="backslashreplace")
    return raw.decode(errors="backslashreplace")
