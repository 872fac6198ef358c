"""Lines of text, however the file was saved."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from glassrun._datasets.encodings import wide_encoding
from glassrun._util.errors import GlassrunError
from glassrun._util.files import StrPath

_BLOCK = 1 << 16


def read_lines(source: StrPath | BinaryIO) -> Iterator[str]:
    """Stream the lines of a file or binary stream, without their endings.

    Reads UTF-8, UTF-16 and UTF-32, gzipped or not. Only LF and CRLF end a line, so that a
    Unicode separator inside a sentence cannot shift parallel files. A lone CR ends a line only
    in a file with no LF at all.
    """
    with ExitStack() as stack:
        stream: Any = source
        if isinstance(source, str | os.PathLike):
            stream = stack.enter_context(Path(source).open("rb"))
        name = getattr(stream, "name", "The input")
        if not hasattr(stream, "peek"):
            stream = io.BufferedReader(stream)
            stack.callback(stream.detach)
        if stream.peek(2)[:2] == b"\x1f\x8b":
            stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
        try:
            for line in _split(stream, name):
                # Files joined with `cat` keep their byte-order marks in the middle.
                yield line.removeprefix("\ufeff").rstrip("\r")
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise GlassrunError(f"{name} is a damaged or cut gzip file: {error}.") from error


def _split(stream: io.BufferedReader, name: str) -> Iterator[str]:
    encoding = wide_encoding(stream.peek(_BLOCK)) or "utf-8"
    decoder = codecs.getincrementaldecoder(encoding)()
    unfinished: list[str] = []
    count, block = 0, b"start"
    while block:
        block = stream.read1(_BLOCK)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            count += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
            raise GlassrunError(
                f"{name}, line {count + 1}, is not {encoding.upper()} text: found the byte "
                f"0x{error.object[error.start]:02x}. Save the file as UTF-8."
            ) from None
        if "\0" in text:
            count += text.partition("\0")[0].count("\n")
            raise GlassrunError(f"{name}, line {count + 1}, holds a NUL byte: it is not text.")
        *ended, rest = text.split("\n")
        if ended:
            ended[0] = "".join([*unfinished, ended[0]])
            unfinished.clear()
            count += len(ended)
            yield from ended
        unfinished.append(rest)
    if last := "".join(unfinished).removeprefix("\ufeff"):
        yield from [last] if count else last.removesuffix("\r").split("\r")
