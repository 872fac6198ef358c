"""Nested state in one safetensors file: tensors by their path, the rest as JSON metadata."""

import json
import os
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from glassrun._util.errors import GlassrunError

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


def pack(tree: Any) -> Packed:
    """Part the tensors from the rest. A state dict's tensors keep their own names."""
    tensors: dict[str, Tensor] = {}

    def encode(value: Any, path: TreePath) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"array": encode(torch.tensor(value.copy()), path)["tensor"]}
        if isinstance(value, Tensor) and value.dtype in _DTYPES:
            name = "/".join(map(str, path))
            name = f"{name}#{len(tensors)}" if name in tensors else name
            tensors[name] = value.detach().to_dense() if value.is_sparse else value.detach()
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
    return Packed(structure, dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize)))


def file_chunks(packed: Packed, fetch: Callable[[Tensor], Tensor] = Tensor.cpu) -> Iterator[Any]:
    """The file's bytes, piece by piece.

    safetensors' own writer wants all tensors in memory at once, and a sharded model's arrive one
    by one, through `fetch`.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt", "structure": packed.structure}}
    offset = 0
    for name, tensor in packed.tensors.items():
        span = [offset, offset := offset + tensor.numel() * tensor.itemsize]
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    for tensor in packed.tensors.values():
        flat = fetch(tensor).contiguous().reshape(-1)
        if len(flat):
            yield flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def write_file(path: Path, chunks: Iterator[Any]) -> int:
    """Write and fsync a file, and return its CRC-32."""
    checksum = 0
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
        file.flush()
        os.fsync(file.fileno())
    return checksum


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def read_tree(
    path: Path, place: Callable[[TreePath, Tensor], Tensor] = lambda path, tensor: tensor.clone()
) -> Any:
    """Read a file back. `place` gets each tensor as it is read, and returns what to keep of it."""
    with safe_open(path, "pt") as file:

        def decode(value: Any, at: TreePath) -> Any:
            if not isinstance(value, dict):
                return value
            ((kind, content),) = value.items()
            if kind == "tensor":
                return place(at, file.get_tensor(content))
            if kind == "array":
                return file.get_tensor(content).numpy().copy()
            if kind == "bytes":
                return bytes.fromhex(content)
            if kind == "dict":
                keys = [decode(key, at) for key, _ in content]
                return {k: decode(v, (*at, k)) for k, (_, v) in zip(keys, content, strict=True)}
            items = (decode(item, (*at, index)) for index, item in enumerate(content))
            return {"list": list, "tuple": tuple, "set": set}[kind](items)

        return decode(json.loads(file.metadata()["structure"]), ())
