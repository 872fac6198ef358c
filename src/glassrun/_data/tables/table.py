"""From a table's text cells to numbers, dates and categories."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._data.kinds import Batch
from glassrun._data.tables import values
from glassrun._data.tables.cells import Cells, Dialect
from glassrun._data.tables.chunks import Chunk, Spool
from glassrun._data.tables.values import DATES, NUMBERS, Cell
from glassrun._util.errors import GlassrunError, lacking, option
from glassrun.records import Feature

Witness = tuple[int, str]  # a row, and its cell


@dataclass
class Profile:
    """How many cells of each kind a column holds, and the first of each."""

    counts: list[int] = field(default_factory=lambda: [0] * len(Cell))
    first: dict[int, Witness] = field(default_factory=dict)

    @property
    def numbers(self) -> int:
        return sum(self.counts[kind] for kind in NUMBERS)

    @property
    def dates(self) -> int:
        return sum(self.counts[kind] for kind in DATES)

    @property
    def filled(self) -> int:
        return sum(self.counts[Cell.NUMBER :])

    @property
    def numeric(self) -> bool:
        return self.numbers > self.filled / 2

    def first_of(self, *kinds: int) -> Witness | None:
        return min((self.first[kind] for kind in kinds if kind in self.first), default=None)


class Table:
    """A table that was parsed once, and can be read in chunks as often as needed."""

    def __init__(self, path: Path, dialect: Dialect | None = None) -> None:
        self.path, self._dialect = path, dialect or Dialect()
        self._cells = Cells(path, self._dialect)
        self._spool = Spool(self._cells)
        if not self._spool.size:
            raise GlassrunError(f"{path} has no rows of data.")
        self._kept = np.ones(self._spool.size, bool)
        self._profile()

    def __len__(self) -> int:
        return int(self._kept.sum())

    def keep(self, rows: NDArray[np.bool_]) -> None:
        """Leave the other rows out from now on."""
        if not rows.all():
            self._kept[self._kept.copy()] = rows
            self._profile()

    def chunks(self) -> Iterator[Chunk]:
        first = 0
        for chunk in self._spool:
            kept, first = self._kept[first : first + len(chunk.rows)], first + len(chunk.rows)
            if kept.any():
                yield chunk.only(kept)

    def _profile(self) -> None:
        self.columns: dict[str, Profile] = {}
        for chunk in self.chunks():
            profiles = [self.columns.setdefault(name, Profile()) for name in chunk.names]
            for kind in np.flatnonzero(np.bincount(chunk.kinds.ravel())).tolist():
                found = chunk.kinds == kind
                counts, firsts = found.sum(1).tolist(), found.argmax(1).tolist()
                for at, profile in enumerate(profiles):
                    profile.counts[kind] += counts[at]
                    if counts[at] and kind not in profile.first:
                        cell = chunk.cells[at * len(chunk.rows) + firsts[at]].as_py()
                        profile.first[kind] = int(chunk.rows[firsts[at]]), cell
        numeric = [one for one in self.columns.values() if one.numbers == one.filled]
        self._file_marks = {mark for one in numeric for mark in _marks_shown(one)}

    def require(self, names: Collection[str]) -> None:
        for name in names:
            if name not in self.columns:
                raise lacking(self.path, "column", name, self.columns)

    def kinds(self, name: str) -> NDArray[np.uint8]:
        return np.concatenate([chunk.column(name)[1] for chunk in self.chunks()])

    def column(self, name: str, feature: Feature, dates: Mapping[str, bool] = {}) -> NDArray[Any]:
        return np.concatenate([batch[name] for batch in self.batches({name: feature}, dates)])

    def batches(
        self, features: Mapping[str, Feature], dates: Mapping[str, bool] = {}
    ) -> Iterator[Batch]:
        """Text for "string" features, and otherwise floats, with NaN for an empty cell.

        `dates` names the columns to read as seconds, and says whether each has its day first.
        """
        self.require(features)
        orders = {name: self.day_first(name, dates[name]) for name in features if name in dates}
        numeric = (n for n, one in features.items() if one.dtype != "string" and n not in orders)
        marks = {name: self._mark(name) for name in numeric}

        def read(chunk: Chunk, name: str) -> NDArray[Any]:
            cells, kinds = chunk.column(name)
            if name in orders:
                return values.seconds(cells, orders[name])
            if name not in marks:
                return values.categories(cells)
            numbers = values.numbers(cells, kinds, marks[name])
            for row in np.flatnonzero(np.abs(numbers) > np.finfo(np.float32).max)[:1]:
                witness = int(chunk.rows[row]), cells[row].as_py()
                raise self._error(name, witness, "is too large for float32. Correct it.")
            return numbers.astype(features[name].dtype, copy=False)

        return ({name: read(chunk, name) for name in features} for chunk in self.chunks())

    def day_first(self, name: str, otherwise: bool) -> bool:
        """The order of a column of dates, by its own evidence if it has any."""
        column = self.columns[name]
        if witness := column.first_of(*NUMBERS, Cell.TEXT):
            raise self._error(name, witness, "is not a date. Write it as 2024-01-31.")
        day, month = column.first_of(Cell.DAY_FIRST), column.first_of(Cell.MONTH_FIRST)
        if day and month:
            cause = f"has day and month in another order than {min(day, month)[1]!r}. Use one."
            raise self._error(name, max(day, month), cause)
        return bool(day) if day or month else otherwise

    def _mark(self, name: str) -> str:
        """The column's decimal mark: its own evidence, then the file's, then the format's."""
        column, given = self.columns[name], self._dialect.decimal
        if witness := column.first_of(*DATES, Cell.TEXT):
            mend = (
                f"Correct it. For datagen, {option('categorical', name)} or "
                f"{option('ignore', name)} also do."
            )
            raise self._error(name, witness, f"is not a number. {mend}")
        shown = _marks_shown(column)
        marks = {*shown, *filter(None, [given])}
        if len(marks) > 1:
            mark = "," if given != "," else "."
            cause = f"has the decimal mark {mark!r}, unlike other numbers. Use one mark."
            raise self._error(name, shown[mark], cause)
        ambiguous = column.first_of(Cell.POINT_OR_GROUP, Cell.COMMA_OR_GROUP)
        if marks or not ambiguous:
            return (*marks, ".")[0]
        if len(self._file_marks) == 1:
            return next(iter(self._file_marks))
        if "." in ambiguous[1] and self._cells.delimiter != ";":
            return "."
        cause = (
            "may have a decimal mark or a thousands separator. Pass "
            f"{option('decimal', '.')} or {option('decimal', ',')}"
        )
        raise self._error(name, ambiguous, cause)

    def _error(self, name: str, witness: Witness, cause: str) -> GlassrunError:
        row, cell = witness
        return GlassrunError(f"{self.path}, row {row}, column {name!r}: {cell!r:.60} {cause}")


def _marks_shown(column: Profile) -> dict[str, Witness]:
    kinds = {".": Cell.POINT, ",": Cell.COMMA}
    return {mark: column.first[kind] for mark, kind in kinds.items() if kind in column.first}
