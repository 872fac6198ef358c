"""Shows how training is going: a bar on a terminal, plain lines anywhere else."""

import logging
import sys
import time
from datetime import timedelta
from typing import Self, SupportsFloat

from glassrun._util.errors import log

_SECONDS_BETWEEN_LINES = 10.0
_SECONDS_BETWEEN_FRAMES = 0.2


class Progress:
    def __init__(
        self, first: int, steps: int | None, seconds: float | None = None, doing: str = ""
    ) -> None:
        """It ends at the step `steps`, or after `seconds` from now."""
        self.first, self.steps, self.doing = first, steps, doing and f"{doing}: "
        self._deadline = None if seconds is None else time.monotonic() + seconds
        self._bar = None
        self._silent = not log.isEnabledFor(logging.INFO)
        if sys.stderr.isatty() and not self._silent:
            # Importing it draws from `random`, which a watched script would notice.
            from rich import console, progress

            self._bar = progress.Progress(
                progress.BarColumn(20),
                progress.TextColumn("{task.description}"),
                console=console.Console(stderr=True),
                auto_refresh=False,
                redirect_stdout=sys.stdout.isatty(),
            )
            self._task = self._bar.add_task("starting", total=self.steps, completed=first)
        self._since = time.monotonic()
        self._next, self._shown = 0.0, first

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar:
            self._bar.stop()

    def show(self, number: int, loss: SupportsFloat | None = None, *, last: bool = False) -> None:
        now = time.monotonic()
        if (now < self._next and not last) or number == self._shown or self._silent:
            return
        if not self._next and not last:  # The first step's warming up would spoil the rate.
            self.first, self._since, self._next = number, now, now + _SECONDS_BETWEEN_FRAMES
            return
        self._next = now + (_SECONDS_BETWEEN_FRAMES if self._bar else _SECONDS_BETWEEN_LINES)
        self._shown = number
        rate = max(1, number - self.first) / max(now - self._since, 1e-6)
        limits = [(self.steps - number) / rate] if self.steps else []
        if self._deadline is not None:
            limits.append(self._deadline - now)
        text = f"{self.doing}step {number}{f'/{self.steps}' if self.steps else ''}"
        text += "" if loss is None else f"  loss {float(loss):.4g}"
        text += f"  {rate:.{0 if rate > 99 else 2}f} steps/s"
        if limits and not last:
            text += f"  {timedelta(seconds=round(max(0, min(limits))))} left"
        if self._bar:
            self._bar.update(self._task, completed=number, description=text, refresh=True)
        else:
            print(text, file=sys.stderr, flush=True)
