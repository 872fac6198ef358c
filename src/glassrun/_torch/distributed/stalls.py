"""Says so when one of several processes hangs, and lets a signal end it."""

import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Self

from pydantic import PositiveFloat

from glassrun._torch.distributed.processes import Processes, note_failure
from glassrun._util.errors import log
from glassrun._util.settings import checked
from glassrun._util.signals import STOP_SIGNALS, Interrupted

STALL_VARIABLE, _STALL_SECONDS = "GLASSRUN_STALL_SECONDS", 300
_SECONDS_AFTER_A_SIGNAL = 20.0


class StallWatch:
    """A process that waits for another runs no Python, so a thread watches for it.

    Each process reports its own stack. The one that is not in an exchange is the one that hangs.
    """

    def __init__(self, processes: Processes) -> None:
        self.progress: Callable[[], object] = lambda: None
        self.is_saving: Callable[[], bool] = lambda: False
        self._processes, self._beats, self._cleanup = processes, 0, ExitStack()
        seconds = os.environ.get(STALL_VARIABLE, _STALL_SECONDS)
        self._limit: float = checked("variable", STALL_VARIABLE, seconds, PositiveFloat)

    def beat(self) -> None:
        """Work that is no step, such as a long evaluation, shows with this that it goes on."""
        self._beats += 1

    def __enter__(self) -> Self:
        if self._processes.size > 1:
            listening, ringing = map(self._cleanup.enter_context, socket.socketpair())
            ringing.setblocking(False)
            listening.settimeout(min(1.0, self._limit / 4))
            thread = threading.Thread(
                target=self._watch, args=(listening, threading.get_ident()), daemon=True
            )
            thread.start()
            self._cleanup.callback(thread.join)
            self._cleanup.callback(ringing.send, b"\0")
            with suppress(ValueError):  # Only the main thread gets signals.
                self._cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(ringing.fileno()))
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if kind is not None and not issubclass(kind, Interrupted | GeneratorExit):
            note_failure()
        self._cleanup.close()

    def _watch(self, listening: socket.socket, trainer: int) -> None:
        seen, since, longest, told, received = None, time.monotonic(), 0.0, False, 0
        while True:
            with suppress(TimeoutError):
                if (number := listening.recv(1)[0]) == 0:
                    return
                received = number if number in STOP_SIGNALS else received
            idle = time.monotonic() - since
            if (now := (self.progress(), self._beats)) != seen or self.is_saving():
                seen, since, longest, told = now, time.monotonic(), max(longest, idle), False
                continue
            patience = min(self._limit, max(_SECONDS_AFTER_A_SIGNAL, 2 * longest))
            ends = received and idle > patience
            if (ends or idle > self._limit) and not told:
                told = True
                stack = "".join(traceback.format_stack(sys._current_frames()[trainer])[-12:])
                log.warning(
                    f"Process {self._processes.rank} has made no progress for {idle:.0f} s. It "
                    f"hangs, or waits for one that does. It is at:\n{stack}"
                )
            if ends:
                log.warning("It ends on the signal without saving. The last checkpoint is kept.")
                os._exit(128 + received)
