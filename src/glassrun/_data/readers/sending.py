"""Brings loaded batches to the device, each while the step before it runs."""

from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

import torch

from glassrun._torch.nested import map_leaves, to_device
from glassrun._torch.transfers import Transfer, has_streams

Job = TypeVar("Job")


def on_device(
    results: Generator[tuple[Job, Any]], device: torch.device
) -> Generator[tuple[Job, Any]]:
    with closing(results):
        if has_streams(device):
            yield from _one_ahead(results, device)
        else:
            yield from ((job, to_device(batch, device)) for job, batch in results)


def _one_ahead(
    results: Generator[tuple[Job, Any]], device: torch.device
) -> Generator[tuple[Job, Any]]:
    def send(loaded: tuple[Job, Any] | None) -> Any:
        transfer = Transfer(device)
        return loaded and (loaded[0], map_leaves(transfer.send, loaded[1]), transfer)

    def begin_next() -> Future[Any]:
        # Loading may seed the global generators, so only the pinning and copying go to the thread.
        try:
            return thread.submit(send, next(results, None))
        except Exception as error:  # It belongs to the next step, and this one is still taken.
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed

    with ThreadPoolExecutor(1, "glassrun-copy") as thread:
        coming = begin_next()
        while sent := coming.result():
            coming = begin_next()
            job, batch, transfer = sent
            transfer.finish()
            yield job, batch
