"""A table's cells, what each column holds, and its values in a given notation."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._data.kinds import Batch
from glassrun._data.notation import CURRENCIES, DATES, NUMBERS, Cell, Notation, Spellings
from glassrun._data.tables import values
from glassrun._data.tables.cells import Cells, Dialect
from glassrun._data.tables.chunks import Chunk, Spool
from glassrun._util.errors import GlassrunError, lacking
from glassrun.records import Feature

Witness = tuple[int, str]  # a row, and its cell
MARKS = {".": Cell.POINT, ",": Cell.COMMA}


@dataclass
class Profile:
    """How many cells of each kind a column holds, and the first of each."""

    counts: list[int] = field(default_factory=lambda: [0] * len(Cell))
    first: dict[int, Witness] = field(default_factory=dict)
    units: Counter[str] = field(default_factory=Counter)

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

    @property
    def usual_unit(self) -> str:
        return max(self.units, key=self.units.__getitem__, default="")

    @property
    def has_word_unit(self) -> bool:
        return any(unit not in {*CURRENCIES, "%"} for unit in self.units)

    def first_of(self, *kinds: int) -> Witness | None:
        return min((self.first[kind] for kind in kinds if kind in self.first), default=None)


class Table:
    """A table that was parsed once, and can be read in chunks as often as needed.

    A column that is one of `names`, but for its case or its spaces, goes by that name.
    """

    def __init__(
        self, path: Path, dialect: Dialect | None = None, names: Iterable[str] = ()
    ) -> None:
        self.path, self.dialect = path, dialect or Dialect()
        cells = Cells(path, self.dialect)
        self._spool = Spool(_renamed(cells, [*names]))
        self.delimiter, self.is_text = cells.delimiter, cells.is_text
        self.counted_in = cells.chunks_counted_in
        if not self._spool.size:
            raise GlassrunError(f"{path} has no rows of data.")
        self._kept = np.ones(self._spool.size, bool)
        self._profile()

    def __len__(self) -> int:
        return int(np.count_nonzero(self._kept))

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
            for kind in range(chunk.kinds.min(), chunk.kinds.max() + 1):
                if not (found := chunk.kinds == kind).any():
                    continue
                counts, firsts = (
                    [int(np.count_nonzero(row)) for row in found],
                    found.argmax(1).tolist(),
                )
                for at, profile in enumerate(profiles):
                    profile.counts[kind] += counts[at]
                    if counts[at] and kind not in profile.first:
                        cell = chunk.cells[at * len(chunk.rows) + firsts[at]].as_py()
                        profile.first[kind] = int(chunk.rows[firsts[at]]), cell
            are_numbers = (chunk.kinds >= NUMBERS.start) & (chunk.kinds < NUMBERS.stop)
            adorned = are_numbers & np.isnan(chunk.plain)
            for at in np.flatnonzero(adorned.any(axis=1)).tolist():
                cells = chunk.column(chunk.names[at])[0]
                profiles[at].units += values.units(cells.filter(adorned[at]))
        numeric = {name: one for name, one in self.columns.items() if one.numbers == one.filled}
        self.showing = {
            mark: [name for name, one in numeric.items() if one.counts[kind] and self.is_text]
            for mark, kind in MARKS.items()
        }
        """For each decimal mark, the columns of text that leave no doubt of it."""

    def require(self, names: Collection[str]) -> None:
        for name in names:
            if name not in self.columns:
                raise lacking(self.path, "column", name, self.columns)

    def kinds(self, name: str) -> NDArray[np.uint8]:
        return np.concatenate([chunk.column(name)[1] for chunk in self.chunks()])

    def row_numbers(self) -> NDArray[np.int64]:
        return np.concatenate([chunk.rows for chunk in self.chunks()])

    def filled_rows(self) -> NDArray[np.bool_]:
        return np.concatenate([chunk.kinds.any(axis=0) for chunk in self.chunks()])

    def distinct(self, name: str, wanted: Collection[int], pattern: str = "") -> set[str]:
        found: set[str] = set()
        for cells, kinds in (chunk.column(name) for chunk in self.chunks()):
            chosen = np.isin(kinds, [*wanted]) & values.matches(cells, pattern)
            found.update(cells.filter(chosen).unique().to_pylist())
        return found

    def column(self, name: str, feature: Feature, notation: Notation | None = None) -> NDArray[Any]:
        batches = self.batches({name: feature}, {name: notation} if notation else {})
        return np.concatenate([batch[name] for batch in batches])

    def batches(
        self, features: Mapping[str, Feature], notations: Mapping[str, Notation] = {}
    ) -> Iterator[Batch]:
        """Text for "string" features, and otherwise floats, with NaN for an empty cell."""
        self.require(features)

        def read(chunk: Chunk, name: str) -> NDArray[Any]:
            cells, _ = chunk.column(name)
            if features[name].dtype == "string":
                return values.words(cells)
            notation = notations.get(name) or Notation(unit=self.columns[name].usual_unit)
            try:
                found = chunk.read(name, notation)
            except values.CellError as error:
                row = int(chunk.rows[cells.to_pylist().index(error.text)])
                raise self.error(name, (row, error.text), error.cause) from None
            return found.astype(features[name].dtype, copy=False)

        return ({name: read(chunk, name) for name in features} for chunk in self.chunks())

    def error(self, name: str, witness: Witness, cause: str) -> GlassrunError:
        row, cell = witness
        return GlassrunError(f"{self.path}, row {row}, column {name!r}: {cell!r:.60} {cause}")


def _renamed(chunks: Iterable[Chunk], names: Collection[str]) -> Iterator[Chunk]:
    for chunk in chunks:
        given = Spellings(chunk.names)
        ours = {given(name): name for name in names if given(name) not in names}
        yield replace(chunk, names=[ours.get(name, name) for name in chunk.names])
