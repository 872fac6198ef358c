"""Reading each format of table as chunks of text cells, as people really save them."""

import csv
import functools
import io
import itertools
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from glassrun._data.lines import blocks_of, first_bytes, lines_of
from glassrun._data.notation import Cell, Typed, duration_of, kind_of
from glassrun._data.rows import flatten
from glassrun._data.tables.chunks import Chunk, rows_at_once
from glassrun._data.tables.delimited import Delimited
from glassrun._data.tables.values import arrow
from glassrun._util.errors import GlassrunError, import_extra, option, unknown_name, warn

_LETTERS_AT_ONCE, _CHATS_AT_ONCE = 4 << 20, 256
_LONGEST_LINE = 16 << 20
_LONGEST_JSON = 512 << 20
_VALUE = re.compile(r"[^\s,]")


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """How to read a file, where its content alone does not tell."""

    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    encoding: str | None = None
    no_header: bool = False
    sheet: str | None = None
    prose: bool = False
    keeps_empty_rows: bool = False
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
            filled = (chunk.kinds != Cell.EMPTY).any(axis=0) | self._dialect.keeps_empty_rows
            if filled.any():
                yield chunk.only(filled)

    def objects(self) -> Iterator[tuple[int, Any]]:
        """Each row's number, and the row as it was written: nested, typed and with its spaces."""
        if self._format == "parquet":
            rows = (row for batch in self._parquet_batches() for row in batch.to_pylist())
            return enumerate(map(_without_nulls, rows), 1)
        if self._format == "array":
            return self._json_array_by_line()
        if self._format == "lines":
            return self._json_lines(numbers=None)
        table = self._delimited()
        filled = ((number, cells) for number, cells in table.rows() if "".join(cells).strip())
        return ((number, dict(zip(table.names, cells, strict=True))) for number, cells in filled)

    @property
    def is_text(self) -> bool:
        """Otherwise its numbers have a type, and say nothing of how its texts write theirs."""
        return self._format == "delimited"

    @property
    def counted_in(self) -> str:
        """What the numbers of `objects` count."""
        return "row" if self._format in ("parquet", "workbook") else "line"

    @property
    def chunks_counted_in(self) -> str:
        return "object" if self._format == "array" else self.counted_in

    @functools.cached_property
    def _format(self) -> Literal["parquet", "workbook", "array", "lines", "delimited"]:
        with self.path.open("rb") as file:
            start = file.read(4)
        if start == b"PAR1":
            return "parquet"
        if start == b"\xd0\xcf\x11\xe0" or (start == b"PK\x03\x04" and _is_workbook(self.path)):
            return "workbook"
        start = re.sub(rb"[\0\s]|^[\x80-\xff]+", b"", first_bytes(self.path))
        named_json = ".json" in self.path.suffixes and start and not start.startswith(b"{")
        if start.startswith(b"[{") or named_json:
            return "array"
        # A stray first line, such as a comment, is then named for what it is.
        named_lines = ".jsonl" in self.path.suffixes and b'{"' in start
        return "lines" if named_lines or re.match(rb'\{["}]', start) else "delimited"

    def _chunks(self) -> Iterator[Chunk]:
        if self._format == "parquet":
            return self._parquet()
        if self._format == "array":
            rows = self._json(self._whole_text(), None, Typed)
            return self._objects(enumerate(rows if isinstance(rows, list) else [rows], 1))
        if self._format == "lines":
            return self._objects(self._json_lines(numbers=Typed))
        return self._delimited().chunks()

    def _json_lines(self, numbers: type | None) -> Iterator[tuple[int, Any]]:
        lines = enumerate(self._lines(_LONGEST_LINE), 1)
        return ((n, self._json(line, n, numbers)) for n, line in lines if line.strip())

    def _lines(self, longest: int) -> Iterator[str]:
        return lines_of(self.path, self._dialect.encoding, any_ending=True, longest=longest)

    def _delimited(self) -> Delimited:
        dialect, delimiter = self._dialect, None
        blocks: Callable[[], Iterator[str]] = functools.partial(
            blocks_of, self.path, dialect.encoding, _LETTERS_AT_ONCE, _LONGEST_LINE
        )
        if self._format == "workbook":
            blocks, delimiter = functools.partial(iter, [self._sheet_as_text()]), ","
        table = Delimited(self.path, blocks, delimiter, dialect.no_header, dialect.prose)
        self.delimiter = table.delimiter
        return table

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
        csv.writer(text, lineterminator="\n").writerows(map(_unmistakable, row) for row in rows)
        return text.getvalue()

    def _whole_text(self) -> str:
        lines, size = [], 0
        for line in self._lines(_LONGEST_JSON):
            lines.append(line)
            if (size := size + len(line)) > _LONGEST_JSON:
                raise GlassrunError(
                    f"{self.path} is past the limit of 512 MB for a JSON array. Use JSON Lines."
                )
        return "\n".join(lines)

    def _json_array_by_line(self) -> Iterator[tuple[int, Any]]:
        text, decoder, line, counted = self._whole_text(), json.JSONDecoder(), 1, 0
        rows = self._json(text, None, None)
        end = text.find("[") + 1 if isinstance(rows, list) else 0
        for row in rows if isinstance(rows, list) else [rows]:
            start = next(_VALUE.finditer(text, end)).start()
            line, counted = line + text.count("\n", counted, start), start
            yield line, row
            end = decoder.raw_decode(text, start)[1]

    def _json(self, text: str, row: int | None, numbers: type | None) -> Any:
        try:
            return json.loads(text, parse_float=numbers, parse_int=numbers)
        except (ValueError, RecursionError) as error:
            if row is None:
                raise GlassrunError(f"{self.path} is damaged JSON: {error}.") from None
            raise GlassrunError(
                f"{self.path}, {'row' if numbers else 'line'} {row}: JSON Lines has one whole "
                f"object on each line, and this is none ({error})."
            ) from None

    def _objects(self, numbered: Iterable[tuple[int, Any]]) -> Iterator[Chunk]:
        rows: dict[int, dict[str, Any]] = {}
        for number, row in numbered:
            if not isinstance(row, dict):
                raise GlassrunError(f"{self.path}, row {number}: {row!r:.40} is no JSON object.")
            rows[number] = dict(flatten("", row, self._dialect.lists))
            if len(rows) >= min(5000, rows_at_once(len(rows[number]))):
                yield _chunk_of_objects(rows)
                rows = {}
        if rows:
            yield _chunk_of_objects(rows)

    def _parquet(self) -> Iterator[Chunk]:
        first = 1
        for batch in self._parquet_batches():
            numbers, first = range(first, first + len(batch)), first + len(batch)
            try:
                columns = [*map(_texts, batch.columns)]
            except (arrow().ArrowNotImplementedError, arrow().ArrowInvalid):
                yield from self._objects(zip(numbers, batch.to_pylist(), strict=True))
            else:
                yield Chunk.of(batch.schema.names, numbers, columns)

    def _parquet_batches(self) -> Iterator[Any]:
        try:
            with import_extra("pyarrow.parquet", "tables").ParquetFile(self.path) as file:
                names = [n for n in file.schema_arrow.names if not n.startswith("__index_level_")]
                size = rows_at_once(len(names))
                size = min(size, _CHATS_AT_ONCE) if self._dialect.prose else size
                yield from file.iter_batches(size, columns=names, use_threads=False)
        except (arrow().ArrowException, OSError) as error:
            raise GlassrunError(f"{self.path} is a damaged Parquet file: {error}") from None


def _unmistakable(value: Any) -> Any:
    """A workbook's 1.125 gets a fourth decimal, so that its text cannot be taken for 1125."""
    if not isinstance(value, float):
        return value
    text = str(int(value) if value.is_integer() else value)
    return text + "0" * (kind_of(text) == Cell.POINT_OR_GROUP)


def _texts(column: Any) -> list[str | None]:
    types = arrow().types
    if types.is_duration(column.type):
        ticks = 1000 ** ["s", "ms", "us", "ns"].index(column.type.unit)
        return [
            n if n is None else duration_of(n / ticks) for n in column.cast("int64").to_pylist()
        ]
    texts: list[str | None] = column.cast("string").to_pylist()
    if types.is_floating(column.type) or types.is_decimal(column.type):
        return [text and Typed(text) for text in texts]
    return texts


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object every field that any other in its column has."""
    if isinstance(value, dict):
        return {name: _without_nulls(one) for name, one in value.items() if one is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _is_workbook(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return bool({"[Content_Types].xml", "content.xml"} & set(archive.namelist()))
    except zipfile.BadZipFile as error:
        raise GlassrunError(f"{path} is a damaged workbook or zip archive: {error}.") from None


def _chunk_of_objects(rows: dict[int, dict[str, Any]]) -> Chunk:
    names = list(dict.fromkeys(itertools.chain.from_iterable(rows.values())))
    return Chunk.of(names, rows, ((row.get(name) for row in rows.values()) for name in names))
