"""What the writer does with any summary: gives it a step, and queues it for the disk."""

import os
import re
import socket
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

from glassrun._util.errors import GlassrunError
from glassrun._util.files import StrPath
from glassrun.summary import _protos
from glassrun.summary._outbox import EVENT_SIZE, EventFile, Outbox, Wastebasket, drain_all_in
from glassrun.summary._step import current_step
from glassrun.summary._values import Call

Step = int | None
Time = float | None
_STEP_LIMIT = 2**63


class EventWriter:
    def __init__(
        self,
        log_dir: StrPath | None = None,
        comment: str = "",
        purge_step: Step = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
        *,
        logdir: StrPath | None = None,
        write_to_disk: bool = True,
    ) -> None:
        default = Path("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}")
        self.log_dir = self.logdir = os.fspath(log_dir or logdir or default)
        if re.match(r"\w\w+://", self.log_dir):
            raise GlassrunError(
                f"Cannot log to {self.log_dir}: it is a URL. Log to a local or mounted folder."
            )
        if re.search(r"[/\\]", filename_suffix):
            raise GlassrunError(f"filename_suffix={filename_suffix!r} must not hold a slash.")
        purge_step = None if purge_step is None else _whole_step(purge_step)
        self._outbox = (Outbox if write_to_disk else Wastebasket)(
            Path(self.log_dir).absolute(), filename_suffix, purge_step, min(flush_secs, 1)
        )
        self._file = self._outbox.file(".")
        self._first_step = purge_step or 0
        self._encoded_tags: dict[str, bytes] = {}
        self._last_steps: dict[str, int] = {}
        self._goes_on = purge_step is None and write_to_disk
        self._earlier: dict[str, dict[str, int]] = {}  # The steps that other writers reached
        self._warned: set[tuple[str, str]] = set()
        self._hparams: dict[str, Any] | None = None
        self._layout: dict[str, dict[str, Any]] = {}

    def get_logdir(self) -> str:
        return self.log_dir

    def _get_file_writer(self) -> "FileWriter":
        """Private in torch, and yet Lightning calls it."""
        return self.file_writer

    @property
    def file_writer(self) -> "FileWriter":
        return FileWriter(self)

    @property
    def all_writers(self) -> dict[str, "FileWriter"]:
        return {self.log_dir: self.file_writer}

    def flush(self) -> None:
        """Return once everything logged so far is on the disk."""
        self._outbox.drain(sync=True)
        self._outbox.raise_error()

    def close(self) -> None:
        """Flush. Anything logged afterwards goes to a new file."""
        self._outbox.drain(sync=True, close=True)
        self._outbox.raise_error()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _step(self, tag: str, step: Any, runs: Iterable[str] = (".",)) -> int:
        """Check a tag and its step, and fill in an omitted one."""
        if type(tag) is not str or tag not in self._encoded_tags:
            if not isinstance(tag, str):
                raise GlassrunError(f"A tag must be a str, found {tag!r:.60}.")
            self._encoded_tags[tag] = tag.encode()
        if step is None and (step := current_step.get()) is None:
            if tag not in self._last_steps:  # Another thread may get there during the reading.
                self._last_steps.setdefault(tag, self._step_after_earlier(tag, runs) - 1)
            step = self._last_steps[tag] + 1
        elif type(step) is not int or not -_STEP_LIMIT <= step < _STEP_LIMIT:
            step = _whole_step(step)
        self._last_steps[tag] = step
        return step  # type: ignore[no-any-return]

    def _step_after_earlier(self, tag: str, runs: Iterable[str]) -> int:
        """Counting from 0 again would read as a restart, and hide what is there."""
        from glassrun.summary._read_events import highest_steps

        steps = [self._first_step]
        for run in runs if self._goes_on else ():
            if run not in self._earlier:
                drain_all_in(self._outbox.folder)
                self._earlier[run] = highest_steps(self._outbox.folder / run)
            steps.append(self._earlier[run].get(tag, -1) + 1)
        return max(steps)

    def _add(
        self,
        tag: str,
        step: Step,
        walltime: Time,
        encoder: Callable[..., Callable[[], float | bytes]],
        *arguments: Any,
        file: EventFile | None = None,
    ) -> None:
        """Encode now, or in the background if a value is still on its way from a GPU."""
        call, outbox = Call(tag, self._warned), self._outbox
        encode = encoder(call, *arguments)
        step = self._step(tag, step)
        head = time.time() if walltime is None else float(walltime), step, self._encoded_tags[tag]

        def encode_on_arrival() -> float | bytes:
            try:
                call.wait()
                return encode()
            except Exception as error:
                outbox.error = error
                return b""

        content = encode_on_arrival if call.transfers else encode()
        size = len(content) if isinstance(content, bytes) else call.size
        outbox.put(file or self._file, (*head, content), EVENT_SIZE + size)

    def _put(self, content: bytes, file: EventFile | None = None) -> None:
        """Queue an event that belongs to no step."""
        event = time.time(), self._first_step, b"", content
        self._outbox.put(file or self._file, event, EVENT_SIZE + len(content))


class FileWriter:
    """Takes TensorBoard's or tensorboardX's protobuf messages, as torch's `FileWriter` does."""

    def __init__(self, writer: EventWriter) -> None:
        self._writer = writer
        self.get_logdir, self.flush, self.close = writer.get_logdir, writer.flush, writer.close

    def add_summary(self, summary: Any, global_step: Step = None, walltime: Time = None) -> None:
        event = _protos.Event()
        event.summary.MergeFromString(summary.SerializeToString())
        self.add_event(event, global_step, walltime)

    def add_event(self, event: Any, step: Step = None, walltime: Time = None) -> None:
        writer, rest = self._writer, _protos.Event.FromString(event.SerializeToString())
        number = writer._step("", (rest.step or writer._first_step) if step is None else step)
        rest.ClearField("step")
        rest.ClearField("wall_time")
        content = rest.SerializeToString()
        pending = time.time() if walltime is None else float(walltime), number, b"", content
        writer._outbox.put(writer._file, pending, EVENT_SIZE + len(content))

    def reopen(self) -> None:
        """Does nothing, since a closed writer opens again when it is used."""


def _whole_step(step: Any) -> int:
    try:
        if -_STEP_LIMIT <= (whole := int(step)) < _STEP_LIMIT:
            return whole
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise GlassrunError(f"A step must be an integer of at most 64 bits, found {step!r:.60}.")
