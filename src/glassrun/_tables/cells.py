"""Reading CSV, TSV, JSON Lines and Parquet as chunks of text cells, as people really save them."""

import codecs
import itertools
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from glassrun._datasets.encodings import wide_encoding
from glassrun._tables.header import SAMPLE_CHARACTERS, find_header
from glassrun._util.errors import GlassrunError, import_extra

Frame = Any  # a pandas DataFrame of strings, indexed by the row's number in the file
_CELLS_AT_ONCE = 400_000
_MAX_LINE_BYTES = 16 << 20
_OTHER_FORMATS = {
    b"PK\x03\x04": "an Excel workbook or another zip archive. Save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it",
}


class Cells:
    """The format is told from the content. `delimiter` is None unless it is delimited text.

    `doubts` says where the file may have been misread, once it has been read through.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.delimiter: str | None = None
        self.doubts: dict[str, str] = {}
        self._pandas = import_extra("pandas", "tables")
        if path.is_dir():
            raise GlassrunError(f"{path} is a folder with no table named train. Name one file.")
        with path.open("rb") as file:
            start = file.read(4096)
        for magic, description in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise GlassrunError(f"{path} is {description}.")
        if start.startswith(b"PAR1"):
            self._frames = self._parquet
            return
        self._encoding = _encoding_of(path, start)
        with self._open() as file:
            sample = file.read(SAMPLE_CHARACTERS)
        if "\0" in sample or not sample.strip():
            found = "binary" if sample.strip() else "empty"
            raise GlassrunError(f"{path} is {found}. Give CSV, TSV, JSON Lines or Parquet.")
        if re.match(r'\s*(\{\s*["}]|\[\s*\{)', sample):
            self._frames = self._json_lines
        else:
            self._frames = self._delimited
            self._header, self._header_line, self.delimiter, doubt = find_header(path, sample)
            self.doubts |= {"header": doubt} if doubt else {}

    def __iter__(self) -> Iterator[Frame]:
        try:
            for frame in self._frames():
                frame = frame.fillna("").astype(str).apply(lambda cells: cells.str.strip())
                frame = frame[(frame != "").any(axis=1)]
                if len(frame):
                    yield frame
        except UnicodeError as error:
            raise GlassrunError(f"{self.path} is damaged text ({error}). Save it again.") from None

    def _open(self) -> TextIO:
        return self.path.open(encoding=self._encoding)

    def _note_joined_rows(self, frame: Frame, breaks: int) -> int:
        """Two stray quotes make one cell of the rows between. Counts on the cells' `breaks`."""
        delimiter, per_row = self.delimiter or "", len(self._header) - 1
        for number, cells in zip(frame.index, frame.to_numpy().tolist(), strict=True):
            for cell in [cell for cell in cells if isinstance(cell, str) and "\n" in cell]:
                counts = [line.count(delimiter) for line in cell.split("\n")]
                inner, line = counts[1:-1], number + breaks
                breaks += len(counts) - 1
                whole = sum(counts) == per_row * (len(counts) - 1)
                if whole or inner.count(per_row) > len(inner) / 2:
                    self.doubts.setdefault(
                        "quote",
                        f"{self.path}, line {line}: a quote makes one cell of the lines up to "
                        f"{number + breaks}, which look like rows. If it is stray, remove it.",
                    )
        return breaks

    def _delimited(self) -> Iterator[Frame]:
        pandas, width, breaks = self._pandas, len(self._header), 0
        names = {at: name for at, name in enumerate(self._header) if name}
        with self._open() as file:
            for _ in range(self._header_line):
                file.readline()
            chunks = pandas.read_csv(
                file,
                sep=self.delimiter,
                names=range(width + 1),  # The spare column shows rows that are too long.
                index_col=False,
                dtype=object,
                na_filter=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                chunksize=max(1, _CELLS_AT_ONCE // width),
            )
            while True:
                try:
                    with warnings.catch_warnings(
                        action="error", category=pandas.errors.ParserWarning
                    ):
                        frame = next(chunks, None)
                except (pandas.errors.ParserError, pandas.errors.ParserWarning) as error:
                    raise GlassrunError(
                        f"{self.path} has a row with more cells than the header's {width}, or an "
                        f"open quote. Counting from below the header: {str(error).strip()}"
                    ) from None
                if frame is None:
                    return
                frame.index += self._header_line + 1
                breaks = self._note_joined_rows(frame, breaks)
                if (too_long := frame[width].fillna("") != "").any():
                    raise GlassrunError(
                        f"{self.path}, row {too_long.idxmax()}: it has more cells than the "
                        f"header's {width}. Quote the cells that hold {self.delimiter!r}."
                    )
                frame = frame[[*names]].rename(columns=names)
                repeated_header = (frame == frame.columns).all(axis=1)  # from joined files
                yield frame[~repeated_header]

    def _json_lines(self) -> Iterator[Frame]:
        with self._open() as file:
            lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
            while chunk := list(itertools.islice(lines, 5000)):
                rows = [self._json_row(number, line) for number, line in chunk]
                yield self._pandas.DataFrame(rows, [number for number, _ in chunk], dtype=object)

    def _json_row(self, number: int, line: str) -> dict[str, Any]:
        try:
            row = json.loads(line.lstrip("\ufeff"), parse_float=str, parse_int=str)
        except (ValueError, RecursionError) as error:
            row = error
        if not isinstance(row, dict):
            found = row if isinstance(row, Exception) else "another kind of value"
            raise GlassrunError(
                f"{self.path}, row {number}: JSON Lines has one whole object on each line, and "
                f"this is none ({found})."
            )
        return dict(_flatten("", row))

    def _parquet(self) -> Iterator[Frame]:
        arrow = import_extra("pyarrow", "tables")
        try:
            with import_extra("pyarrow.parquet", "tables").ParquetFile(self.path) as file:
                names = [n for n in file.schema_arrow.names if not n.startswith("__index_level_")]
                rows, first = max(1, _CELLS_AT_ONCE // max(1, len(names))), 1
                for batch in file.iter_batches(rows, columns=names, use_threads=False):
                    index = range(first, first + len(batch))
                    first += len(batch)
                    try:
                        texts = {name: batch[name].cast("string").to_pylist() for name in names}
                    except (arrow.ArrowNotImplementedError, arrow.ArrowInvalid):
                        texts = [dict(_flatten("", row)) for row in batch.to_pylist()]  # type: ignore[assignment]
                    yield self._pandas.DataFrame(texts, index, dtype=object)
        except (arrow.ArrowException, OSError) as error:
            raise GlassrunError(f"{self.path} is a damaged Parquet file: {error}") from None


def _flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Nested values become columns such as size.width and vector.0."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(f"{name}.{key}" if name else str(key).strip(), item)
    else:
        yield name, value if value is None else str(value)


def _encoding_of(path: Path, start: bytes) -> str:
    if encoding := wide_encoding(start):
        return encoding
    # The first accent may come on the last line, so look at all of it.
    decoder, has_utf8 = codecs.getincrementaldecoder("utf-8")("surrogateescape"), False
    first_other, line, unbroken = 0, 1, 0
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            unbroken = 0 if b"\n" in piece or b"\r" in piece else unbroken + len(piece)
            if unbroken > _MAX_LINE_BYTES:
                raise GlassrunError(f"{path}, row {line}: it is past the limit of 16 MB a line.")
            text = decoder.decode(piece, final=len(piece) < 1 << 20)
            if not text.isascii():
                has_utf8 = has_utf8 or bool(re.search("[\x80-\udc7f\udd00-\U0010ffff]", text))
                if not first_other and (other := re.search("[\udc80-\udcff]", text)):
                    first_other = line + text.count("\n", 0, other.start())
            line += text.count("\n")
    if first_other and has_utf8 and b"\0" not in start:
        raise GlassrunError(
            f"{path}, row {first_other}: this is not UTF-8, though other parts are. "
            "Save the whole file as UTF-8."
        )
    return "cp1252" if first_other else "utf-8-sig"
