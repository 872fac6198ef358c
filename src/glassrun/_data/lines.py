"""The one opener of text, for tables and corpora alike: unpacks, decodes and cuts into lines."""

import bz2
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from glassrun._util.errors import GlassrunError, log, option
from glassrun._util.files import StrPath

_BLOCK = 1 << 16
# Free to guess among all encodings, detectors misread Windows-1252.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, zipfile.BadZipFile)


def read_lines(source: StrPath | BinaryIO, *, encoding: str | None = None) -> Iterator[str]:
    """Yield the lines of a text file or binary stream, without their line endings.

    The source may be compressed with gzip, bzip2, xz or zip. Without `encoding`, it is read as
    UTF-8, UTF-16, UTF-32 or Windows-1252, and a notice says so unless it is UTF-8.

    Only LF and CRLF end a line, so a Unicode line separator inside a sentence cannot put two
    parallel files out of step. A lone CR ends a line only in a file that has no LF at all.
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
        encoding = encoding or _detected_encoding(_sample(stream, seekable), name)
        with _decoded(stream, encoding, newline=None if any_ending else "\n") as text:
            yield from _checked_lines(text, name, longest)


def blocks_of(path: Path, encoding: str | None, size: int, longest: int) -> Iterator[str]:
    """As `lines_of` with `any_ending`, but many at a time, and each with its line feed."""
    with _unpacked(path) as (stream, name, seekable):
        encoding = encoding or _detected_encoding(_sample(stream, seekable), name)
        with _decoded(stream, encoding, newline=None) as text, suppress(UnicodeError):
            while block := text.read(size):
                rest = text.readline(longest + 1)
                if len(block) - block.rfind("\n") + len(rest) > longest + 2 or "\0" in (
                    block := block + rest
                ):
                    break
                block = block.removeprefix("\ufeff").replace("\n\ufeff", "\n")
                yield block if block.endswith("\n") else block + "\n"
            else:
                return
    deque(lines_of(path, encoding, any_ending=True, longest=longest), 0)  # It names the fault.
    raise GlassrunError(f"{name} has a line past the limit of {longest >> 20} MB.")


@contextmanager
def _unpacked(source: StrPath | BinaryIO) -> Iterator[tuple[Any, str, bool]]:
    """The content, its name, and whether it can seek: a gzip stream always claims that it can."""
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


def _sample(stream: Any, seekable: bool) -> bytes:
    """The first block that is not plain ASCII, since the first accent may be on the last line."""
    if not seekable:
        return bytes(stream.peek(_BLOCK))
    start = stream.tell()
    blocks = iter(lambda: stream.read(_BLOCK) + stream.readline(_BLOCK), b"")
    sample = next((block for block in blocks if not block.isascii() or 0 in block), b"")
    stream.seek(start)
    return bytes(sample)


def _detected_encoding(sample: bytes, name: str) -> str:
    import chardet

    found = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)
    encoding = found["encoding"] or "utf-8"  # chardet takes text with control codes for binary.
    if not encoding.startswith("utf-8"):
        log.info(
            f"{name} is not UTF-8, and is read as {encoding}. If that is wrong, give "
            f"{option('encoding')}."
        )
    return encoding


@contextmanager
def _decoded(stream: Any, encoding: str, newline: str | None) -> Iterator[io.TextIOWrapper]:
    try:
        text = io.TextIOWrapper(stream, encoding, newline=newline)
    except LookupError:
        raise GlassrunError(
            f"Unknown encoding {encoding!r}. Give one such as utf-8, cp1251 or shift_jis."
        ) from None
    try:
        yield text
    finally:
        with suppress(ValueError):  # The caller has closed the stream already.
            text.detach()  # Otherwise the wrapper would close it.


def _checked_lines(text: io.TextIOWrapper, name: str, longest: int | None) -> Iterator[str]:
    number = 1
    try:
        # Files joined with `cat` keep their byte-order marks in the middle.
        while line := text.readline(longest + 1 if longest else -1).removeprefix("\ufeff"):
            if "\0" in line:
                raise GlassrunError(f"{name}, line {number}, holds a NUL byte: it is not text.")
            if line[-1] == "\n":
                yield line.rstrip("\r\n")
            elif longest and len(line) >= longest:
                raise GlassrunError(
                    f"{name}, line {number}, is past the limit of {longest >> 20} MB a line."
                )
            elif number == 1:
                yield from line.removesuffix("\r").split("\r")
            else:
                yield line.rstrip("\r")
            number += 1
    except UnicodeError as error:
        cause = str(error)
        if isinstance(error, UnicodeDecodeError):
            number += error.object[: error.start].decode(text.encoding, "ignore").count("\n")
            cause = f"found the byte 0x{error.object[error.start]:02x}"
        raise GlassrunError(
            f"{name}, line {number}, is not {text.encoding.upper()} text: {cause}. "
            f"Give its {option('encoding')}, or save it as UTF-8."
        ) from None


def first_bytes(path: Path) -> bytes:
    """The start of what a file holds, once it is unpacked."""
    with _unpacked(path) as (stream, _, _):
        return bytes(stream.read(4096))
