"""The rows of CSV and its relatives."""

import csv
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from glassrun._data.tables.header import find_header
from glassrun._util.errors import GlassrunError, log, warn

_SAMPLE_LINES = 200
_LONGEST_CELL = 16 << 20
_END = "\0"  # No text holds it, so only an open quote can hide it.


class Delimited:
    """`names` has "" for a column that is not read. `again` opens the lines a second time."""

    def __init__(
        self,
        path: Path,
        lines: Iterator[str],
        again: Callable[[], Iterator[str]],
        delimiter: str | None,
        no_header: bool,
        prose: bool,
    ) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        sample = list(itertools.islice(lines, _SAMPLE_LINES))
        if not "".join(sample).strip():
            raise GlassrunError(f"{path} is empty.")
        self.path, self._no_header = path, no_header
        self.names, self._above, self.delimiter = find_header(path, sample, delimiter, no_header)
        self._lines = itertools.chain(sample[self._above :], lines, [_END])
        self._quotes = self.delimiter != "\t" or self._has_sound_quotes(again())
        self._doubted = prose  # Its cells often have several lines.

    def _has_sound_quotes(self, lines: Iterator[str]) -> bool:
        """Spreadsheets quote tab-separated cells, and other programs write them as they are."""
        reader = csv.reader(itertools.islice(lines, self._above, None), "excel-tab", strict=True)
        try:
            for _ in reader:
                pass
        except csv.Error:
            line = self._above + reader.line_num
            log.info(
                f"{self.path}: quotes are read as plain text, since by line {line} they "
                "do not pair up around cells."
            )
            return False
        return True

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's first line, and as many cells as there are names."""
        quoting: Any = csv.QUOTE_MINIMAL if self._quotes else csv.QUOTE_NONE
        reader = csv.reader(
            self._lines, delimiter=self.delimiter, skipinitialspace=True, quoting=quoting
        )
        width, done, names = len(self.names), self._above, self.names
        try:
            for cells in reader:
                line, done = done + 1, self._above + reader.line_num
                if cells and cells[-1].endswith(_END):
                    if done == line:
                        return
                    raise GlassrunError(f"{self.path}, row {line}: a quote is never closed.")
                if done > line:
                    self._doubt_joined_rows(cells, line, done)
                if len(cells) != width:
                    if width > 1 and len(cells) < 2 and not "".join(cells).strip():
                        continue  # A blank line is a row only of a table with one column.
                    cells = self._fitted(cells, line)
                # Joined files repeat their header.
                if cells[-1].strip() != names[-1] or [*map(str.strip, cells)] != names:
                    yield line, cells
        except csv.Error as error:
            raise GlassrunError(
                f"{self.path}, row {done + 1}: a quote is never closed ({error})."
            ) from None

    def _fitted(self, cells: list[str], line: int) -> list[str]:
        width = len(self.names)
        if "".join(cells[width:]).strip():
            raise GlassrunError(
                f"{self.path}, row {line}: it has more cells than the "
                f"{'other rows' if self._no_header else 'header'}, {width}. "
                f"Quote the cells that hold {self.delimiter!r}."
            )
        return cells[:width] + [""] * (width - len(cells))

    def _doubt_joined_rows(self, cells: list[str], line: int, last: int) -> None:
        """Two stray quotes make one cell of the rows between."""
        per_row = len(self.names) - 1
        for cell in (cell for cell in cells if "\n" in cell.strip() and not self._doubted):
            counts = [piece.count(self.delimiter) for piece in cell.split("\n")]
            inner, whole = counts[1:-1], sum(counts) == per_row * (len(counts) - 1)
            if whole or inner.count(per_row) > len(inner) / 2:
                self._doubted = True
                warn(
                    f"{self.path}, line {line}: a quote makes one cell of the lines up to {last}, "
                    "which look like rows. If it is stray, remove it."
                )
