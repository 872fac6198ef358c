"""The rows of CSV and its relatives."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from glassrun._data.tables.chunks import Chunk, rows_at_once
from glassrun._data.tables.header import find_header
from glassrun._data.tables.values import arrow, compute
from glassrun._util.errors import GlassrunError, import_extra, log, warn

_SAMPLE_LINES = 200
_LONGEST_CELL = 16 << 20
_END = "\0"  # No text holds it, so only an open quote can hide it.


class Delimited:
    """`names` has "" for a column that is not read. `blocks` opens the text, in whole lines.

    Arrow parses each block in which every line is one whole row. Any other is read row by row,
    which pads short rows, follows a cell over several lines, and names the line of a fault.
    """

    def __init__(
        self,
        path: Path,
        blocks: Callable[[], Iterator[str]],
        delimiter: str | None,
        no_header: bool,
        prose: bool,
    ) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        rest, start = blocks(), ""
        while start.count("\n") < _SAMPLE_LINES and (block := next(rest, "")):
            start += block
        sample = list(itertools.islice(_lines([start]), _SAMPLE_LINES))
        if not "".join(sample).strip():
            raise GlassrunError(f"{path} is empty.")
        self.path, self._no_header = path, no_header
        self.names, self._above, self.delimiter = find_header(path, sample, delimiter, no_header)
        self._blocks = filter(
            None, itertools.chain([start[len("".join(sample[: self._above])) :]], rest)
        )
        self._done = self._above  # The number of lines that have been read
        has_quotes = self.delimiter == "\t" and any('"' in block for block in blocks())
        self._quotes = not has_quotes or self._has_sound_quotes(_lines(blocks()))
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

    def chunks(self) -> Iterator[Chunk]:
        names = [name for name in self.names if name]
        for block in self._blocks:
            if chunk := self._parsed(block):
                yield chunk
                continue
            rows = self._rows_from(block)
            while part := list(itertools.islice(rows, rows_at_once(len(self.names)))):
                numbers, cells = zip(*part, strict=True)
                yield Chunk.of(
                    names, numbers, itertools.compress(zip(*cells, strict=True), self.names)
                )

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's first line, and as many cells as there are names."""
        return (row for block in self._blocks for row in self._rows_from(block))

    def _parsed(self, block: str) -> Chunk | None:
        parser, places = import_extra("pyarrow.csv", "tables"), [*map(str, range(len(self.names)))]
        # Arrow takes a quote after a space for text.
        if (
            self._quotes
            and '"' in block
            and re.search(f'(^|[\n{re.escape(self.delimiter)}]) +"', block)
        ):
            return None
        content, count = block.encode(errors="replace"), block.count("\n")
        try:
            columns = parser.read_csv(
                arrow().BufferReader(content),
                parser.ReadOptions(
                    column_names=places, use_threads=False, block_size=len(content) + 1
                ),
                parser.ParseOptions(
                    delimiter=self.delimiter, quote_char='"' if self._quotes else False
                ),
                parser.ConvertOptions(
                    check_utf8=False, column_types=dict.fromkeys(places, "large_string")
                ),
            ).columns
        except ValueError:
            return None
        if len(columns[0]) != count or "\n" in columns[-1][-1].as_py():
            return None
        parts = [part for one in itertools.compress(columns, self.names) for part in one.chunks]
        names, rows = [name for name in self.names if name], self._done + 1 + np.arange(count)
        chunk = Chunk.of_cells(names, rows, arrow().concat_arrays(parts))
        if compute().index(chunk.column(names[-1])[0], names[-1]).as_py() >= 0:  # A header again?
            return None
        self._done += count
        return chunk

    def _rows_from(self, block: str) -> Iterator[tuple[int, list[str]]]:
        """To the end of the block, or if a row goes on there, to the end of a later one."""
        first = end = self._done

        def blocks() -> Iterator[str]:
            nonlocal end
            for one in itertools.chain([block], self._blocks):
                end += one.count("\n")
                yield one
            yield _END

        quoting: Any = csv.QUOTE_MINIMAL if self._quotes else csv.QUOTE_NONE
        reader = csv.reader(
            _lines(blocks()), delimiter=self.delimiter, skipinitialspace=True, quoting=quoting
        )
        width, done, names = len(self.names), first, self.names
        try:
            while done == first or done < end:
                cells = next(reader)
                line, done = done + 1, first + reader.line_num
                if cells and cells[-1].endswith(_END):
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
        self._done = done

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


def _lines(blocks: Iterable[str]) -> Iterator[str]:
    return (line for block in blocks for line in io.StringIO(block, newline="\n"))
