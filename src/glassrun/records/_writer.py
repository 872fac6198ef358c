"""Writing TFRecord files."""

import functools
import os
import struct
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np

from glassrun._util.errors import GlassrunError, unknown_name
from glassrun._util.files import StrPath, output_file
from glassrun.records._column import BYTES, FLOAT, FRAMING, INT64, Array
from glassrun.records._feature import Feature
from glassrun.records._files import filesystem, is_url
from glassrun.records._images import encode_image
from glassrun.records._kernel import kernel
from glassrun.records._stream import WINDOW_BITS

_BUFFER_BYTES = 1 << 18
_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zlib": "zlib"}
_PLAIN = (float, int, str)


class RecordWriter:
    """Writes bytes, or dicts as tf.Example, to a file that appears whole when it is closed.

        with RecordWriter("train.tfrecord") as writer:
            writer.write({"label": 3, "tokens": [5, 8, 2], "name": "first"})

    With `features`, every dict is checked against them. Without, types follow the values, and a
    list of lists or of arrays becomes a SequenceExample's feature list. If the block raises,
    whatever was at `path` stays as it was.
    """

    def __init__(
        self,
        path: StrPath,
        features: Mapping[str, Feature] | None = None,
        *,
        compression: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._closed, self._process = True, os.getpid()
        self._path, self._features = str(path), features
        self._compressor = None
        if compression is None:
            compression = _COMPRESSIONS.get(Path(path).suffix.lower())
        if compression:
            if compression.lower() not in WINDOW_BITS:
                raise unknown_name("compression", compression, WINDOW_BITS)
            self._compressor = zlib.compressobj(wbits=WINDOW_BITS[compression.lower()])
        self._pending: list[bytes] = []
        self._count = self._pending_bytes = 0
        self._stack = ExitStack()
        if is_url(self._path):
            system, name = filesystem(self._path, storage_options)
            self._file = upload = system.open(name, "wb", autocommit=False)
            self._stack.push(lambda failed, *_: upload.discard() if failed else upload.commit())
            self._stack.enter_context(upload)
        else:
            self._file = self._stack.enter_context(output_file(path))
        self._closed = False

    def write(self, record: bytes | Mapping[str, Any]) -> None:
        try:
            if self._closed:
                raise GlassrunError("the writer is closed.")
            if isinstance(record, bytes | bytearray | memoryview):
                payload = bytes(record)
            elif isinstance(record, Mapping):
                payload = _encode(record, self._features)
            else:
                raise GlassrunError(f"expected bytes or a dict, found {type(record).__name__}.")
        except GlassrunError as error:
            raise GlassrunError(f"{self._path}, record {self._count}: {error}") from None
        self._pending.append(payload)
        self._count += 1
        self._pending_bytes += len(payload) + FRAMING
        if self._pending_bytes > _BUFFER_BYTES:
            self._drain()

    def _write_encoded(self, payloads: list[bytes]) -> None:
        self._pending += payloads
        self._count += len(payloads)
        self._drain()

    def _drain(self) -> None:
        framed = kernel.frame(self._pending)
        self._file.write(self._compressor.compress(framed) if self._compressor else framed)
        self._pending, self._pending_bytes = [], 0

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            with self._stack:
                self._drain()
                if self._compressor:
                    self._file.write(self._compressor.flush())

    def __del__(self) -> None:
        if not self._closed and self._process == os.getpid():
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        if failure[0] is None:
            self.close()
        else:
            self._closed = True
            self._stack.__exit__(*failure)


def _encode(example: Mapping[str, Any], features: Mapping[str, Feature] | None) -> bytes:
    if features is not None and example.keys() != features.keys():
        for name in example.keys() - features.keys():
            raise unknown_name("feature", str(name), features)
    context, lists = [], []
    for name in example if features is None else features:
        value = example.get(name)
        try:
            if not isinstance(name, str):
                raise GlassrunError("should have a string for its name.")
            feature = None if features is None else features[name]
            if value is None:
                if feature and feature.default is None:
                    raise GlassrunError("is missing. Give it a value, or a default.")
            elif feature and type(value) in _PLAIN and (entry := _scalar(name, value, feature)):
                context.append(entry)
            elif (steps := _steps(value, feature)) is None:
                context.append(_entry(name, _cell(value, feature)))
            else:
                lists.append(_entry(name, b"".join(_field(1, step) for step in steps)))
        except GlassrunError as error:
            raise GlassrunError(f"feature {name!r} {error}") from None
    return _field(1, b"".join(context)) + (_field(2, b"".join(lists)) if lists else b"")


def _scalar(name: str, value: Any, feature: Feature) -> bytes | None:
    """A shortcut for plain numbers and text: NumPy's checks would take most of a table's time."""
    if feature.shape or feature.encoding:
        return None
    if feature.dtype == "float32" and type(value) is float and not abs(value) > 3.4e38:
        kind, body = FLOAT, struct.pack("<f", value)
    elif feature.dtype == "int64" and type(value) is int and 0 <= value < 1 << 63:
        kind, body = INT64, _varint(value)
    elif feature.dtype == "string" and type(value) is str and value.isascii():
        kind, body = BYTES, value.encode()
    else:
        return None
    return _head(name, kind, len(body)) + body if len(body) < 128 else None


@functools.lru_cache(8192)
def _head(name: str, kind: int, size: int) -> bytes:
    """What precedes the `size` bytes of a list's only value."""
    entry = _entry(name, _field(kind, _field(1, bytes(size))))
    return entry[: len(entry) - size]


def _steps(value: Any, feature: Feature | None) -> list[bytes] | None:
    """The encoded steps, if the value is a feature list."""
    if feature is None:
        nested = isinstance(value, list) and value and isinstance(value[0], list | np.ndarray)
        return [_cell(step, None) for step in value] if nested else None
    if feature.shape == (None, None):
        if not isinstance(value, list | tuple | np.ndarray):
            raise GlassrunError(f"should be a list of steps, but is {value!r:.60}.")
        step_feature = Feature(feature.dtype, (None,))
        return [_cell(step, step_feature) for step in value]
    if feature.encoding == "sequence":
        array = feature._conform(feature._convert(value))
        return [_array_cell(array[step : step + 1], feature) for step in range(len(array))]
    return None


def _cell(value: Any, feature: Feature | None) -> bytes:
    """A tf.train.Feature."""
    if feature is None:
        if isinstance(value, list) and not value:
            return _field(BYTES, b"")
        feature = _feature_for(value)
        return _array_cell(feature._convert(value), feature)
    if feature.encoding == "image":
        return _field(BYTES, _field(1, encode_image(value)))
    return _array_cell(feature._conform(feature._convert(value)), feature)


_TEXT, _PIXELS = Feature("bytes"), Feature("uint8", (None,))
_FLOATS, _INTEGERS = Feature("float32"), Feature("int64")


def _feature_for(value: Any) -> Feature:
    try:
        array = np.asarray(value[:1] if isinstance(value, bytes | str) else value)
    except ValueError:
        return _FLOATS  # which says what is wrong
    if array.dtype == np.uint8 and array.ndim:
        return _PIXELS
    return _TEXT if array.dtype.kind in "OSU" else _FLOATS if array.dtype.kind == "f" else _INTEGERS


def _array_cell(array: Array, feature: Feature) -> bytes:
    if feature._kind == BYTES:
        items = (item.encode() if isinstance(item, str) else item for item in array.flat)
        return _field(BYTES, b"".join(_field(1, item) for item in items))
    if feature._raw:
        return _field(BYTES, _field(1, array.tobytes()))
    if feature._kind == FLOAT:
        return _field(FLOAT, _field(1, array.tobytes()) if array.size else b"")
    packed = kernel.pack_varints(array.astype(np.int64, copy=False).ravel())
    return _field(INT64, _field(1, packed) if packed else b"")


def _entry(name: str, value: bytes) -> bytes:
    return _field(1, _field(1, name.encode()) + _field(2, value))


def _field(number: int, body: bytes) -> bytes:
    return b"%c%b%b" % (number << 3 | 2, _varint(len(body)), body)


def _varint(value: int) -> bytes:
    return b"%c" % value if value < 128 else b"%c%b" % (value & 127 | 128, _varint(value >> 7))
