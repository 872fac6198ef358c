"""The processes that share a run, and how they agree."""

import atexit
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from glassrun._util.errors import GlassrunError

T = TypeVar("T")
RENDEZVOUS_VARIABLE = "GLASSRUN_RENDEZVOUS"


@dataclass(frozen=True)
class Processes:
    """Every method is collective: all processes call it, in the same order."""

    rank: int = 0
    size: int = 1
    host_group: Any = None  # Decisions travel over gloo, so that none waits for a device.

    def any(self, flags: Sequence[int]) -> Sequence[int]:
        """Each flag's greatest value on any process."""
        if self.size == 1:
            return flags
        values = torch.tensor(flags, dtype=torch.int64)
        dist.all_reduce(values, dist.ReduceOp.MAX, self.host_group)
        return values.tolist()

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.host_group)
        return values

    def on_first(self, job: Callable[[], T]) -> T:
        """Do `job` on the first process, and give all of them its result or its refusal."""
        if self.size == 1:
            return job()
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = job()
            except (GlassrunError, OSError) as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, Exception):
            raise outcome
        result: T = outcome
        return result

    def part_of(self, rows: int) -> slice:
        """This process's rows of a global batch. The first process's are never empty."""
        each, extra = divmod(rows, self.size)
        start = self.rank * each + min(self.rank, extra)
        return slice(start, start + each + (self.rank < extra))


ALONE = Processes()


def join_processes(device: torch.device) -> Processes:
    """Join the processes that torchrun or `--processes` started, if there are any."""
    size = int(os.environ.get("WORLD_SIZE", "1"))
    if size > 1 and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        address = os.environ.get(RENDEZVOUS_VARIABLE, "env://")
        store, rank, _ = next(dist.rendezvous(address, int(os.environ["RANK"]), size))
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=_fresh(store), rank=rank, world_size=size)
        atexit.register(_leave)
    return current_processes()


def _fresh(store: dist.Store) -> dist.Store:
    """Keep a restarted group from reading the addresses that the dead one left in the store."""
    return dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def current_processes() -> Processes:
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return ALONE
    return Processes(dist.get_rank(), dist.get_world_size(), _host_group(dist.group.WORLD))


@functools.cache
def _host_group(world: dist.ProcessGroup) -> Any:
    return world if "gloo" in dist.get_backend() else dist.new_group(backend="gloo")


def _leave() -> None:
    _host_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
