"""From a table's text cells to numbers and categories."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from glassrun._datasets.columns import MISSING
from glassrun._datasets.kinds import Batch
from glassrun._tables.cells import Cells
from glassrun._util.errors import GlassrunError, lacking, warn
from glassrun.records import Feature

Series = Any  # of pandas
_ORNAMENT = "^[$€£¥][ \xa0]?|[ \xa0]?[$€£¥%]$"
_SPACES = " \xa0\u202f'’"


def _number_pattern(decimal: str) -> str:
    point, group = re.escape(decimal), ",.".replace(decimal, "") + _SPACES
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}][0-9]{{3}})+)"
    return rf"[-+]?(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][-+]?[0-9]+)?"


def _number_texts(cells: Series) -> Series:
    """The cells that are not marked as missing, without currency signs and the like."""
    cells = cells[~cells.str.lower().isin(MISSING)].str.replace("−", "-")
    if cells.str.contains("[$€£¥%(]").any():
        cells = cells.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
        cells = cells.str.replace("^-[$€£¥]", "-", regex=True).str.replace(
            _ORNAMENT, "", regex=True
        )
    return cells


@dataclass
class Profile:
    """What one column holds. Each witness is a (row, cell)."""

    numbers: int = 0
    texts: int = 0
    first_text: tuple[int, str] | None = None
    only_with: dict[str, tuple[int, str]] = field(default_factory=dict)  # by decimal mark
    ambiguous: tuple[int, str] | None = None  # such as 1,234

    def add(self, cells: Series) -> None:
        def first(holds: Series) -> tuple[int, str] | None:
            return (holds.idxmax(), cells[holds.idxmax()]) if holds.any() else None

        texts = _number_texts(cells)
        point, comma = (texts.str.fullmatch(_number_pattern(mark)) for mark in ".,")
        self.numbers += int((point | comma).sum())
        self.texts += int((~(point | comma)).sum())
        self.first_text = self.first_text or first(~(point | comma))
        self.ambiguous = self.ambiguous or first(point & comma & texts.str.contains("[.,]"))
        for mark, holds in ((".", point & ~comma), (",", comma & ~point)):
            if witness := first(holds):
                self.only_with.setdefault(mark, witness)

    @property
    def numeric(self) -> bool:
        return self.numbers > self.texts


class Table:
    """A table, profiled in one pass so that it can then be read in chunks.

    With `label`, rows that leave it empty are dropped, and `unlabelled` counts them.
    """

    def __init__(self, path: Path, *, decimal: str | None = None, label: str | None = None) -> None:
        self.path, self._decimal, self._label = path, decimal, label
        self._cells = Cells(path)
        self.columns: dict[str, Profile] = {}
        self.unlabelled = 0
        for frame in self._frames():
            for name in frame:
                self.columns.setdefault(name, Profile()).add(frame[name])
        for doubt in self._cells.doubts.values():
            warn(doubt)
        if not self.columns and not self.unlabelled:
            raise GlassrunError(f"{path} has no rows of data.")

    def _frames(self) -> Iterator[Any]:
        self.unlabelled = 0
        for frame in self._cells:
            if self._label is not None:
                labelled = frame.reindex(columns=[self._label], fill_value="")[self._label] != ""
                self.unlabelled += int((~labelled).sum())
                frame = frame[labelled]
            if len(frame):
                yield frame

    def require(self, names: Collection[str]) -> None:
        for name in names:
            if name not in self.columns:
                raise lacking(self.path, "column", name, self.columns)

    def batches(self, features: Mapping[str, Feature]) -> Iterator[Batch]:
        """Text for "string" features, and otherwise floats, with NaN for an empty cell."""
        self.require(features)
        marks = {n: self._mark(n) for n, feature in features.items() if feature.dtype != "string"}
        for frame in self._frames():
            frame = frame.reindex(columns=[*features], fill_value="")
            yield {
                name: self._numbers(frame[name], marks[name]).astype(feature.dtype)
                if name in marks
                else _categories(frame[name])
                for name, feature in features.items()
            }

    def _mark(self, name: str) -> str:
        """The column's decimal mark: its own evidence, then the file's, then the format's."""
        column = self.columns[name]
        if column.first_text:
            mend = f"Correct it. For datagen, --categorical {name!r} or --ignore {name!r} also do."
            raise self._error(name, column.first_text, f"is not a number. {mend}")
        marks = {*column.only_with, *filter(None, [self._decimal])}
        if len(marks) > 1:
            mark = "," if self._decimal != "," else "."
            cause = f"has the decimal mark {mark!r}, unlike other numbers. Use one mark."
            raise self._error(name, column.only_with[mark], cause)
        if marks or not column.ambiguous:
            return (*marks, ".")[0]
        numeric = (other for other in self.columns.values() if not other.texts)
        marks = {mark for other in numeric for mark in other.only_with}
        if len(marks) == 1:
            return marks.pop()
        if "." in column.ambiguous[1] and self._cells.delimiter != ";":
            return "."
        cause = "may have a decimal mark or a thousands separator. Pass --decimal . or --decimal ,"
        raise self._error(name, column.ambiguous, cause)

    def _numbers(self, cells: Series, mark: str) -> Any:
        texts = _number_texts(cells).str.replace(f"[^-+0-9eE{mark}]", "", regex=True)
        numbers = texts.str.replace(",", ".").astype("float64").reindex(cells.index)
        if (too_large := numbers.abs() > np.finfo(np.float32).max).any():
            witness = too_large.idxmax(), cells[too_large.idxmax()]
            raise self._error(cells.name, witness, "is too large for float32. Correct it.")
        return numbers.to_numpy()

    def _error(self, name: str, witness: tuple[int, str], cause: str) -> GlassrunError:
        row, cell = witness
        return GlassrunError(f"{self.path}, row {row}, column {name!r}: {cell!r:.60} {cause}")


def _categories(cells: Series) -> Any:
    """One spelling for accents, and for the truth values that each program writes its own way."""
    lower = cells.str.lower()
    return cells.mask(lower.isin(("true", "false")), lower).str.normalize("NFC").to_numpy(object)
