"""The writer's `file_writer`, through which other libraries add messages that they made."""

import time
from typing import TYPE_CHECKING, Any

from glassrun.summary import _protos
from glassrun.summary._outbox import EVENT_SIZE

if TYPE_CHECKING:
    from glassrun.summary._event_writer import EventWriter, Step, Time


class FileWriter:
    """Takes TensorBoard's or tensorboardX's protobuf messages, as torch's `FileWriter` does."""

    def __init__(self, writer: "EventWriter") -> None:
        self._writer = writer
        self.get_logdir, self.flush, self.close = writer.get_logdir, writer.flush, writer.close

    def add_summary(
        self, summary: Any, global_step: "Step" = None, walltime: "Time" = None
    ) -> None:
        event = _protos.Event()
        event.summary.MergeFromString(summary.SerializeToString())
        self.add_event(event, global_step, walltime)

    def add_event(self, event: Any, step: "Step" = None, walltime: "Time" = None) -> None:
        writer, rest = self._writer, _protos.Event.FromString(event.SerializeToString())
        number = writer._step("", (rest.step or writer._first_step) if step is None else step)
        rest.ClearField("step")
        rest.ClearField("wall_time")
        content = rest.SerializeToString()
        pending = time.time() if walltime is None else float(walltime), number, b"", content
        writer._outbox.put(writer._file, pending, EVENT_SIZE + len(content))

    def reopen(self) -> None:
        """Does nothing, since a closed writer opens again when it is used."""
