"""Rows that a program gives as dicts, read as the cells of a table are.

An export copies this file, so it needs only NumPy.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._data.notation import Notation, Spellings, Typed, spelled, text_of
from glassrun._util.errors import GlassrunError


class FieldError(GlassrunError):
    """One field of one row cannot be used."""

    def __init__(self, row: int, field: str, cause: str) -> None:
        super().__init__(f"Row {row}{f', field {field!r}' * bool(field)}: {cause}")
        self.row, self.field, self.cause = row, field, cause


def flatten(name: str, value: Any, lists: Mapping[str, str] = {}) -> Iterator[tuple[str, str]]:
    """Nested values become columns such as size.width and vector.0."""
    if isinstance(value, list) and name in lists:
        yield name, lists[name].join(map(str, value))
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten(f"{name}.{key}" if name else str(key).strip(), item, lists)
    else:
        yield name, text_of(value)


def field_of(row: Mapping[str, Any], number: int, name: str) -> Any:
    """A name may be in another case, and one such as size.width may stand for a nested value."""
    if name in row:
        return row[name]
    fields = {**dict(flatten("", dict(row))), **{str(key): one for key, one in row.items()}}
    if (found := Spellings(fields)(name)) in fields:
        return fields[found]
    given = ", ".join(map(str, [*row][:20])) or "none"
    raise FieldError(
        number, name, f"it is absent. Give null if it is unknown. The row has: {given:.300}."
    )


def read_column(
    rows: Sequence[Mapping[str, Any]], first: int, name: str, notation: Notation | None
) -> NDArray[Any]:
    """Words, if it has no notation. No row depends on the others in its batch."""
    found: list[Any] = []
    for number, row in enumerate(rows, first):
        value = field_of(row, number, name)
        if isinstance(value, Mapping | list | tuple | np.ndarray):
            raise FieldError(number, name, f"it takes one value, and has a {type(value).__name__}.")
        if not isinstance(text := text_of(value), Typed):
            text = text.strip().encode(errors="replace").decode()  # JSON allows half a character.
        try:
            found.append(notation.read(text) if notation else spelled(text))
        except ValueError as error:
            raise FieldError(number, name, f"{text!r:.60} {error}") from None
    return np.array(found, np.float64 if notation else object)
