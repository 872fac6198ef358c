"""Rows that a program gives as dicts, read as the cells of a table are."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._data.kinds import ArrayKind, Batch
from glassrun._data.tables import values
from glassrun._data.tables.cells import flatten
from glassrun._data.tables.chunks import Chunk
from glassrun._data.tables.values import DATES, NUMBERS, Cell
from glassrun._util.errors import GlassrunError
from glassrun.records import Feature

_MISSING = ("nan", "NaN", "NaT", "<NA>")  # As those of NumPy, decimal and pandas print.


class FieldError(GlassrunError):
    """One field of one row cannot be used."""

    def __init__(self, row: int, field: str, cause: str) -> None:
        super().__init__(f"Row {row}{f', field {field!r}' * bool(field)}: {cause}")
        self.row, self.field, self.cause = row, field, cause


def field_of(row: Mapping[str, Any], number: int, name: str) -> Any:
    """A name such as size.width may stand for a nested value."""
    if name in row:
        return row[name]
    if name in (nested := dict(flatten("", dict(row)))):
        return nested[name]
    given = ", ".join(map(str, [*row][:20])) or "none"
    raise FieldError(
        number, name, f"it is absent. Give null if it is unknown. The row has: {given:.300}."
    )


def read_rows(
    rows: Sequence[Mapping[str, Any]],
    first: int,
    features: Mapping[str, Feature],
    kind: ArrayKind,
    decimal: str | None,
) -> Batch:
    """Each cell is read on its own, so that no row depends on the others in its batch."""
    columns = [
        [_text(field_of(row, n, name), n, name, kind, decimal) for n, row in enumerate(rows, first)]
        for name in features
    ]
    chunk, batch = Chunk.of([*features], range(first, first + len(rows)), columns), Batch()
    for name, feature in features.items():
        if name in kind.dates:
            batch[name] = _dates(chunk, name, kind.dates[name].day_first)
        elif feature.dtype in ("string", "bytes"):
            batch[name] = values.categories(chunk.column(name)[0])
        else:
            batch[name] = _numbers(chunk, name, decimal)
    return batch


def _text(value: Any, row: int, name: str, kind: ArrayKind, decimal: str | None) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping | list | tuple | np.ndarray):
        raise FieldError(row, name, f"it takes one value, and has a {type(value).__name__}.")
    if value is None or str(value) in _MISSING:
        return ""
    if known := kind.categories.get(name):  # A program may hold the category 3 as 3.0.
        whole = (
            isinstance(value, float | np.floating)
            and value.is_integer()
            and str(value) not in known
        )
        return str(int(value) if whole else value)
    if isinstance(value, bool | np.bool_) and name not in kind.texts:
        return str(int(value))
    return str(value).replace(".", decimal or ".") if isinstance(value, Number) else str(value)


def _refuse(chunk: Chunk, name: str, wrong: NDArray[np.bool_], cause: str) -> None:
    if wrong.any():
        at = int(wrong.argmax())
        cell = chunk.column(name)[0][at].as_py()
        raise FieldError(int(chunk.rows[at]), name, f"{cell!r:.60} {cause}")


def _numbers(chunk: Chunk, name: str, decimal: str | None) -> NDArray[np.float32]:
    cells, kinds = chunk.column(name)
    _refuse(chunk, name, kinds >= NUMBERS.stop, "is not a number.")
    if decimal is None:
        cause = "may have a decimal mark or a thousands separator. Give it as a number."
        _refuse(chunk, name, kinds == Cell.COMMA_OR_GROUP, cause)
    commas = (kinds == Cell.COMMA) | ((kinds != Cell.POINT) & (decimal == ","))
    numbers = values.numbers(cells, kinds * ~commas, ".")
    if commas.any():
        numbers[commas] = values.numbers(cells, kinds * commas, ",")[commas]
    _refuse(chunk, name, np.abs(numbers) > np.finfo(np.float32).max, "is too large for float32.")
    return numbers.astype(np.float32)


def _dates(chunk: Chunk, name: str, day_first: bool) -> NDArray[np.float64]:
    cells, kinds = chunk.column(name)
    _refuse(chunk, name, (kinds > Cell.MISSING) & ~np.isin(kinds, DATES), "is not a date.")
    seconds = values.seconds(cells, day_first)
    cause = f"needs its {'day' if day_first else 'month'} first, or the form 2024-01-31."
    _refuse(chunk, name, (kinds > Cell.MISSING) & np.isnan(seconds), cause)
    return seconds
