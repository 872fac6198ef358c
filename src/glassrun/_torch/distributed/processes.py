"""The processes that share a run, and how they agree."""

import atexit
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import url2pathname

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
    side_group: Any = None

    @property
    def aside(self) -> "Processes":
        """The same processes on a line of their own, for saves, which run beside training."""
        return Processes(self.rank, self.size, self.side_group)

    def all_arrive(self, seconds: float) -> bool:
        """Whether every process gets here within that time. If not, this line is spent."""
        # Single messages, since only they can be given up. A barrier would wait on in a thread.
        others = [0] if self.rank else range(1, self.size)
        try:
            for exchange in (dist.isend, dist.irecv) if self.rank else (dist.irecv, dist.isend):
                sent: list[Any] = [exchange(torch.zeros(1), one, self.host_group) for one in others]
                for message in sent:
                    message.wait(timedelta(seconds=seconds))
        except RuntimeError:
            return False
        return True

    def sum(self, count: int) -> int:
        return self._reduced([count], dist.ReduceOp.SUM)[0] if self.size > 1 else count

    def any(self, flags: Sequence[int]) -> Sequence[int]:
        """Each flag's greatest value on any process."""
        return self._reduced(flags, dist.ReduceOp.MAX) if self.size > 1 else flags

    def _reduced(self, numbers: Sequence[int], how: Any) -> list[int]:
        values = torch.tensor(numbers, dtype=torch.int64)
        dist.all_reduce(values, how, self.host_group)
        return values.tolist()

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.host_group)
        return values

    def on_each(self, job: Callable[[], T]) -> list[T]:
        """Do `job` on every process, and give all of them the results, or the first refusal."""
        if self.size == 1:
            return [job()]
        outcome: Any
        try:
            outcome = job()
        except (GlassrunError, OSError) as error:
            outcome = error
        outcomes = self.gather(outcome)
        for refusal in (one for one in outcomes if isinstance(one, Exception)):
            raise refusal
        return outcomes

    def on_first(self, job: Callable[[], T]) -> T:
        """As `on_each`, on the first process alone."""
        result: Any = self.on_each(lambda: job() if self.rank == 0 else None)[0]
        return result  # type: ignore[no-any-return]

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
        rank, parts = int(os.environ["RANK"]), urlsplit(address)
        if parts.scheme == "file":  # PyTorch would not read %20 as a space.
            store: dist.Store = dist.FileStore(url2pathname(parts.path), size)
        else:
            store = next(dist.rendezvous(address, rank, size))[0]
        has_nccl = device.type == "cuda" and dist.is_nccl_available()
        backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
        dist.init_process_group(backend, store=_fresh(store), rank=rank, world_size=size)
        atexit.register(_leave)
    return current_processes()


def _fresh(store: dist.Store) -> dist.Store:
    """Keep a restarted group from reading the addresses that the dead one left in the store."""
    return dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def current_processes() -> Processes:
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return ALONE
    return Processes(dist.get_rank(), dist.get_world_size(), *_host_groups(dist.group.WORLD))


@functools.cache
def _host_groups(world: dist.ProcessGroup) -> tuple[Any, Any]:
    return dist.new_group(backend="gloo"), dist.new_group(backend="gloo")


def note_failure() -> None:
    """Leaving the group waits for the other processes, and under NCCL would wait for ever."""
    atexit.unregister(_leave)


def _leave() -> None:
    _host_groups.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
