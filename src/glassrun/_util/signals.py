"""Turns a signal into a request that the training loop meets at the next step boundary."""

import signal
import threading
from types import FrameType
from typing import Any, Self

STOP_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, and its last step is saved."""


class StopSignals:
    """Notes the first stop signal in `received`. A second Ctrl-C interrupts at once.

    With `at_once`, for work that is safe to leave at any moment, the first one does.
    """

    def __init__(self, *, at_once: bool = False) -> None:
        self.received, self._at_once = 0, at_once
        self.is_paused = False  # The user's own code runs, and Ctrl-C is meant for that.
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._at_once:
            raise Interrupted
        if number == signal.SIGINT and (self.received or self.is_paused):
            raise KeyboardInterrupt
        self.received = self.received or number
