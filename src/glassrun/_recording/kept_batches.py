"""Whole batches from around a spike, for data that a replay could not make again."""

import math
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from glassrun._recording.fingerprints import bytes_of, is_plain
from glassrun._recording.loaders import Fetch
from glassrun._runs.recorded import SPIKES
from glassrun._runs.tensor_files import file_chunks, pack, read_tree
from glassrun._torch.nested import tensors_in
from glassrun._util.errors import GlassrunError
from glassrun._util.files import atomic_file

_MOST_BATCHES, _MOST_BYTES, _MOST_FILES = 288, 128 << 20, 8
_SMALL_BYTES, _MOST_HELD, _HIGH = 256 << 10, 4, 0.5
Kept = dict[tuple[int, int], list[Tensor]]  # A batch's tensors, by its pass and its position


class RecentBatches:
    """Copying a large batch would slow every step, so that waits until a loss looks high."""

    def __init__(self) -> None:
        self._batches: deque[tuple[int, tuple[int, int], list[Any], int]] = deque()
        self._held: deque[tuple[int, tuple[int, int], list[Tensor], int]] = deque(maxlen=_MOST_HELD)
        self._bytes, self._usual_loss = 0, 0.0

    def add(self, fetch: Fetch, step: int) -> None:
        tensors, size = tensors_in(fetch.data), 0
        for one in tensors:
            if type(one) is not Tensor or not is_plain(one):
                return
            size += one.nbytes
        if 0 < size <= _SMALL_BYTES:
            self._copy(step, (fetch.run.number, fetch.position), tensors, size)
        elif 0 < size <= _MOST_BYTES / _MOST_HELD:
            self._held.append((step, (fetch.run.number, fetch.position), tensors, size))

    def note_loss(self, loss: float) -> None:
        usual = self._usual_loss or loss
        while self._held and not loss <= usual + _HIGH * abs(usual):
            self._copy(*self._held.popleft())
        if math.isfinite(loss):
            self._usual_loss = 0.9 * usual + 0.1 * loss

    def _copy(self, step: int, key: tuple[int, int], tensors: list[Tensor], size: int) -> None:
        # Bytes are copied several times as fast as a small tensor is.
        copies = [(bytes_of(one), one.dtype, one.shape) for one in tensors]
        self._batches.append((step, key, copies, size))
        self._bytes += size
        while len(self._batches) > _MOST_BATCHES or self._bytes > _MOST_BYTES:
            self._bytes -= self._batches.popleft()[3]

    def since(self, step: int) -> Kept:
        recent = ((key, copies) for number, key, copies, _ in self._batches if number >= step)
        return {key: [_tensor_of(*one) for one in copies] for key, copies in recent}


def _tensor_of(content: bytes, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    if not content:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(content), dtype=dtype).view(shape)


def keep_batches(run_dir: Path, step: int, batches: Kept, most_bytes: float) -> None:
    """Those of the first spike stay, and of the latest ones."""
    (folder := run_dir / SPIKES).mkdir(exist_ok=True)
    with suppress(GlassrunError), atomic_file(folder / f"{step:08}.safetensors") as file:
        file.writelines(file_chunks(pack(batches)))
    files = sorted(folder.glob("[0-9]*.safetensors"))
    while len(files) > _MOST_FILES or sum(one.stat().st_size for one in files) > most_bytes:
        files.pop(min(1, len(files) - 1)).unlink()


def kept_batch(run_dir: Path, step: int, key: tuple[int, int]) -> Any:
    for path in sorted((run_dir / SPIKES).glob("[0-9]*.safetensors")):
        if abs(int(path.stem) - step) <= _MOST_BATCHES and (found := read_tree(path, only={key})):
            return found[key]
    return None
