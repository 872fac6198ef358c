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


def kinds_of(cells: Strings) -> NDArray[np.uint8]:
    plain = matches(cells, _PLAIN)
    point, comma = (_array(compute().find_substring(cells, mark)) for mark in ".,")
    kinds = np.select([point > 0, comma > 0], [Cell.POINT, Cell.COMMA], Cell.NUMBER).astype(
        np.uint8
    )
    mark = np.maximum(point, comma)
    unsure = plain & (mark > 0) & (_array(compute().binary_length(cells)) - mark == 4)
    if unsure.any():
        unsure[unsure] = matches(cells.filter(unsure), r"^-?[1-9][0-9]{0,2}[.,]")
        kinds[unsure] += Cell.POINT_OR_GROUP - Cell.POINT
    if not plain.all():
        kinds[~plain] = by_distinct(cells.filter(~plain), kind_of, np.uint8)
    return kinds


def units(cells: Strings) -> Counter[str]:
    """How many of these numbers have each unit."""
    found = Counter(by_distinct(cells, lambda text: measure_of(text)[1], object).tolist())
    del found[""]
    return found


def read(cells: Strings, kinds: NDArray[np.uint8], notation: Notation) -> NDArray[np.float64]:
    """Numbers, or the seconds of dates, with NaN for what is missing."""
    result, left = np.full(len(kinds), np.nan), kinds > Cell.MISSING
    if not notation.is_date:
        unsure = {".": [Cell.POINT_OR_GROUP], ",": [Cell.COMMA_OR_GROUP]}.get(notation.decimal, [])
        plain = np.isin(kinds, [Cell.NUMBER, Cell.POINT, Cell.COMMA, *unsure])
        plain &= matches(cells, _PLAIN)
        texts = compute().replace_substring(cells.filter(plain), ",", ".")
        result[plain] = _array(texts.cast("float64"))
        size = np.abs(result)
        left &= ~plain | (size > LARGEST_NUMBER) | ((size < 1) & (notation.unit == "%"))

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
