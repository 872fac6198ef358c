"""`_events.pyx` in protobuf and NumPy: used where it was not built, and as its oracle."""

import ctypes
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from glassrun.records._kernel import kernel
from glassrun.summary import _protos
from glassrun.summary._values import Array

ROW = np.dtype(
    [("step", "i8"), ("wall_time", "f8"), ("value", "f8"), ("tag", "i4"), ("kind", "i4")]
)
# The kinds of row. BARE is a one-element tensor that names no plugin. For damage, the step is
# the record's offset.
SCALAR, BARE, START, BAD_DATA, BAD_LENGTH = range(5)
# By TensorFlow's number for a type: the layout of an element, and the field that may hold it.
_ELEMENTS = {
    1: ("<f4", "float_val"),
    2: ("<f8", "double_val"),
    3: ("<i4", "int_val"),
    4: ("u1", "int_val"),
    5: ("<i2", "int_val"),
    6: ("i1", "int_val"),
    9: ("<i8", "int64_val"),
    10: ("u1", "bool_val"),
    14: ("<u2", "half_val"),
    19: ("<u2", "half_val"),
}
_BFLOAT16, _HALF = 14, 19


def encode_events(events: Sequence[tuple[float, int, bytes, Any]]) -> bytes:
    """Framed records. Each content is a float, the rest of an Event, or a function giving one."""
    records = []
    for wall_time, step, tag, content in events:
        content = content() if callable(content) else content
        if isinstance(content, float):
            content = _protos.summary({"tag": tag, "simple_value": ctypes.c_float(content).value})
        head = struct.pack("<Bd", 9, wall_time) + _protos.Event(step=step).SerializeToString()
        records.append(head + content)
    return kernel.frame(records)


class Cursor:
    """A place in a file that may still grow."""

    def __init__(self) -> None:
        self._offset: float = 0

    def events(self, buffer: Any) -> Iterator[tuple[int, int, Any]]:
        """(start, size, Event) for each whole record, or (offset, 0, kind of damage)."""
        from google.protobuf.message import DecodeError

        while self._offset + 12 <= len(buffer):
            offset = int(self._offset)
            (size,) = struct.unpack_from("<Q", buffer, offset)
            if not _intact(buffer, offset, offset + 8):
                self._offset = math.inf
                yield offset, 0, BAD_LENGTH
                return
            start, end = offset + 12, offset + 12 + size
            if end + 4 > len(buffer):
                return
            self._offset, data = end + 4, buffer[start:end]
            try:
                event = _protos.Event.FromString(data) if _intact(buffer, start, end) else None
            except DecodeError:
                event = None
            yield (offset, 0, BAD_DATA) if event is None else (start, size, event)


def _intact(buffer: Any, start: int, end: int) -> bool:
    """Whether these bytes match the checksum that follows them."""
    return kernel.masked_crc(buffer[start:end]) == int.from_bytes(buffer[end : end + 4], "little")


def scan_scalars(buffer: Any, numbers: dict[bytes, int]) -> bytes:
    """The file's scalars as ROWs, numbering new tags in `numbers`."""
    rows: list[tuple[int, float, float, int, int]] = []
    for offset, _, event in Cursor().events(buffer):
        if isinstance(event, int):
            rows.append((offset, 0, 0, -1, event))
            continue
        if is_start(event):
            rows.append((event.step, event.wall_time, 0, -1, START))
        for value in event.summary.value:
            plugin = value.metadata.plugin_data.plugin_name
            if value.HasField("simple_value"):
                number, kind = value.simple_value, SCALAR
            elif plugin in ("", "scalars") and (number := tensor_scalar(value.tensor)) is not None:
                kind = SCALAR if plugin else BARE
            else:
                continue
            tag = numbers.setdefault((value.tag or value.node_name).encode(), len(numbers))
            rows.append((event.step, event.wall_time, number, tag, kind))
    return np.array(rows, ROW).tobytes()


def is_start(event: Any) -> bool:
    return bool(event.session_log.status == 1)


def tensor_scalar(tensor: Any) -> float | None:
    """The one number in a tensor, if it has exactly one."""
    if tensor.dtype not in _ELEMENTS or any(dim.size != 1 for dim in tensor.tensor_shape.dim):
        return None
    layout, field = _ELEMENTS[tensor.dtype]
    if tensor.double_val:  # Beside a float32, this is its unrounded value.
        return float(tensor.double_val[0])
    if not tensor.tensor_content:
        element = (getattr(tensor, field) or [0])[0]
    elif len(tensor.tensor_content) == np.dtype(layout).itemsize:
        element = np.frombuffer(tensor.tensor_content, layout)[0].item()
    else:
        return None
    if tensor.dtype == _HALF:
        return float(np.uint16(element & 0xFFFF).view(np.float16))
    if tensor.dtype == _BFLOAT16:
        return float(np.uint32((element & 0xFFFF) << 16).view(np.float32))
    return float(element)


class Binner:
    """Counts finite values in the `len(edges) + 1` buckets that `edges` divide."""

    def __init__(self, edges: Array, dtype: type) -> None:
        self._edges = edges

    def count(self, values: Array) -> tuple[Array, tuple[int, float, float, float, float]]:
        """The counts, and the finite values' number, least, greatest, sum and sum of squares."""
        finite = np.sort(values[np.isfinite(values)]).astype(np.float64)
        counts = np.diff(np.searchsorted(finite, self._edges), prepend=0, append=len(finite))
        low, high = finite.min(initial=np.inf), finite.max(initial=-np.inf)
        with np.errstate(over="ignore", invalid="ignore"):
            return counts, (len(finite), low, high, finite.sum(), float(finite @ finite))
