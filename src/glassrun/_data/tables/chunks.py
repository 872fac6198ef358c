"""Some rows of a table as one array of text, so that the work per column is tiny."""

import itertools
import mmap
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from glassrun._data.notation import Cell, Notation, Typed
from glassrun._data.tables import values
from glassrun._data.tables.values import Strings, arrow, compute

_CELLS_AT_ONCE = 400_000
# A wide chunk needs rows too, so that the work for each of its columns stays a small part.
_FEWEST_ROWS, _MOST_CELLS = 256, 2_500_000
_CELLS_IN_A_CALL = 4000


@dataclass(frozen=True)
class Chunk:
    names: Sequence[str]
    rows: NDArray[np.int64]
    """Each row's number in the file."""
    cells: Strings
    """Column after column."""
    kinds: NDArray[np.uint8]
    """`[columns, rows]`: what each cell holds, as a `Cell`."""
    plain: NDArray[np.float64]
    """`[columns, rows]`: the value of each plain number, and NaN for any other cell."""

    @classmethod
    def of(
        cls, names: Sequence[str], rows: Iterable[int], columns: Iterable[Iterable[Any]]
    ) -> Self:
        flat = list(itertools.chain.from_iterable(columns))
        try:
            cells = arrow().array(flat, "large_string")
        except UnicodeEncodeError:  # JSON can hold half of a surrogate pair.
            mended = [cell and cell.encode(errors="replace") for cell in flat]
            cells = arrow().array(mended, "large_string")
        chunk = cls.of_cells(names, np.fromiter(rows, np.int64), cells.fill_null(""))
        kinds = chunk.kinds.reshape(-1)
        unsure = np.flatnonzero(kinds == Cell.POINT_OR_GROUP).tolist()
        kinds[[at for at in unsure if isinstance(flat[at], Typed)]] = Cell.POINT
        return chunk

    @classmethod
    def of_cells(cls, names: Sequence[str], rows: NDArray[np.int64], cells: Strings) -> Self:
        text, shape = values.buffers_of(cells)[1], (len(names), len(rows))
        if len(text) and not (text.min() > ord(" ") and text.max() < 128):
            cells = compute().utf8_trim_whitespace(cells)
        kinds, plain = np.empty(shape, np.uint8), np.empty(shape)
        # Short columns go together, since each call has a fixed cost.
        for first in range(0, shape[0], together := 1 + _CELLS_IN_A_CALL // max(1, shape[1])):
            part = slice(first * shape[1], (first + together) * shape[1])
            kinds.reshape(-1)[part], plain.reshape(-1)[part] = values.classified(cells[part])
        return cls(names, rows, cells, kinds, plain)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: at for at, name in enumerate(self.names)}

    def column(self, name: str) -> tuple[Strings, NDArray[np.uint8]]:
        """The cells and their kinds. Rows of JSON may lack a column."""
        size = len(self.rows)
        if (at := self._places.get(name)) is None:
            return arrow().array([""] * size, "large_string"), np.full(size, Cell.EMPTY, np.uint8)
        return self.cells.slice(at * size, size), self.kinds[at]

    def read(self, name: str, notation: Notation) -> NDArray[np.float64]:
        if (at := self._places.get(name)) is None:
            return np.full(len(self.rows), np.nan)
        return values.read(*self.column(name), self.plain[at], notation)

    def only(self, kept: NDArray[np.bool_]) -> Self:
        if kept.all():
            return self
        cells = self.cells.filter(np.tile(kept, len(self.names)))
        return type(self)(
            self.names, self.rows[kept], cells, self.kinds[:, kept], self.plain[:, kept]
        )


def rows_at_once(width: int) -> int:
    width = max(1, width)
    return max(_CELLS_AT_ONCE // width, min(_FEWEST_ROWS, _MOST_CELLS // width + 1))


class Spool:
    """Chunks in a temporary file, so that a table is parsed once however often it is read."""

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._index: list[tuple[Sequence[str], int, list[tuple[Any, tuple[int, ...]]]]] = []
        self.size = 0
        for chunk in chunks:
            # The widest types come first, so that all are aligned.
            ends, text = values.buffers_of(chunk.cells)
            arrays = chunk.rows, chunk.plain, ends, chunk.kinds, text
            start = self._file.seek(-self._file.tell() % mmap.ALLOCATIONGRANULARITY, 1)
            self._index.append((chunk.names, start, [(one.dtype, one.shape) for one in arrays]))
            self._file.writelines(np.ascontiguousarray(one).data for one in arrays)
            self.size += len(chunk.rows)
        self._file.flush()

    def __iter__(self) -> Iterator[Chunk]:
        """Each is mapped, so a pass reads only the columns that it uses."""
        for names, start, layout in self._index:
            record = np.dtype([(str(at), *one) for at, one in enumerate(layout)])
            place: Any = {"offset": start, "access": mmap.ACCESS_READ}
            stored = np.frombuffer(mmap.mmap(self._file.fileno(), record.itemsize, **place), record)
            rows, plain, ends, kinds, text = (stored[str(at)][0] for at in range(len(layout)))
            buffers = [None, arrow().py_buffer(ends), arrow().py_buffer(text)]
            cells = arrow().Array.from_buffers(arrow().large_string(), kinds.size, buffers)
            yield Chunk(names, rows, cells, kinds, plain)
