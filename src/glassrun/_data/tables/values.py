"""What a cell's text holds: a number in some notation, a date, a mark for missing, or words."""

import enum
import re
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._data.columns import MISSING
from glassrun._data.tables.dates import LIKE_A_DATE, seconds_of
from glassrun._util.errors import import_extra

Strings = Any  # an array of pyarrow's
_PLAIN = r"^-?[0-9]+(\.[0-9]+)?$"
_SPACES = " \xa0\u202f'’"
_ORNAMENTS = {
    "−": "-",
    r"^\((.*)\)$": r"-\1",
    "^-[$€£¥]": "-",
    "^[$€£¥][ \xa0\u202f]?|[ \xa0\u202f]?[$€£¥%]$": "",
}


class Cell(enum.IntEnum):
    EMPTY = 0
    MISSING = enum.auto()
    NUMBER = enum.auto()  # with no mark
    POINT = enum.auto()  # 1.5
    COMMA = enum.auto()  # 1,5
    POINT_OR_GROUP = enum.auto()  # 1.500
    COMMA_OR_GROUP = enum.auto()  # 1,500
    DATE = enum.auto()
    DAY_FIRST = enum.auto()  # 13/01/2024
    MONTH_FIRST = enum.auto()  # 01/13/2024
    EITHER_FIRST = enum.auto()  # 01/02/2024
    TEXT = enum.auto()


NUMBERS = range(Cell.NUMBER, Cell.DATE)
DATES = range(Cell.DATE, Cell.TEXT)


def arrow() -> Any:
    return import_extra("pyarrow", "tables")


def compute() -> Any:
    return import_extra("pyarrow.compute", "tables")


def _array(values: Any) -> NDArray[Any]:
    return np.asarray(values.to_numpy(zero_copy_only=False))


def _matches(cells: Strings, pattern: str) -> NDArray[np.bool_]:
    return _array(compute().match_substring_regex(cells, pattern))


def _by_distinct(cells: Strings, function: Callable[[Strings], Any], dtype: Any) -> NDArray[Any]:
    encoded = cells.dictionary_encode()
    return np.asarray(np.array(function(encoded.dictionary), dtype)[_array(encoded.indices)])


def kinds_of(cells: Strings) -> NDArray[np.uint8]:
    """Most cells of a large table are plain numbers, and take one regular expression."""
    plain, point = _matches(cells, _PLAIN), _array(compute().find_substring(cells, "."))
    kinds = np.where(point < 0, Cell.NUMBER, Cell.POINT).astype(np.uint8)
    unsure = plain & (point > 0) & (_array(compute().binary_length(cells)) - point == 4)
    if unsure.any():
        grouped = _matches(cells.filter(unsure), r"^-?[1-9][0-9]{0,2}\.")
        kinds[unsure] = np.where(grouped, Cell.POINT_OR_GROUP, Cell.POINT)
    if not plain.all():
        kinds[~plain] = _by_distinct(cells.filter(~plain), _kinds_of_others, np.uint8)
    return kinds


def _kinds_of_others(cells: Strings) -> NDArray[np.uint8]:
    kinds = np.full(len(cells), Cell.TEXT, np.uint8)
    if (digits := _matches(cells, "[0-9]")).any():
        bare = _bare(cells.filter(digits))
        point, comma = (_matches(bare, _number_pattern(mark)) for mark in ".,")
        has_point, has_comma = (_array(compute().match_substring(bare, mark)) for mark in ".,")
        kinds[digits] = np.select(
            [point & comma & has_point, point & comma & has_comma, point & comma, point, comma],
            [Cell.POINT_OR_GROUP, Cell.COMMA_OR_GROUP, Cell.NUMBER, Cell.POINT, Cell.COMMA],
            Cell.TEXT,
        )
        if (dated := (kinds == Cell.TEXT) & _matches(cells, LIKE_A_DATE)).any():
            kinds[dated] = [*map(_kind_of_date, cells.filter(dated).to_pylist())]
    marks = arrow().array(MISSING, "large_string")
    kinds[_array(compute().is_in(compute().ascii_lower(cells), marks))] = Cell.MISSING
    kinds[_array(compute().binary_length(cells)) == 0] = Cell.EMPTY
    return kinds


def _kind_of_date(text: str) -> Cell:
    day_first, month_first = seconds_of(text, True), seconds_of(text, False)
    if day_first == month_first:
        return Cell.TEXT if day_first is None else Cell.DATE
    if day_first is None or month_first is None:
        return Cell.MONTH_FIRST if day_first is None else Cell.DAY_FIRST
    return Cell.EITHER_FIRST


def _number_pattern(decimal: str) -> str:
    point, group = re.escape(decimal), ",.".replace(decimal, "") + _SPACES
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}][0-9]{{3}})+)"
    return rf"^[-+]?(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][-+]?[0-9]+)?$"


def _bare(cells: Strings) -> Strings:
    """Without currency signs and the like."""
    if _matches(cells, "[−$€£¥%(]").any():
        for pattern, replacement in _ORNAMENTS.items():
            cells = compute().replace_substring_regex(cells, pattern, replacement)
    return cells


def numbers(cells: Strings, kinds: NDArray[np.uint8], mark: str) -> NDArray[np.float64]:
    """With NaN for each cell that is no number."""
    present = (kinds >= NUMBERS.start) & (kinds < NUMBERS.stop)
    texts, result = cells if present.all() else cells.filter(present), np.full(len(kinds), np.nan)
    try:
        plain = texts.cast("float64") if mark == "." else None
    except arrow().ArrowInvalid:
        plain = None
    if plain is None:
        texts = compute().replace_substring_regex(_bare(texts), f"[^-+0-9eE{mark}]", "")
        plain = compute().replace_substring(texts, ",", ".").cast("float64")
    result[present] = _array(plain)
    return result


def seconds(cells: Strings, day_first: bool) -> NDArray[np.float64]:
    """Since 1970, with NaN for each cell that is no date."""

    def read(texts: Strings) -> list[float | None]:
        return [seconds_of(text, day_first) for text in texts.to_pylist()]

    return _by_distinct(cells, read, np.float64)


def categories(cells: Strings) -> NDArray[Any]:
    """One spelling for accents, and for the truth values that each program writes its own way."""

    def spelled(text: str) -> str:
        lower = text[:6].lower()
        return lower if lower in ("true", "false") else unicodedata.normalize("NFC", text)

    return _by_distinct(cells, lambda texts: [*map(spelled, texts.to_pylist())], object)
