"""Reading one file from start to end, in runs of whole, checked records."""

import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from glassrun._util.errors import GlassrunError, warn
from glassrun.records._column import FRAMING, HEADER, Buffer, Ints
from glassrun.records._files import File, is_url
from glassrun.records._kernel import kernel

MAX_RECORD_BYTES = 256 << 20
WINDOW_BITS = {"gzip": 31, "zlib": 15}
_PIECE_BYTES = 1 << 20
_REMOTE_PIECE_BYTES = 8 << 20
_SKIP_HINT = (
    "Restore the file, or read its sound records with `glassrun records show --skip-bad` "
    "(in Python, skip_bad=True)."
)


class Fault(NamedTuple):
    record: int
    offset: int  # in the decompressed stream, if the file is compressed
    cause: str

    def error(self, path: str) -> GlassrunError:
        return GlassrunError(f"{path}, record {self.record} at byte {self.offset}: {self.cause}")


class Run(NamedTuple):
    """Neighbouring records, with their framing."""

    data: Buffer
    bounds: Ints  # in `data`: where each starts, and where the last ends
    record: int  # the number of the first
    offset: int  # of `data` in the stream

    def fault(self, row: int, cause: str) -> Fault:
        return Fault(self.record + int(row), self.offset + int(self.bounds[row]), cause)


class Stream:
    """Iterates over a file's runs. Damage raises, or with `on_fault` is reported and passed."""

    def __init__(
        self, file: File, max_record_bytes: int, on_fault: Callable[[Fault], None] | None = None
    ) -> None:
        self.compression: str | None = None  # known once iteration starts
        self.run_bytes = 0  # the least to read at once, for a reader with a cost for each run
        self._file, self._limit, self._on_fault = file, max_record_bytes, on_fault
        self._data: Buffer = b""
        self._record = self._offset = 0
        self._broken: str | None = None  # why decompression stopped early

    def __iter__(self) -> Iterator[Run]:
        with self._file.open() as raw:
            self._pieces = self._read(raw)
            while self._fill(HEADER) or self._data or self._broken:
                bounds = kernel.scan(self._data)
                if len(self._data) > self._limit:
                    too_long = (bounds[1:] - bounds[:-1] - FRAMING > self._limit).nonzero()[0]
                    bounds = bounds[: too_long[0] + 1] if len(too_long) else bounds
                if len(bounds) > 1:
                    yield Run(self._data, bounds, self._record, self._offset)
                    self._record += len(bounds) - 1
                    self._advance(int(bounds[-1]))
                else:
                    self._complete_or_skip()

    def _complete_or_skip(self) -> None:
        """The data starts with no sound record: read the rest of it, or find what is wrong."""
        if len(self._data) < HEADER:
            return self._cut(f"the file ends after {len(self._data)} of a header's 12 bytes")
        if kernel.find_header(self._data[:HEADER]) != 0:
            start = bytes(self._data[:HEADER])
            foreign = f"this is not a TFRecord file: it starts with {start!r}."
            self._report(
                f"the length fails its checksum. {_SKIP_HINT}" if self._offset else foreign
            )
            at_start = self._offset == 0
            if not self._find_next_header() and at_start:
                raise Fault(0, 0, foreign).error(self._file.path)
            return None
        length = int.from_bytes(self._data[:8], "little")
        size = length + FRAMING
        if length > self._limit:
            raise Fault(
                self._record,
                self._offset,
                f"its length of {length:,} bytes is past the limit of {self._limit:,}. "
                "If the record is meant to be so large, raise --max-record-bytes "
                "(in Python, max_record_bytes).",
            ).error(self._file.path)
        if len(self._data) >= size:
            self._report(f"the data fails its checksum. {_SKIP_HINT}")
            self._advance(size)
        elif not self._fill(size):
            self._cut(f"the file ends after {len(self._data):,} of the record's {size:,} bytes")
        return None

    def _cut(self, cause: str) -> None:
        self._report(f"{self._broken or cause}. {_SKIP_HINT}")
        self._data, self._broken = b"", None

    def _report(self, cause: str) -> None:
        fault = Fault(self._record, self._offset, cause)
        if self._on_fault is None:
            raise fault.error(self._file.path)
        self._on_fault(fault)
        self._record += 1

    def _find_next_header(self) -> bool:
        while (found := kernel.find_header(self._data)) < 0:
            self._advance(max(0, len(self._data) - HEADER + 1))
            if not self._fill(HEADER):
                self._data = b""
                return False
        self._advance(found)
        return True

    def _advance(self, size: int) -> None:
        self._data = memoryview(self._data)[size:]
        self._offset += size

    def _fill(self, size: int) -> bool:
        """Read until `size` bytes are at hand. False if the file ends first."""
        if len(self._data) < size:
            pieces, total = [self._data], len(self._data)
            for piece in self._pieces:
                pieces.append(piece)
                total += len(piece)
                if total >= max(size, self.run_bytes):
                    break
            self._data = b"".join(pieces)
        return len(self._data) >= size

    def _read(self, raw: BinaryIO) -> Iterator[bytes]:
        size = _REMOTE_PIECE_BYTES if is_url(self._file.path) else _PIECE_BYTES
        piece = raw.read(size)
        self.compression = _compression_of(piece)
        if self.compression is None:
            while piece:
                yield piece
                piece = raw.read(size)
            return
        try:
            while piece:  # Streams may follow one another.
                inflater = zlib.decompressobj(WINDOW_BITS[self.compression])
                while not inflater.eof:
                    piece = piece or raw.read(size)
                    inflated = inflater.decompress(piece, _PIECE_BYTES)
                    if not (piece or inflated or inflater.eof):
                        self._broken = f"the file ends inside its {self.compression} stream"
                        return
                    yield inflated
                    piece = inflater.unconsumed_tail
                piece = inflater.unused_data or raw.read(size)
        except zlib.error as error:
            self._broken = f"the {self.compression} stream is damaged here or later ({error})"


def _compression_of(start: bytes) -> str | None:
    if kernel.find_header(start[:HEADER]) == 0:  # A plain file may begin with either magic.
        return None
    if start[:2] == b"\x1f\x8b":
        return "gzip"
    if len(start) > 1 and start[0] & 0x8F == 8 and int.from_bytes(start[:2]) % 31 == 0:
        return "zlib"
    return None


class Skipped:
    """Counts the faults of one file, and keeps the first."""

    def __init__(self, count: int = 0, first: Fault | None = None) -> None:
        self.count, self.first = count, first

    def add(self, fault: Fault) -> None:
        self.count += 1
        self.first = self.first or fault

    def announce(self, path: str) -> None:
        if self.first:
            first = str(self.first.error(path)).removesuffix(_SKIP_HINT).strip()
            warn(f"Skipped {self.count:,} bad record{'s' * (self.count > 1)}, first {first}")
