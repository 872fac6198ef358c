"""Runs loading jobs ahead of their use: here, in threads, or in worker processes."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from glassrun._util.cores import cores

Job = TypeVar("Job")
Loaded = TypeVar("Loaded")

# A thread that shares the interpreter costs a small model more than this much loading does.
_WORTH_A_THREAD_SECONDS = 0.001


def spare_cores() -> int:
    return max(1, min(8, cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - 1))


def in_threads(
    load: Callable[[Job], Loaded], jobs: Iterator[Job], quick: float = _WORTH_A_THREAD_SECONDS
) -> Generator[Loaded]:
    """Load in place while that is quick, and in threads once it proves slow."""
    slow_in_a_row = 0
    for job in jobs:
        started = time.perf_counter()
        loaded = load(job)
        slow = time.perf_counter() - started > quick
        slow_in_a_row = slow_in_a_row + 1 if slow else 0
        yield loaded
        if slow_in_a_row == 3:
            break
    threads = spare_cores()
    pool = ThreadPoolExecutor(threads, "glassrun-input")
    try:
        pending = deque(pool.submit(load, job) for job in itertools.islice(jobs, threads + 1))
        while pending:
            pending.extend(pool.submit(load, job) for job in itertools.islice(jobs, 1))
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def in_groups(
    load: Callable[[list[Job]], list[Loaded]], jobs: Iterator[Job], count: int
) -> Generator[Loaded]:
    groups = iter(lambda: list(itertools.islice(jobs, count)), [])
    with closing(in_threads(load, groups, _WORTH_A_THREAD_SECONDS * count)) as results:
        for loaded in results:
            yield from loaded


def in_processes(
    load: Callable[[Job], Loaded], jobs: Iterator[Job], workers: int
) -> Generator[Loaded]:
    return Workers(load, num_workers=workers, multiprocessing_context=_start_method()).run(jobs)


class Workers:
    """A DataLoader keeps the order, and turns a worker's exception or death into an error.

    The `options` are that loader's, and `dataset` is what `get_worker_info` shows.
    """

    def __init__(self, load: Callable[[Any], Any], dataset: Any = None, **options: Any) -> None:
        self._jobs, self._generator = _Jobs(), torch.Generator()
        work = _Work(load, dataset, options.pop("worker_init_fn", None))
        options |= {"worker_init_fn": work.start, "generator": self._generator}
        self._loader = DataLoader(work, None, sampler=self._jobs, collate_fn=unchanged, **options)

    def run(self, jobs: Iterator[Any], seed: int = 0, done: int = 0) -> Generator[Any]:
        """Each job goes to the worker that would have it had `done` others come first."""
        idle = done % max(1, self._loader.num_workers)
        self._jobs.pending = itertools.chain([None] * idle, jobs)
        self._generator.manual_seed(seed)
        try:
            yield from itertools.islice(self._loader, idle, None)
        finally:
            self._jobs.pending = iter(())


def _start_method() -> str | None:
    """Fork on Linux, so that jobs need not be picklable, unless the program chose otherwise.

    Python 3.14 defaults to forkserver, which looks like a choice once any library has used it.
    """
    chosen = multiprocessing.get_start_method(allow_none=True)
    by_default = chosen is None or (chosen == "forkserver" and sys.version_info >= (3, 14))
    return "fork" if by_default and sys.platform == "linux" else None


class _Jobs:
    pending: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.pending


@dataclass
class _Work(Dataset[Any]):
    load: Callable[[Any], Any]
    dataset: Any
    worker_init_fn: Callable[[int], None] | None

    def __getitem__(self, job: Any) -> Any:
        return None if job is None else self.load(job)

    def start(self, worker: int) -> None:
        _leave_signals_to_the_trainer()
        if self.dataset is not None:
            object.__setattr__(get_worker_info(), "dataset", self.dataset)  # It is frozen.
        if self.worker_init_fn:
            self.worker_init_fn(worker)


def unchanged(loaded: Any) -> Any:
    return loaded


def _leave_signals_to_the_trainer() -> None:
    """A scheduler signals every process of a job, and the trainer needs its workers to finish."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    if sys.platform == "linux":
        parent = os.getppid()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

        def obey_only_the_parent() -> None:
            while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
                pass
            os._exit(0)

        threading.Thread(target=obey_only_the_parent, daemon=True).start()
