"""Parsers for the files that MNIST and CIFAR-10 are published in."""

import gzip
import io
import math
import pickletools
import struct
import zlib
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from glassrun import GlassrunError

Bytes = NDArray[np.uint8]
MAX_FILE_BYTES = 1 << 30
_CIFAR_PIXELS = 3 * 32 * 32
_CIFAR_KEYS = ("batch_label", "labels", "data", "filenames")


def read_whole(name: str, file: BinaryIO) -> bytes:
    """The file's content, unpacked if it is gzipped."""
    gzipped = file.read(3) == b"\x1f\x8b\x08"
    file.seek(0)
    try:
        content = (gzip.GzipFile(fileobj=file) if gzipped else file).read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise GlassrunError(f"{name} is damaged ({error}). Fetch it again.") from error
    if len(content) > MAX_FILE_BYTES:
        raise GlassrunError(f"{name} holds more than the limit of {MAX_FILE_BYTES:,} bytes.")
    return content


def parse_idx(name: str, content: bytes, item_shape: tuple[int, ...]) -> Bytes:
    """An IDX file of unsigned bytes, as `[items, *item_shape]`."""
    axes = 1 + len(item_shape)
    start = 4 + 4 * axes
    if len(content) < start or content[:4] != bytes([0, 0, 8, axes]):
        raise GlassrunError(
            f"{name} is not an IDX file of bytes with {axes} axes: it starts with {content[:8]!r}."
        )
    shape = struct.unpack_from(f">{axes}I", content, 4)
    if shape[1:] != item_shape:
        raise GlassrunError(
            f"{name} holds items of shape {list(shape[1:])}, and {list(item_shape)} was expected."
        )
    if len(content) - start != math.prod(shape):
        raise GlassrunError(
            f"{name} is damaged: its header promises {math.prod(shape):,} bytes, and "
            f"{len(content) - start:,} follow. Fetch it again."
        )
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def parse_cifar(name: str, content: bytes) -> tuple[Bytes, Bytes]:
    """A batch file of either layout, as images `[items, 32, 32, 3]` and labels `[items]`."""
    if name.endswith(".bin"):
        if not content or len(content) % (1 + _CIFAR_PIXELS):
            raise GlassrunError(
                f"{name} is damaged: its {len(content):,} bytes are not a whole number of "
                f"{1 + _CIFAR_PIXELS:,}-byte images. Fetch it again."
            )
        rows = np.frombuffer(content, np.uint8).reshape(-1, 1 + _CIFAR_PIXELS)
        pixels, labels = rows[:, 1:], rows[:, 0]
    else:
        pixels, labels = _scan_pickle(name, content)
    return pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels


def _scan_pickle(name: str, content: bytes) -> tuple[Bytes, Bytes]:
    """Pick the pixels and labels out of a pickle's literals. None of its instructions is run."""
    key, pixels, labels = "", b"", bytearray()
    try:
        for opcode, value, _ in pickletools.genops(io.BytesIO(content)):
            if isinstance(value, str | bytes | bytearray):
                text = value.encode("latin-1") if isinstance(value, str) else bytes(value)
                if text[:16].decode("latin-1") in _CIFAR_KEYS:
                    key = text.decode()
                elif key == "data":
                    pixels = max(pixels, text, key=len)
            elif key == "labels" and opcode.name in ("BININT", "BININT1") and value is not None:
                labels.append(value)
    except ValueError as error:
        raise GlassrunError(f"{name} is damaged ({error}). Fetch it again.") from error
    if not labels or len(pixels) != len(labels) * _CIFAR_PIXELS:
        raise GlassrunError(
            f"{name} is not a CIFAR-10 batch: it holds {len(labels):,} labels and {len(pixels):,} "
            f"bytes of pixels, and each label needs {_CIFAR_PIXELS:,}."
        )
    return np.frombuffer(pixels, np.uint8), np.frombuffer(labels, np.uint8)
