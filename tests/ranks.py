"""Runs a function on several real processes, which meet through a file and talk over loopback."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest

forks = pytest.mark.skipif(sys.platform != "linux", reason="forks, and names Linux's loopback")


def on_processes(count, job, *arguments, seconds=600):
    """What `job(rank, *arguments)` returns on each. They are forked, to save importing torch."""
    with tempfile.TemporaryDirectory() as folder:
        start = multiprocessing.get_context("fork").Process
        ranks = [
            start(target=_work, args=(rank, count, Path(folder), job, arguments))
            for rank in range(count)
        ]
        deadline = time.monotonic() + seconds
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(max(0, deadline - time.monotonic()))
        finally:
            for process in ranks:
                process.kill()
        files = [Path(folder, str(rank)) for rank in range(count)]
        ended = [
            pickle.loads(f.read_bytes()) if f.exists() else (None, "No result.") for f in files
        ]
    assert not any(error for _, error in ended), "\n".join(str(error) for _, error in ended)
    return [result for result, _ in ended]


def _work(rank, count, folder, job, arguments):
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(count),
        GLOO_SOCKET_IFNAME="lo",
        GLASSRUN_RENDEZVOUS=(folder / "meeting").as_uri(),
    )
    try:
        ended = job(rank, *arguments), None
    except BaseException:
        ended = None, f"Process {rank}: {traceback.format_exc()}"
    (folder / str(rank)).write_bytes(pickle.dumps(ended))
