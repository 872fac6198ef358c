"""A column's cells at once. Plain numbers go through Arrow, and each other text is read once."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._data.notation import LARGEST_NUMBER, Cell, Notation, kind_of, measure_of, spelled
from glassrun._util.errors import import_extra

Strings = Any  # an array of pyarrow's
_PLAIN = r"^-?[0-9]+([.,][0-9]+)?$"
_COMMA, _MINUS, _POINT, _ZERO, _NINE = b",-.09"


class CellError(Exception):
    def __init__(self, text: str, cause: str) -> None:
        self.text, self.cause = text, cause


def arrow() -> Any:
    return import_extra("pyarrow", "tables")


def compute() -> Any:
    return import_extra("pyarrow.compute", "tables")


def _array(values: Any) -> NDArray[Any]:
    return np.asarray(values.to_numpy(zero_copy_only=False))


def matches(cells: Strings, pattern: str) -> NDArray[np.bool_]:
    return _array(compute().match_substring_regex(cells, pattern))


def by_distinct(cells: Strings, function: Callable[[str], Any], dtype: Any) -> NDArray[Any]:
    encoded = cells.dictionary_encode()
    found = np.array([*map(function, encoded.dictionary.to_pylist())], dtype)
    return np.asarray(found[_array(encoded.indices)])


def buffers_of(cells: Strings) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """The cells' bytes, end to end, and the places at which each begins and the last ends."""
    _, offsets, text = cells.buffers()
    ends = np.frombuffer(offsets, np.int64)[cells.offset :][: len(cells) + 1]
    return ends - ends[0], np.frombuffer(text or b"", np.uint8)[ends[0] : ends[-1]]


def classified(cells: Strings) -> tuple[NDArray[np.uint8], NDArray[np.float64]]:
    """What each of a column's cells holds, and the value of each plain number, or else NaN.

    A plain number has only digits, a sign and a mark, which is taken for the decimal one.
    """
    ends, text = buffers_of(cells)
    plain, numbers = ends[1:] > ends[:-1], np.full(len(cells), np.nan)
    if len(text) and not (text.min() >= _COMMA and text.max() <= _NINE):
        plain[plain] = ~np.logical_or.reduceat((text < _COMMA) | (text > _NINE), ends[:-1][plain])
    kinds, own = np.zeros(len(cells), np.uint8), _only(cells, plain)
    try:
        found = _plain_numbers(own)
    except ValueError:  # Such as a date, or a number with its thousands marked
        plain[plain] = matches(own, _PLAIN)
        found = _plain_numbers(_only(cells, plain))
    if plain.all():
        return found
    kinds[plain], numbers[plain] = found
    kinds[~plain] = by_distinct(_only(cells, ~plain), kind_of, np.uint8)
    return kinds, numbers


def _only(cells: Strings, chosen: NDArray[np.bool_]) -> Strings:
    return cells if chosen.all() else cells.filter(chosen)


def _plain_numbers(cells: Strings) -> tuple[NDArray[np.uint8], NDArray[np.float64]]:
    if not len(cells):
        return np.zeros(0, np.uint8), np.zeros(0)
    ends, text = buffers_of(cells)
    has_commas = text.min() == _COMMA
    if has_commas and (text[ends[1:] - 1] == _COMMA).any():
        raise ValueError
    pointed = compute().replace_substring(cells, ",", ".") if has_commas else cells
    numbers = _array(pointed.cast("float64"))
    marks = np.flatnonzero((text == _POINT) | (text == _COMMA) if has_commas else text == _POINT)
    # No cell has two.
    marked = (
        np.arange(len(cells)) if len(marks) == len(cells) else ends.searchsorted(marks, "right") - 1
    )
    kinds = np.full(len(cells), Cell.NUMBER, np.uint8)
    kinds[marked] = (
        np.where(text[marks] == _COMMA, Cell.COMMA, Cell.POINT) if has_commas else Cell.POINT
    )
    threes = np.flatnonzero(ends[1:][marked] - marks == 4)
    firsts = ends[marked[threes]]
    firsts += text[firsts] == _MINUS
    is_unsure = (text[firsts] > _ZERO) & (marks[threes] - firsts <= 3)
    kinds[marked[threes[is_unsure]]] += Cell.POINT_OR_GROUP - Cell.POINT
    return kinds, numbers


def units(cells: Strings) -> Counter[str]:
    """How many of these numbers have each unit."""
    found = Counter(by_distinct(cells, lambda text: measure_of(text)[1], object).tolist())
    del found[""]
    return found


def read(
    cells: Strings, kinds: NDArray[np.uint8], plain: NDArray[np.float64], notation: Notation
) -> NDArray[np.float64]:
    """Numbers, or the seconds of dates, with NaN for what is missing."""
    result, size = plain.copy(), np.abs(plain)
    left = ~(size <= LARGEST_NUMBER) | notation.is_date
    if notation.unit == "%":
        left |= size < 1
    for mark, kind in ((".", Cell.POINT_OR_GROUP), (",", Cell.COMMA_OR_GROUP)):
        if notation.decimal != mark:
            left |= kinds == kind.value
    left &= kinds > Cell.MISSING.value

    def one(text: str) -> float:
        try:
            return notation.read(text)
        except ValueError as error:
            raise CellError(text, str(error)) from None

    if left.any():
        result[left] = by_distinct(cells.filter(left), one, np.float64)
    return result


def words(cells: Strings) -> NDArray[Any]:
    return by_distinct(cells, spelled, object)
