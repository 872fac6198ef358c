"""Saves checkpoints while training goes on."""

import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from glassrun._runs.checkpoints import commit, write_files
from glassrun._runs.mirror import mirror_of
from glassrun._runs.tensor_files import Packed, file_chunks, pack, shard_name
from glassrun._torch.distributed.processes import ALONE, Processes
from glassrun._util.errors import GlassrunError, warn
from glassrun._util.folders import staging_of

_PAUSES_BETWEEN_ATTEMPTS = (0.1, 0.5)


class Saver:
    """Copies the state to the host, and writes the copy from a thread.

    The first process writes a replicated model, and each its own shards of a sharded one. `before`
    runs ahead of each write and `after` once it has committed. A failed write is tried again at
    once, and then given up with a warning, so that the next save can succeed.
    """

    def __init__(
        self, processes: Processes, before: Callable[[], None], after: Callable[[], None]
    ) -> None:
        self.processes, self.before, self.after = processes, before, after
        self.failure: str | None = None
        self._copies: dict[tuple[str, str], Tensor] = {}
        self._thread: threading.Thread | None = None
        self._abandoned = False

    def prepare(self, trees: Mapping[str, Any]) -> None:
        """Claim the copy's memory in the background, so that the first save is quick too."""
        files = {name: pack(tree) for name, tree in trees.items()}

        def claim() -> None:
            for file, packed in files.items():
                for name, tensor in packed.tensors.items():
                    self._memory_for(file, name, tensor)

        if self.processes.rank == 0 and not any(one.sharded for one in files.values()):
            self._start(claim)

    def save(
        self,
        folder: Path,
        state: Mapping[str, Any],
        trees: Mapping[str, Any],
        plain_files: Mapping[str, bytes],
    ) -> None:
        self.wait()
        files = {name: pack(tree) for name, tree in trees.items()}
        sharded = any(packed.sharded for packed in files.values())
        if self.processes.rank and not sharded:
            return
        files = dict(self._own_files(files))
        devices = {one.device for packed in files.values() for one in packed.tensors.values()}
        files = {name: self._copy(name, packed) for name, packed in files.items()}
        # Each copy runs on the stream of its own device, which need not be the current one.
        copied = [torch.cuda.current_stream(d).record_event() for d in devices if d.type == "cuda"]
        if sharded:  # Memory is what such a run is short of, so the copy lasts for one save.
            self._copies.clear()

        def write() -> dict[str, int]:
            for event in copied:
                event.synchronize()
            chunks = {name: self._unless_abandoned(file_chunks(one)) for name, one in files.items()}
            if self.processes.rank == 0:
                chunks |= {name: iter([content]) for name, content in plain_files.items()}
            checksums = write_files(folder, chunks)
            # Other machines have copies of their own, which the first process cannot send.
            if self.processes.rank and (mirror := mirror_of(folder)):
                mirror.send_files(folder, staging_of(folder), checksums)
                for name in checksums:
                    (staging_of(folder) / name).unlink()
            return checksums

        writers = self.processes if sharded else ALONE
        self._start(lambda: self._attempts(writers, folder, state, write))

    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def finish(self, processes: Processes) -> None:
        """Wait for the last save, and raise if it failed."""
        self.wait()
        if failure := processes.gather(self.failure)[0]:
            raise GlassrunError(f"{failure} Mend that and run the same command again.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        self._abandoned = kind is KeyboardInterrupt
        self.wait()

    def _own_files(self, files: Mapping[str, Packed]) -> Iterator[tuple[str, Packed]]:
        rank, size = self.processes.rank, self.processes.size
        for name, packed in files.items():
            if packed.sharded and rank:
                own = {key: one for key, one in packed.tensors.items() if key in packed.sharded}
                yield shard_name(name, rank, size), Packed("null", own, packed.sharded)
            elif not rank:
                yield shard_name(name, rank, size) if packed.sharded else name, packed

    def _unless_abandoned(self, chunks: Iterator[Any]) -> Iterator[Any]:
        for chunk in chunks:
            if self._abandoned:
                raise SystemExit  # Ends the thread quietly, and removes the unfinished files.
            yield chunk

    def _start(self, job: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=job, name="glassrun-save", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:  # Python is exiting, and starts no more threads.
            self._thread = None
            job()

    def _copy(self, file: str, packed: Packed) -> Packed:
        copies = {
            name: self._memory_for(file, name, tensor).copy_(tensor, non_blocking=tensor.is_cuda)
            for name, tensor in packed.tensors.items()
        }
        return packed._replace(tensors=copies)

    def _memory_for(self, file: str, name: str, like: Tensor) -> Tensor:
        """Reuses the last save's memory, since fresh pages cost more than the copying does."""
        memory = self._copies.get((file, name))
        if memory is None or (memory.shape, memory.dtype) != (like.shape, like.dtype):
            memory = torch.zeros(like.shape, dtype=like.dtype, pin_memory=like.is_cuda)
            self._copies[file, name] = memory
        return memory

    def _attempts(
        self,
        writers: Processes,
        folder: Path,
        state: Mapping[str, Any],
        write: Callable[[], dict[str, int]],
    ) -> None:
        self.failure = f"Could not save the checkpoint {folder}."
        for pause in (*_PAUSES_BETWEEN_ATTEMPTS, 0):
            try:
                self._attempt(writers, folder, state, write)
            except OSError as error:
                cause = error
                time.sleep(pause)
            else:
                self.failure = None
                return
        self.failure = f"Could not save the checkpoint {folder}: {cause}. Earlier ones are kept."
        if writers.rank == 0:
            warn(f"{self.failure} The next save tries again.")

    def _attempt(
        self,
        writers: Processes,
        folder: Path,
        state: Mapping[str, Any],
        write: Callable[[], dict[str, int]],
    ) -> None:
        def begin() -> None:
            self.before()
            shutil.rmtree(staging_of(folder), ignore_errors=True)

        def end() -> None:
            commit(folder, state, checksums)
            self.after()

        try:
            writers.on_first(begin)
            checksums = {name: one for part in writers.on_each(write) for name, one in part.items()}
            writers.on_first(end)
        finally:
            if writers.rank == 0:
                shutil.rmtree(staging_of(folder), ignore_errors=True)
