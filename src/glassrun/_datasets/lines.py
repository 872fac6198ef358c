"""The one opener of text, for tables and corpora alike: unpacks, decodes and cuts into lines."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from glassrun._util.errors import GlassrunError, log, option
from glassrun._util.files import StrPath

_BLOCK = 1 << 16
# Free to guess among all encodings, detectors misread Windows-1252.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, zipfile.BadZipFile)


def read_lines(source: StrPath | BinaryIO, *, encoding: str | None = None) -> Iterator[str]:
    """Stream the lines of a file or binary stream, without their endings.

    It may be packed with gzip, bzip2, xz or zip. Without `encoding` it is read as UTF-8, UTF-16,
    UTF-32 or Windows-1252, with a notice unless it is UTF-8. Only LF and CRLF end a line, so that
    a Unicode separator inside a sentence cannot shift parallel files. A lone CR ends a line only
    in a file with no LF at all.
    """
    return lines_of(source, encoding)


def lines_of(
    source: StrPath | BinaryIO,
    encoding: str | None,
    *,
    any_ending: bool = False,
    longest: int | None = None,
) -> Iterator[str]:
    """With `any_ending`, every CR ends a line too. A line past `longest` characters is refused."""
    with _unpacked(source) as (stream, name, seekable):
        encoding = encoding or _assumed_encoding(stream, name, seekable)
        for line in _split(stream, name, encoding, any_ending, longest):
            # Files joined with `cat` keep their byte-order marks in the middle.
            yield line.removeprefix("\ufeff").rstrip("\r")


@contextmanager
def _unpacked(source: StrPath | BinaryIO) -> Iterator[tuple[Any, str, bool]]:
    with ExitStack() as stack:
        stream: Any = source
        if isinstance(source, str | os.PathLike):
            stream = stack.enter_context(Path(source).open("rb"))
        name = getattr(stream, "name", "The input")
        if not hasattr(stream, "peek"):
            stream = io.BufferedReader(stream)
            stack.callback(stream.detach)
        start, seekable, packing = stream.peek(10), stream.seekable(), ""
        try:
            if start.startswith(b"\x1f\x8b"):
                packing, stream = "gzip", stack.enter_context(gzip.GzipFile(fileobj=stream))
            elif re.match(rb"BZh[1-9]1AY&SY", start):
                packing, stream = "bzip2", stack.enter_context(bz2.BZ2File(stream))
            elif start.startswith(b"\xfd7zXZ\0"):
                packing, stream = "xz", stack.enter_context(lzma.LZMAFile(stream))
            elif start.startswith(b"PK\x03\x04"):
                packing = "zip"
                stream = stack.enter_context(_only_member(zipfile.ZipFile(stream), name))
            yield stream, name, seekable
        except (*_DAMAGE, OSError) as error:
            if not packing:
                raise
            raise GlassrunError(f"{name} is a damaged or cut {packing} file: {error}.") from error


def _only_member(archive: zipfile.ZipFile, name: str) -> Any:
    files = [one for one in archive.namelist() if not re.search(r"/$|(^|/)(\.|__MACOSX)", one)]
    if len(files) != 1:
        raise GlassrunError(f"{name} is a zip archive of {len(files)} files, not one. Unpack it.")
    try:
        return archive.open(files[0])
    except RuntimeError as error:  # It has a password.
        raise GlassrunError(f"{name} cannot be unpacked: {error}.") from None


def _assumed_encoding(stream: Any, name: str, seekable: bool) -> str:
    import chardet

    # The first accent may come on the last line, and ASCII before it tells nothing.
    start = stream.tell() if seekable else 0
    blocks = iter(lambda: stream.read(_BLOCK) + stream.readline(_BLOCK), b"")
    telling = (
        b for b in (blocks if seekable else [stream.peek(_BLOCK)]) if not b.isascii() or 0 in b
    )
    found = chardet.detect(next(telling, b""), include_encodings=_ENCODINGS, compat_names=False)
    if seekable:
        stream.seek(start)
    encoding = found["encoding"] or "utf-8"  # Binary data, which decoding then names.
    if not encoding.startswith("utf-8"):
        log.info(
            f"{name} is not UTF-8, and is read as {encoding}. If that is wrong, give "
            f"{option('encoding')}."
        )
    return encoding


def _split(
    stream: Any, name: str, encoding: str, any_ending: bool, longest: int | None
) -> Iterator[str]:
    try:
        "".encode(encoding)
        decoder: Any = codecs.getincrementaldecoder(encoding)()
    except LookupError:
        raise GlassrunError(
            f"Unknown encoding {encoding!r}. Give one such as utf-8, cp1251 or shift_jis."
        ) from None
    if any_ending:
        decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
    unfinished: list[str] = []
    count, length, block = 0, 0, b"start"
    while block:
        block = stream.read1(_BLOCK)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            count += error.object[: error.start].decode(encoding, "ignore").count("\n")
            raise GlassrunError(
                f"{name}, line {count + 1}, is not {encoding.upper()} text: found the byte "
                f"0x{error.object[error.start]:02x}. Give its {option('encoding')}, or "
                "save it as UTF-8."
            ) from None
        if "\0" in text:
            count += text.partition("\0")[0].count("\n")
            raise GlassrunError(f"{name}, line {count + 1}, holds a NUL byte: it is not text.")
        *ended, rest = text.split("\n")
        length = len(rest) + length * (not ended)
        if longest and length > longest:
            raise GlassrunError(
                f"{name}, line {count + 1}, is past the limit of {longest >> 20} MB a line."
            )
        if ended:
            ended[0] = "".join([*unfinished, ended[0]])
            unfinished.clear()
            count += len(ended)
            yield from ended
        unfinished.append(rest)
    if last := "".join(unfinished).removeprefix("\ufeff"):
        yield from [last] if count else last.removesuffix("\r").split("\r")


def first_bytes(path: Path) -> bytes:
    """The start of what a file holds, once it is unpacked."""
    with _unpacked(path) as (stream, _, _):
        return bytes(stream.read(4096))
