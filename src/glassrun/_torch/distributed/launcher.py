"""Starts a command in several local processes that meet through a file and talk over loopback."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from glassrun._torch.distributed.processes import RENDEZVOUS_VARIABLE
from glassrun._util.cores import cores
from glassrun._util.signals import STOP_SIGNALS

_GRACE_SECONDS = 20.0


def launch(arguments: Sequence[str], count: int) -> int:
    """Run `glassrun ARGUMENTS` `count` times, and return the first failing status, or 0."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory(prefix="glassrun-") as folder:
        shared = {
            "OMP_NUM_THREADS": str(max(1, cores() // count)),
            **os.environ,
            RENDEZVOUS_VARIABLE: (Path(folder) / "rendezvous").as_uri(),
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count),
        }
        if sys.platform != "win32":
            shared |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        # In sessions of their own, they get a terminal's Ctrl-C once, from here, and not twice.
        children = [
            subprocess.Popen(
                [sys.executable, "-m", "glassrun", *arguments],
                env={**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=subprocess.PIPE,
                start_new_session=True,
            )
            for rank in range(count)
        ]

        def forward(number: int, frame: object) -> None:
            for child in children if sys.platform != "win32" else ():
                child.send_signal(number)

        previous = {number: signal.signal(number, forward) for number in STOP_SIGNALS}
        try:
            return _wait(children)
        finally:
            for child in children:
                child.kill()
                child.communicate()
            for number, handler in previous.items():
                signal.signal(number, handler)


def _wait(children: Sequence["subprocess.Popen[bytes]"]) -> int:
    """When one fails, the rest get a while to save what they can and leave."""
    status, deadline = 0, float("inf")
    while time.monotonic() < deadline:
        statuses = [child.poll() for child in children]
        if not status and (status := next(filter(None, statuses), 0)):
            deadline = time.monotonic() + _GRACE_SECONDS
        if None not in statuses:
            break
        time.sleep(0.05)
    return status if status >= 0 else 128 - status


def end_with_parent() -> None:
    """The parent holds this process's input open, so its death, however sudden, closes that."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
