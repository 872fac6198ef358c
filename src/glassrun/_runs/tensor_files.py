"""Nested state in a safetensors file: tensors by their path, the rest as JSON metadata.

Sharded state has a file for each process, which holds its rows. The first has the rest too.
"""

import json
import struct
import zlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from glassrun._torch.digests import raw_bytes
from glassrun._torch.shards import as_shard, is_sharded, local_part, own_rows, rows_of
from glassrun._util.errors import GlassrunError
from glassrun._util.files import sync_file

TreePath = tuple[Any, ...]
_DTYPES = {
    torch.float64: "F64",
    torch.int64: "I64",
    torch.uint64: "U64",
    torch.complex64: "C64",
    torch.float32: "F32",
    torch.int32: "I32",
    torch.uint32: "U32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int16: "I16",
    torch.uint16: "U16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class Packed(NamedTuple):
    structure: str
    tensors: dict[str, Tensor]
    sharded: dict[str, list[int]]  # The whole shapes of those that are this process's rows.


def pack(tree: Any) -> Packed:
    """Part the tensors from the rest. A state dict's tensors keep their own names."""
    tensors: dict[str, Tensor] = {}
    sharded: dict[str, list[int]] = {}

    def encode(value: Any, path: TreePath) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"array": encode(torch.tensor(value.copy()), path)["tensor"]}
        if isinstance(value, Tensor) and value.dtype in _DTYPES:
            name = "/".join(map(str, path))
            name = f"{name}#{len(tensors)}" if name in tensors else name
            if is_sharded(value):
                sharded[name] = list(value.shape)
            own = local_part(value.detach())
            tensors[name] = own.to_dense() if own.is_sparse else own
            return {"tensor": name}
        if isinstance(value, Mapping):
            return {"dict": [[encode(k, path), encode(v, (*path, k))] for k, v in value.items()]}
        for kind in (list, tuple, set):
            if isinstance(value, kind):
                return {kind.__name__: [encode(v, (*path, i)) for i, v in enumerate(value)]}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, np.generic):
            return encode(value.item(), path)
        if value is None or isinstance(value, str | int | float):
            return value
        raise GlassrunError(
            f"Cannot save {'/'.join(map(str, path))}, a {type(value).__name__}. Saved state holds "
            "only tensors, arrays, numbers, text, and dicts, lists, tuples and sets of those."
        )

    structure = json.dumps(encode(tree, ()), separators=(",", ":"))
    # Wide types first keep every tensor aligned in the file.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))
    return Packed(structure, ordered, sharded)


def file_chunks(packed: Packed) -> Iterator[Any]:
    """The file's bytes, piece by piece. safetensors' own writer would copy them all once more."""
    metadata = {"format": "pt", "structure": packed.structure}
    if packed.sharded:
        metadata["sharded"] = json.dumps(packed.sharded)
    header: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name, tensor in packed.tensors.items():
        span = [offset, offset := offset + tensor.numel() * tensor.itemsize]
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    yield from (raw_bytes(tensor) for tensor in packed.tensors.values() if tensor.numel())


def write_file(path: Path, chunks: Iterator[Any]) -> int:
    """Write and fsync a file, and return its CRC-32."""
    checksum = 0
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
        file.flush()
        sync_file(file.fileno())
    return checksum


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def shard_name(name: str, rank: int, size: int) -> str:
    return name.replace(".", f".{rank:05}-of-{size:05}.")


def _files_of(path: Path) -> list[Path]:
    return sorted(path.parent.glob(path.name.replace(".", ".*-of-*."))) or [path]


def stored_shapes(path: Path) -> dict[str, list[int]]:
    with safe_open(_files_of(path)[0], "pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in list(file.keys())}
        return shapes | dict(json.loads(file.metadata().get("sharded", "{}")))


def read_tree(
    path: Path,
    like: Callable[[TreePath], Any] = lambda path: None,
    only: Container[Any] | None = None,
) -> Any:
    """Read a file back, or the shards that stand for it, or `only` some of its entries.

    Where `like` gives a sharded tensor for a path, only this process's rows of it are read.
    """
    paths = _files_of(path)

    def tensor(name: str, model: Any) -> Tensor:
        shape = sharded.get(name) or first.get_slice(name).get_shape()
        pieces = paths if name in sharded else paths[:1]
        if is_sharded(model) and list(model.shape) == shape:
            return as_shard(_rows(pieces, name, shape[0], own_rows(model)), model)
        if len(pieces) > 1:
            return _rows(pieces, name, shape[0], slice(0, shape[0]))
        whole: Tensor = first.get_tensor(name).clone()
        return whole

    def decode(value: Any, at: TreePath) -> Any:
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind == "tensor":
            return tensor(content, like(at))
        if kind == "array":
            return first.get_tensor(content).numpy().copy()
        if kind == "bytes":
            return bytes.fromhex(content)
        if kind == "dict":
            entries = ((decode(key, at), item) for key, item in content)
            wanted = ((k, item) for k, item in entries if at or only is None or k in only)
            return {key: decode(item, (*at, key)) for key, item in wanted}
        items = (decode(item, (*at, index)) for index, item in enumerate(content))
        return {"list": list, "tuple": tuple, "set": set}[kind](items)

    with safe_open(paths[0], "pt") as first:
        sharded = json.loads(first.metadata().get("sharded", "{}"))
        return decode(json.loads(first.metadata()["structure"]), ())


def _rows(paths: Sequence[Path], name: str, total: int, wanted: slice) -> Tensor:
    """Each file is mapped only for as long as it takes to copy its rows."""
    pieces = []
    for rank, path in enumerate(paths):
        held = rows_of(total, rank, len(paths))
        start, stop = max(held.start, wanted.start), min(held.stop, wanted.stop)
        if start < stop or rank == 0:
            with safe_open(path, "pt") as file:
                own = file.get_tensor(name)[start - held.start : max(start, stop) - held.start]
                pieces.append(own.clone())
    return torch.cat(pieces)
