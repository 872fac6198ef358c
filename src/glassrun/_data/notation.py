"""How one cell is read: as a number, a date or a category, in the way that training settled.

An export copies this file, so it needs only the standard library.
"""

import enum
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from numbers import Number
from typing import Any

from glassrun._data.written_dates import USUAL_LAST_YEAR, seconds_of

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "–", "—", ".", "\\n")
CURRENCIES = frozenset("$€£¥₹")
LARGEST_NUMBER = 3.4028234663852886e38  # of float32
_PRINTED_AS_MISSING = ("None", "nan", "NaN", "NaT", "<NA>")
_SIGN = f"[{''.join(sorted(CURRENCIES))}]"
_MEASURE = re.compile(
    rf"(?P<sign>[-+]?)(?P<before>{_SIGN}?)\s?(?P<digits>[-+]?[0-9.,\s'’]*[0-9.](?:[eE][-+]?[0-9]+)?)"
    rf"(?:\s?(?P<symbol>{_SIGN}|%)|\s(?P<word>(?:[^\W\d_]|°)(?:[^\W\d_]|[/°]){{0,11}}))?"
)
_DURATION = re.compile(
    r"(?:(-?[0-9]+) days?,? \+?)?([0-9]+):([0-5][0-9])(?::([0-9]{2}(?:\.[0-9]+)?))?"
)
_PLAIN = re.compile(r"-?[0-9]{1,20}(\.[0-9]{1,20})?")
_WITH_MARK = {
    mark: re.compile(
        rf"[-+]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}\s'’][0-9]{{3}})+)(?:\{mark}[0-9]*)?"
        rf"|\{mark}[0-9]+)(?:[eE][-+]?[0-9]+)?"
    )
    for mark, group in (".,", ",.")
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


class Typed(str):
    """The text of a value that was a number already, so that its point is a decimal point."""

    __slots__ = ()


def text_of(value: Any) -> str:
    """The cell that stands for a program's value."""
    if isinstance(value, str):
        return value
    if (text := str(value)) in _PRINTED_AS_MISSING:
        return ""
    if type(value).__name__ == "timedelta64":
        value = value.astype("timedelta64[us]").item()
    if isinstance(value, timedelta):
        return duration_of(value.total_seconds())
    return Typed(text) if isinstance(value, Number) else text


def duration_of(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds % 1 == 0 else f"{seconds:.9f} s"


def measure_of(text: str) -> tuple[str, str]:
    """The digits of what may be a number, and its unit. A duration is in seconds."""
    if duration := _DURATION.fullmatch(text):
        days, hours, minutes, seconds = map(float, duration.groups("0"))
        total = 86_400 * days + 3600 * hours + 60 * minutes + seconds
        return f"{round(total * 1e6)}e-6", "s"  # A point would pass for the column's decimal mark.
    text = text.replace("−", "-")
    match = _MEASURE.fullmatch(f"-{text[1:-1]}" if text[:1] + text[-1:] == "()" else text)
    if match is None or (match["before"] and (match["symbol"] or match["word"])):
        return "", ""
    return match["sign"] + match["digits"], match["before"] or match["symbol"] or match[
        "word"
    ] or ""


def kind_of(text: str) -> Cell:
    if len(text) > 80:
        return Cell.TEXT
    if text.lower() in MISSING:
        return Cell.MISSING if text else Cell.EMPTY
    digits = measure_of(text)[0]
    point, comma = (pattern.fullmatch(digits) for pattern in _WITH_MARK.values())
    if point and comma and "." in digits:
        return Cell.POINT if isinstance(text, Typed) else Cell.POINT_OR_GROUP
    if point and comma:
        return Cell.COMMA_OR_GROUP if "," in digits else Cell.NUMBER
    if point or comma:
        return Cell.POINT if point else Cell.COMMA
    day_first, month_first = seconds_of(text, True), seconds_of(text, False)
    if day_first == month_first:
        return Cell.TEXT if day_first is None else Cell.DATE
    if day_first is None or month_first is None:
        return Cell.MONTH_FIRST if day_first is None else Cell.DAY_FIRST
    return Cell.EITHER_FIRST


@dataclass(frozen=True, kw_only=True)
class Notation:
    """How a column writes its numbers or its dates."""

    decimal: str = ""
    """The decimal mark, if anything showed it."""
    whole: bool = False
    """Whether it held only whole numbers."""
    unit: str = ""
    is_date: bool = False
    day_first: bool | None = None
    last_year: int = USUAL_LAST_YEAR
    """The latest that a year of two digits can be."""
    separator: str = ""
    """What stands between tags."""

    def read(self, text: str) -> float:
        """A date is in seconds since 1970. A `ValueError` says why a cell cannot be read."""
        plain = not self.is_date and self.unit != "%" and _PLAIN.fullmatch(text)
        if plain and (self.decimal == "." or not plain[1]):  # Most are, and this is far quicker.
            return float(text)
        if (kind := kind_of(text)) <= Cell.MISSING:
            return math.nan
        return self._seconds(text, kind) if self.is_date else self._number(text, kind)

    def _number(self, text: str, kind: Cell) -> float:
        if text.lower() in ("true", "false"):
            return float(text.lower() == "true")
        if kind not in NUMBERS:
            raise ValueError("is not a number.")
        digits, unit = measure_of(text)
        mark = {Cell.POINT: ".", Cell.COMMA: ","}.get(kind, self.decimal)
        if not mark and (
            kind == Cell.COMMA_OR_GROUP or (kind == Cell.POINT_OR_GROUP and self.whole)
        ):
            raise ValueError(
                "may have a decimal mark or a thousands separator. Leave the latter out."
            )
        number = float(re.sub(f"[^-+0-9eE{mark or '.'}]", "", digits).replace(",", "."))
        if unit.lower() not in ("", self.unit.lower()) and (self.unit or unit not in CURRENCIES):
            had = repr(self.unit) if self.unit else "none"
            raise ValueError(f"has the unit {unit!r}, and the training data has {had}. Convert it.")
        if self.unit == "%" and not unit and 0 < abs(number) < 1:
            raise ValueError(f"may be {number:g}% or {100 * number:g}%. Write it with the sign.")
        if abs(number) > LARGEST_NUMBER:
            raise ValueError("is too large for float32. Correct it.")
        return number

    def _seconds(self, text: str, kind: Cell) -> float:
        if kind not in DATES:
            raise ValueError("is not a date. Write it as 2024-01-31.")
        day_first = self.day_first
        if day_first is None:
            if kind == Cell.EITHER_FIRST and "." not in text[:3]:
                raise ValueError("may have its day or its month first. Write it as 2024-01-31.")
            day_first = kind != Cell.MONTH_FIRST
        if (seconds := seconds_of(text, day_first, self.last_year)) is None:
            raise ValueError(
                f"needs its {'day' if day_first else 'month'} first, or the form 2024-01-31."
            )
        return seconds


def spelled(text: str) -> str:
    """One spelling for accents, and for the truth values that each program writes its own way."""
    lower = text[:6].lower()
    return lower if lower in ("true", "false") else unicodedata.normalize("NFC", str(text))


def _folded(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).replace("_", " ").casefold().split())
    if number := re.fullmatch(r"(-?)0*([0-9]+)(?:[.,]([0-9]*?)0*)?", text):
        return "{}{}.{}".format(*number.groups(""))
    return "" if text in MISSING else text.removesuffix(".")


def usual_spellings(counts: Mapping[str, int]) -> list[str]:
    """Of words that differ only as `Spellings` allows, the commonest. Short codes all stay."""
    chosen: dict[str, str] = {}
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        is_word = sum(map(str.isalpha, _folded(text))) > 1
        chosen.setdefault(_folded(text) if is_word else f"\0{text}", text)
    return sorted(chosen.values())


class Spellings:
    """Finds a known name as another program wrote it: in another case, or 3.0 for 03."""

    def __init__(self, known: Iterable[str]) -> None:
        self._known = dict.fromkeys(known)
        self._by_fold = {_folded(name): name for name in reversed(self._known)}

    def __call__(self, text: str) -> str:
        """The known spelling, or `text` itself if there is none."""
        return text if text in self._known else self._by_fold.get(_folded(text), text)
