"""Reading each format of table as chunks of text cells, as people really save them."""

import csv
import io
import itertools
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from glassrun._data.lines import first_bytes, lines_of
from glassrun._data.tables.chunks import Chunk
from glassrun._data.tables.delimited import Delimited
from glassrun._data.tables.values import Cell, arrow
from glassrun._util.errors import GlassrunError, import_extra, option, unknown_name, warn

_CELLS_AT_ONCE = 400_000
# A wide chunk needs rows too, so that the work for each of its columns stays a small part.
_FEWEST_ROWS, _MOST_CELLS = 256, 2_500_000
_LONGEST_LINE = 16 << 20
_LONGEST_JSON = 512 << 20


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """How to read a file, where its content alone does not tell."""

    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    no_header: bool = False
    sheet: str | None = None
    lists: Mapping[str, str] = field(default_factory=dict)
    """The columns whose lists stay one cell, each with the text that joins their items."""


class Cells:
    """The format is told from the content. `delimiter` is None unless it is delimited text."""

    def __init__(self, path: Path, dialect: Dialect) -> None:
        self.path, self._dialect = path, dialect
        self.delimiter: str | None = None
        if path.is_dir():
            raise GlassrunError(f"{path} is a folder with no table named train. Name one file.")

    def __iter__(self) -> Iterator[Chunk]:
        for chunk in self._chunks():
            filled = (chunk.kinds != Cell.EMPTY).any(axis=0)
            if filled.any():
                yield chunk.only(filled)

    def _chunks(self) -> Iterator[Chunk]:
        with self.path.open("rb") as file:
            start = file.read(4)
        if start == b"PAR1":
            return self._parquet()
        if start == b"\xd0\xcf\x11\xe0" or (start == b"PK\x03\x04" and _is_workbook(self.path)):
            text = self._sheet_as_text()
            return self._delimited(io.StringIO(text), lambda: io.StringIO(text), ",")
        start = re.sub(rb"[\0\s]|^[\x80-\xff]+", b"", first_bytes(self.path))
        named_json = ".json" in self.path.suffixes and start and not start.startswith(b"{")
        if start.startswith(b"[{") or named_json:
            return self._objects(enumerate(self._json_array(), 1))
        if re.match(rb'\{["}]', start):
            lines = enumerate(self._lines(_LONGEST_LINE), 1)
            return self._objects((n, self._json(line, n)) for n, line in lines if line.strip())
        return self._delimited(self._text(), self._text, None)

    def _lines(self, longest: int) -> Iterator[str]:
        return lines_of(self.path, self._dialect.encoding, any_ending=True, longest=longest)

    def _text(self) -> Iterator[str]:
        return (line + "\n" for line in self._lines(_LONGEST_LINE))

    def _delimited(
        self, lines: Iterator[str], again: Callable[[], Iterator[str]], delimiter: str | None
    ) -> Iterator[Chunk]:
        table = Delimited(self.path, lines, again, delimiter, self._dialect.no_header)
        self.delimiter = table.delimiter
        names, rows = [name for name in table.names if name], table.rows()
        while part := list(itertools.islice(rows, _rows_at_once(len(table.names)))):
            numbers, cells = zip(*part, strict=True)
            columns = itertools.compress(zip(*cells, strict=True), table.names)
            yield Chunk.of(names, numbers, columns)

    def _sheet_as_text(self) -> str:
        calamine = import_extra("python_calamine", "tables")
        try:
            with self.path.open("rb") as file:
                book = calamine.CalamineWorkbook.from_filelike(file)
            sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
            filled = {name: one.height * one.width for name, one in sheets.items() if one.height}
            # The first is often a cover or a summary.
            name = self._dialect.sheet or max(filled, key=filled.__getitem__, default=None)
            if name is None:
                return ""
            if name not in book.sheet_names:
                raise unknown_name(f"sheet in {self.path}:", name, book.sheet_names)
            rows = sheets[name].to_python(skip_empty_area=False)
        except calamine.CalamineError as error:
            raise GlassrunError(f"{self.path} is a damaged or locked workbook: {error}") from None
        if len(filled) > 1 and not self._dialect.sheet:
            warn(
                f"{self.path} has {len(filled)} sheets, and {name!r} is read. Choose with "
                f"{option('sheet')}."
            )
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            (int(c) if isinstance(c, float) and c.is_integer() else c for c in row) for row in rows
        )
        return text.getvalue()

    def _json_array(self) -> list[Any]:
        lines, size = [], 0
        for line in self._lines(_LONGEST_JSON):
            lines.append(line)
            if (size := size + len(line)) > _LONGEST_JSON:
                raise GlassrunError(
                    f"{self.path} is past the limit of 512 MB for a JSON array. Use JSON Lines."
                )
        rows = self._json("\n".join(lines), None)
        return rows if isinstance(rows, list) else [rows]

    def _json(self, text: str, row: int | None) -> Any:
        try:
            return json.loads(text, parse_float=str, parse_int=str)
        except (ValueError, RecursionError) as error:
            if row is None:
                raise GlassrunError(f"{self.path} is damaged JSON: {error}.") from None
            raise GlassrunError(
                f"{self.path}, row {row}: JSON Lines has one whole object on each line, and this "
                f"is none ({error})."
            ) from None

    def _objects(self, numbered: Iterable[tuple[int, Any]]) -> Iterator[Chunk]:
        rows: dict[int, dict[str, Any]] = {}
        for number, row in numbered:
            if not isinstance(row, dict):
                raise GlassrunError(f"{self.path}, row {number}: {row!r:.40} is no JSON object.")
            rows[number] = dict(flatten("", row, self._dialect.lists))
            if len(rows) >= min(5000, _rows_at_once(len(rows[number]))):
                yield _chunk_of_objects(rows)
                rows = {}
        if rows:
            yield _chunk_of_objects(rows)

    def _parquet(self) -> Iterator[Chunk]:
        try:
            with import_extra("pyarrow.parquet", "tables").ParquetFile(self.path) as file:
                names = [n for n in file.schema_arrow.names if not n.startswith("__index_level_")]
                first = 1
                for batch in file.iter_batches(
                    _rows_at_once(len(names)), columns=names, use_threads=False
                ):
                    numbers, first = range(first, first + len(batch)), first + len(batch)
                    try:
                        columns = [column.cast("string").to_pylist() for column in batch.columns]
                    except (arrow().ArrowNotImplementedError, arrow().ArrowInvalid):
                        yield from self._objects(zip(numbers, batch.to_pylist(), strict=True))
                    else:
                        yield Chunk.of(batch.schema.names, numbers, columns)
        except (arrow().ArrowException, OSError) as error:
            raise GlassrunError(f"{self.path} is a damaged Parquet file: {error}") from None


def _rows_at_once(width: int) -> int:
    width = max(1, width)
    return max(_CELLS_AT_ONCE // width, min(_FEWEST_ROWS, _MOST_CELLS // width + 1))


def _is_workbook(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return bool({"[Content_Types].xml", "content.xml"} & set(archive.namelist()))
    except zipfile.BadZipFile as error:
        raise GlassrunError(f"{path} is a damaged workbook or zip archive: {error}.") from None


def _chunk_of_objects(rows: dict[int, dict[str, Any]]) -> Chunk:
    names = list(dict.fromkeys(itertools.chain.from_iterable(rows.values())))
    return Chunk.of(names, rows, ((row.get(name) for row in rows.values()) for name in names))


def flatten(name: str, value: Any, lists: Mapping[str, str] = {}) -> Iterator[tuple[str, Any]]:
    """Nested values become columns such as size.width and vector.0."""
    if isinstance(value, list) and name in lists:
        yield name, lists[name].join(map(str, value))
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten(f"{name}.{key}" if name else str(key).strip(), item, lists)
    else:
        yield name, value if value is None else str(value)
