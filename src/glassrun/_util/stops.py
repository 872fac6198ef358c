"""Acts when running code reaches a line, as a debugger's breakpoint does."""

import pdb
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any


def when_reached(
    concerns: Callable[[FrameType], bool],
    is_there: Callable[[FrameType], bool],
    action: Callable[[FrameType], object],
) -> Callable[[], None]:
    """Once, before the line runs. Only frames that it `concerns` are slowed. Gives its undoing."""
    earlier = sys.gettrace()

    def cancel() -> None:
        if sys.gettrace() is trace:
            sys.settrace(earlier)

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        if sys.gettrace() is not trace or not concerns(frame):
            return None
        if event != "line" or not is_there(frame):
            return trace
        cancel()
        frame.f_trace = None
        action(frame)
        return frame.f_trace

    for frame, _ in traceback.walk_stack(None):
        if concerns(frame):
            frame.f_trace = trace
    sys.settrace(trace)
    return cancel


def debug(frame: FrameType) -> None:
    """Open the debugger at the line that a traced frame is about to run."""
    debugger = pdb.Pdb()
    debugger.set_trace(frame)
    debugger.trace_dispatch(frame, "line", None)
