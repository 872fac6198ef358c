"""Saves checkpoints while training goes on."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from glassrun._distributed.parallel import is_sharded, whole_tensor
from glassrun._distributed.processes import Processes
from glassrun._runs.checkpoints import write_checkpoint
from glassrun._runs.tensor_files import Packed, file_chunks, pack
from glassrun._util.errors import GlassrunError, warn

_PAUSES_BETWEEN_ATTEMPTS = (0.1, 0.5)


class Saver:
    """Copies the state, then writes the copy from a thread of the first process.

    `before` runs ahead of each write and `after` once it has committed. A failed write is tried
    again at once, and then given up with a warning, so that the next save can succeed.
    """

    def __init__(
        self, processes: Processes, before: Callable[[], None], after: Callable[[], None]
    ) -> None:
        self.processes, self.before, self.after = processes, before, after
        self._copies: dict[tuple[str, str], Tensor] = {}
        self._thread: threading.Thread | None = None
        self._failure: str | None = None
        self._abandoned = False

    def prepare(self, trees: Mapping[str, Any]) -> None:
        """Claim the copy's memory in the background, so that the first save is quick too."""
        files = {name: pack(tree) for name, tree in trees.items()}

        def claim() -> None:
            for file, packed in files.items():
                for name, tensor in packed.tensors.items():
                    self._memory_for(file, name, tensor)

        if self.processes.rank == 0 and not _any_sharded(files):
            self._start(claim)

    def save(self, folder: Path, state: Mapping[str, Any], trees: Mapping[str, Any]) -> None:
        self._join()
        files = {name: pack(tree) for name, tree in trees.items()}
        if _any_sharded(files):
            self._attempts(folder, lambda: self._write_sharded(folder, state, files))
        elif self.processes.rank == 0:
            files = {name: self._copy(name, packed) for name, packed in files.items()}
            copied = (
                torch.cuda.current_stream().record_event() if torch.cuda.is_initialized() else None
            )

            def write() -> None:
                if copied is not None:
                    copied.synchronize()
                chunks = {k: self._unless_abandoned(file_chunks(v)) for k, v in files.items()}
                self._write(folder, state, chunks)

            self._start(lambda: self._attempts(folder, write))

    def finish(self) -> None:
        """Wait for the last save, and raise if it failed."""

        def check() -> None:
            self._join()
            if self._failure:
                raise GlassrunError(f"{self._failure} Mend that and run the same command again.")

        self.processes.on_first(check)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        self._abandoned = kind is KeyboardInterrupt
        self._join()

    def _unless_abandoned(self, chunks: Iterator[Any]) -> Iterator[Any]:
        for chunk in chunks:
            if self._abandoned:
                raise SystemExit  # Ends the thread quietly, and removes the unfinished files.
            yield chunk

    def _start(self, job: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=job, name="glassrun-save", daemon=True)
        self._thread.start()

    def _join(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _copy(self, file: str, packed: Packed) -> Packed:
        copies = {
            name: self._memory_for(file, name, tensor).copy_(tensor, non_blocking=tensor.is_cuda)
            for name, tensor in packed.tensors.items()
        }
        return Packed(packed.structure, copies)

    def _memory_for(self, file: str, name: str, like: Tensor) -> Tensor:
        """Reuses the last save's memory, since fresh pages cost more than the copying does."""
        memory = self._copies.get((file, name))
        if memory is None or (memory.shape, memory.dtype) != (like.shape, like.dtype):
            memory = torch.zeros(like.shape, dtype=like.dtype, pin_memory=like.is_cuda)
            self._copies[file, name] = memory
        return memory

    def _write(self, folder: Path, state: Mapping[str, Any], chunks: Mapping[str, Any]) -> None:
        self.before()
        if not folder.exists():  # An earlier attempt may have failed only after its rename.
            write_checkpoint(folder, state, chunks)
        self.after()

    def _write_sharded(
        self, folder: Path, state: Mapping[str, Any], files: Mapping[str, Packed]
    ) -> None:
        """Gathers one tensor at a time. That takes every process, so training waits for it."""
        chunks = {name: file_chunks(packed, whole_tensor) for name, packed in files.items()}
        failure = None
        try:
            if self.processes.rank == 0:
                self._write(folder, state, chunks)
        except OSError as error:
            failure = error
        for unwritten in chunks.values():
            for _ in unwritten:
                pass
        if failure := self.processes.gather(failure)[0]:
            raise failure

    def _attempts(self, folder: Path, write: Callable[[], None]) -> None:
        self._failure = f"Could not save the checkpoint {folder}."
        for pause in (*_PAUSES_BETWEEN_ATTEMPTS, 0):
            try:
                write()
            except OSError as error:
                cause = error
                time.sleep(pause)
            else:
                self._failure = None
                return
        self._failure = f"Could not save the checkpoint {folder}: {cause}. Earlier ones are kept."
        if self.processes.rank == 0:
            warn(f"{self._failure} The next save tries again.")


def _any_sharded(files: Mapping[str, Packed]) -> bool:
    return any(is_sharded(one) for packed in files.values() for one in packed.tensors.values())
