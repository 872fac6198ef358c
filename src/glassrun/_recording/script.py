"""A script that can be paused anywhere and taken up again, and whose output can be hidden."""

import os
import sys
from bdb import BdbQuit
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from traceback import format_exception
from typing import Literal

from greenlet import greenlet

from glassrun._recording.running import run_as_main, without_own_frames
from glassrun._util.errors import GlassrunError

Voice = Literal["hidden", "aside", "shown"]  # Aside, it all goes to standard error.


class Script:
    """It runs in this thread, since a device's and PyTorch's settings belong to the thread."""

    def __init__(self, words: Sequence[str], voice: Voice) -> None:
        self.words, self.voice = list(words), voice
        self.name = words[words[0] == "-m"]
        self.error: BaseException | None = None  # What it ended with
        self._greenlet, self._caller = greenlet(self._run), greenlet.getcurrent()
        out, errors, nowhere = os.dup(1), os.dup(2), os.open(os.devnull, os.O_WRONLY)
        self._streams = {"hidden": (nowhere, nowhere), "aside": (errors, errors)}
        self._streams |= {"shown": (out, errors), "paused": (nowhere, errors)}
        self._its_stderr = sys.stderr

    @property
    def has_ended(self) -> bool:
        return self._greenlet.dead

    @property
    def is_running(self) -> bool:
        """Whether it is the script that asks, and not a tool or another thread."""
        return greenlet.getcurrent() is self._greenlet

    def go_on(self) -> None:
        """Until it pauses or ends."""
        self._caller = greenlet.getcurrent()
        with self.speaking(self.voice):
            self._greenlet.switch()

    def pause(self) -> None:
        self._caller.switch()

    def ending(self, when: str, hint: str = "") -> GlassrunError:
        """The error for a script that has ended too soon."""
        if isinstance(error := self.error, GlassrunError):
            return error
        if isinstance(error, KeyboardInterrupt):
            raise error
        if error is None or isinstance(error, SystemExit | BdbQuit):
            status = f", with the status {error.code!r}" if isinstance(error, SystemExit) else ""
            return GlassrunError(f"{self.name} ended {when}{status}. {hint}".strip())
        lines = format_exception(type(error), error, without_own_frames(error.__traceback__))
        return GlassrunError(f"{self.name} failed {when}.\n{''.join(lines).rstrip()}")

    def speak(self, voice: Voice) -> None:
        """From now on, if it is running."""
        if (self.voice, voice) == ("aside", "hidden") and "tqdm" in sys.modules:
            os.write(2, b"\n")  # Its bar may have left a line open.
        self.voice = voice
        if self.is_running:
            self._redirect(voice)

    @contextmanager
    def speaking(self, voice: Voice) -> Iterator[None]:
        """In between, a progress bar's thread is not heard, and the tools have standard error."""
        self._redirect(voice)
        sys.stderr = self._its_stderr
        try:
            yield
        finally:
            self._redirect("paused")
            self._its_stderr, sys.stderr = sys.stderr, sys.__stderr__

    def _redirect(self, voice: str) -> None:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()  # type: ignore[union-attr]
        for number, target in enumerate(self._streams[voice], 1):
            os.dup2(target, number)

    def _run(self) -> None:
        try:
            run_as_main(self.words)
        except BaseException as error:
            is_success = isinstance(error, SystemExit) and not error.code
            self.error = None if is_success else error
