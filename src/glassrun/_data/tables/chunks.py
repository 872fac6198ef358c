"""Some rows of a table as one array of text, so that the work per column is tiny."""

import itertools
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from glassrun._data.notation import Cell, Typed
from glassrun._data.tables import values
from glassrun._data.tables.values import Strings, arrow, compute


@dataclass(frozen=True)
class Chunk:
    names: Sequence[str]
    rows: NDArray[np.int64]
    """Each row's number in the file."""
    cells: Strings
    """Column after column."""
    kinds: NDArray[np.uint8]
    """`[columns, rows]`: what each cell holds, as a `Cell`."""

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
        cells = compute().utf8_trim_whitespace(cells.fill_null(""))
        numbers, kinds = np.fromiter(rows, np.int64), values.kinds_of(cells)
        unsure = np.flatnonzero(kinds == Cell.POINT_OR_GROUP).tolist()
        kinds[[at for at in unsure if isinstance(flat[at], Typed)]] = Cell.POINT
        return cls(names, numbers, cells, kinds.reshape(len(names), len(numbers)))

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: at for at, name in enumerate(self.names)}

    def column(self, name: str) -> tuple[Strings, NDArray[np.uint8]]:
        """The cells and their kinds. Rows of JSON may lack a column."""
        size = len(self.rows)
        if (at := self._places.get(name)) is None:
            return arrow().array([""] * size, "large_string"), np.full(size, Cell.EMPTY, np.uint8)
        return self.cells.slice(at * size, size), self.kinds[at]

    def only(self, kept: NDArray[np.bool_]) -> Self:
        if kept.all():
            return self
        cells = self.cells.filter(np.tile(kept, len(self.names)))
        return type(self)(self.names, self.rows[kept], cells, self.kinds[:, kept])


class Spool:
    """Chunks in a temporary file, so that a table is parsed once however often it is read."""

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._index: list[tuple[Sequence[str], int]] = []
        self.size = 0
        for chunk in chunks:
            self._index.append((chunk.names, self._file.tell()))
            _, offsets, text = chunk.cells.buffers()
            ends = np.frombuffer(offsets, np.int64)[chunk.cells.offset :][: len(chunk.cells) + 1]
            for array in (chunk.rows, chunk.kinds, ends, np.frombuffer(text or b"", np.uint8)):
                np.save(self._file, array)
            self.size += len(chunk.rows)

    def __iter__(self) -> Iterator[Chunk]:
        for names, place in self._index:
            self._file.seek(place)
            rows, kinds, *buffers = (np.load(self._file) for _ in range(4))
            buffers = [None, *map(arrow().py_buffer, buffers)]
            cells = arrow().Array.from_buffers(arrow().large_string(), kinds.size, buffers)
            yield Chunk(names, rows, cells, kinds)
