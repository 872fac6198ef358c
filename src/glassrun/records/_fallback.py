"""The kernel in plain Python and protobuf: used where it was not built, and as its test oracle."""

import functools
import os
import struct
import sys
from typing import Any

import numpy as np

from glassrun.records._column import (
    BYTES,
    FLOAT,
    FRAMING,
    HEADER,
    INT64,
    NO_KIND,
    Array,
    Buffer,
    Column,
    Columns,
    Ints,
    MalformedError,
)


@functools.cache
def _crc_table() -> list[int]:
    table = np.arange(256)
    for _ in range(8):
        table = table >> 1 ^ (table & 1) * 0x82F63B78
    return list(table.tolist())


def masked_crc(data: Buffer) -> int:
    table, crc = _crc_table(), 0xFFFFFFFF
    for byte in data:
        crc = table[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _with_crc(data: Buffer) -> bytes:
    return bytes(data) + struct.pack("<I", masked_crc(data))


def frame(payloads: list[bytes]) -> bytes:
    """The payloads as TFRecords, end to end."""
    return b"".join(_with_crc(struct.pack("<Q", len(data))) + _with_crc(data) for data in payloads)


def pack_varints(values: Ints) -> bytes:
    packed = bytearray()
    for value in values.view(np.uint64).tolist():
        while value > 127:
            packed.append(value & 127 | 128)
            value >>= 7
        packed.append(value)
    return bytes(packed)


def _is_header(data: Buffer, at: int) -> bool:
    return data[at : at + HEADER] == _with_crc(data[at : at + 8])


def _record_size(data: Buffer, at: int) -> int:
    if not _is_header(data, at):
        return 0
    end = at + FRAMING + int.from_bytes(data[at : at + 8], "little")
    if end > len(data) or data[at + HEADER : end] != _with_crc(data[at + HEADER : end - 4]):
        return 0
    return end - at


def scan(data: Buffer) -> Ints:
    """Where each record starts, up to the first that is cut or damaged, and where they end."""
    bounds = [0]
    while size := _record_size(data, bounds[-1]):
        bounds.append(bounds[-1] + size)
    return np.array(bounds, np.int64)


def find_header(data: Buffer) -> int:
    """The first place at which a length stands with its checksum, or -1."""
    return next((at for at in range(len(data)) if _is_header(data, at)), -1)


def gather(descriptors: Ints, offsets: Ints, sizes: Ints, places: Ints, out: Buffer) -> int:
    """Read pieces of files into `out`. Returns how many it read; the rest are the caller's."""
    return 0


def advise(descriptors: Ints, offsets: Ints, sizes: Ints) -> None:
    """Tell the system that these pieces of files will be read."""
    if sys.platform == "linux":
        for descriptor, offset, size in np.stack([descriptors, offsets, sizes], 1).tolist():
            os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)


class Mappings:
    """Files mapped into memory, numbered in the order of adding. Here none ever is."""

    def add(self, descriptor: int, size: int) -> None:
        pass

    def copy(self, shards: Ints, offsets: Ints, sizes: Ints, out: Buffer) -> bool:
        """Lay pieces of the files end to end in `out`. False if the caller must read them."""
        return False


class Rows:
    """Arrays of one dtype, whose rows have one shape, as if they lay end to end."""

    def __init__(self, arrays: list[Array]) -> None:
        self._arrays, self._firsts = arrays, np.cumsum([0, *map(len, arrays)])

    def take(self, numbers: Ints) -> Array:
        for number in numbers[(numbers < 0) | (numbers >= self._firsts[-1])]:
            raise IndexError(f"There is no row {number}.")
        taken = np.empty((len(numbers), *self._arrays[0].shape[1:]), self._arrays[0].dtype)
        owners = self._firsts[1:].searchsorted(numbers, "right")
        for owner in np.unique(owners):
            own = owners == owner
            taken[own] = self._arrays[owner][numbers[own] - self._firsts[owner]]
        return taken


def first_damaged(data: Buffer, bounds: Ints) -> int:
    """The first row whose bounds do not hold exactly one sound record, or -1."""
    sizes = enumerate(np.diff(bounds))
    return next((row for row, size in sizes if _record_size(data, int(bounds[row])) != size), -1)


def pad(values: Array, counts: Ints, width: int) -> Array:
    """[len(counts), width]: the next `counts[row]` values in each row, and then zeros."""
    padded = np.zeros((len(counts), width), values.dtype)
    padded[np.arange(width) < counts[:, None]] = values
    return padded


def parse(
    data: Buffer, bounds: Ints, names: tuple[bytes, ...] | None = None
) -> tuple[Columns, Columns]:
    """The features and the feature lists of framed records: those in `names`, or all."""
    from google.protobuf.message import DecodeError

    features: dict[bytes, dict[int, list[Any]]] = {}
    lists: dict[bytes, dict[int, list[Any]]] = {}
    for row in range(len(bounds) - 1):
        try:
            record = _record_class().FromString(data[bounds[row] + HEADER : bounds[row + 1] - 4])
        except DecodeError:
            raise MalformedError(row) from None
        for name, cell in {entry.key: entry.value for entry in record.context.entry}.items():
            if cell.ListFields():
                features.setdefault(name, {})[row] = [cell]
        for entry in record.lists.entry:
            lists.setdefault(entry.key, {})[row] = list(entry.value.step)

    def columns(found: dict[bytes, dict[int, list[Any]]]) -> Columns:
        return {
            name.decode(errors="replace"): _column(rows, is_list=found is lists)
            for name, rows in found.items()
            if names is None or name in names
        }

    return columns(features), columns(lists)


def _column(rows: dict[int, list[Any]], is_list: bool) -> Column:
    kinds, counts = [], []
    values: list[list[Any]] = [[], [], [], []]
    for cell in (cell for cells in rows.values() for cell in cells):
        kind, found = next(((f.number, v.value) for f, v in cell.ListFields()), (NO_KIND, ()))
        kinds.append(kind)
        counts.append(len(found))
        values[kind].extend(found)
    return Column(
        np.array(list(rows), np.int64),
        np.array([len(cells) for cells in rows.values()], np.int64) if is_list else None,
        np.array(kinds, np.int64),
        np.array(counts, np.int64),
        kinds[0] if len(set(kinds)) == 1 else -1,
        counts[0] if len(set(counts)) == 1 else -1,
        (
            np.frombuffer(bytearray().join(values[BYTES]), np.uint8),
            np.array([len(value) for value in values[BYTES]], np.int64),
            np.array(values[FLOAT], np.float32),
            np.array(values[INT64], np.int64),
        ),
    )


@functools.cache
def _record_class() -> Any:
    """SequenceExample, of which Example is a part, with its maps as the lists they are stored as.

    It lives in a pool of its own, so that it cannot clash with TensorFlow's.
    """
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    messages = {
        "BytesList": ["bytes value[]"],
        "FloatList": ["float value[]"],
        "Int64List": ["int64 value[]"],
        "Feature": ["BytesList bytes_list", "FloatList float_list", "Int64List int64_list"],
        "FeatureEntry": ["bytes key", "Feature value"],
        "Features": ["FeatureEntry entry[]"],
        "Steps": ["Feature step[]"],
        "StepsEntry": ["bytes key", "Steps value"],
        "Lists": ["StepsEntry entry[]"],
        "Record": ["Features context", "Lists lists"],
    }
    file: Any = descriptor_pb2.FileDescriptorProto(name="record.proto", syntax="proto3")
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for number, (type_name, name) in enumerate(map(str.split, fields), 1):
            field = message.field.add(name=name.removesuffix("[]"), number=number)
            field.label = "LABEL_REPEATED" if name.endswith("[]") else "LABEL_OPTIONAL"
            if type_name in messages:
                field.type, field.type_name = "TYPE_MESSAGE", f".{type_name}"
            else:
                field.type = f"TYPE_{type_name.upper()}"
            if message_name == "Feature":
                field.oneof_index = 0
        if message_name == "Feature":
            message.oneof_decl.add(name="kind")
    pool: Any = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Record"))
