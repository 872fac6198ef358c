"""The frames of a running script, and their variables."""

import ctypes
import inspect
import sys
import traceback
from types import FrameType
from typing import Any

_NOT_THE_SCRIPTS = frozenset({"torch", "glassrun", *sys.stdlib_module_names})


def module_of(frame: FrameType) -> str:
    """The name under which it was imported, even if it runs as `__main__`."""
    return str(getattr(frame.f_globals.get("__spec__"), "name", frame.f_globals.get("__name__")))


def name_of(frame: FrameType) -> str:
    """It stays the same when lines are added to the script."""
    return f"{module_of(frame)}:{frame.f_code.co_name}"


def is_scripts(frame: FrameType) -> bool:
    """The script's own, or a framework's that runs its loop."""
    is_foreign = module_of(frame).partition(".")[0] in _NOT_THE_SCRIPTS
    return not (is_foreign or frame.f_code.co_filename.startswith("<"))


def script_frames() -> list[FrameType]:
    """Those on the stack, the outermost first."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if is_scripts(frame):
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def is_running(package: str) -> bool:
    """Whether a module whose name begins so is on the stack."""
    return any(module_of(frame).startswith(package) for frame, _ in traceback.walk_stack(None))


def is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def variables_of(frame: FrameType, *, is_traced: bool = False) -> dict[str, Any]:
    """A copy. A trace function's frame must keep its table, which Python writes back."""
    table = frame.f_locals
    variables = dict(table)
    # Before Python 3.13 the table is a second home, which would keep old tensors alive.
    is_spare = type(table) is dict and is_function(frame) and not is_traced
    if is_spare and not {"locals", "vars", "exec"} & {*frame.f_code.co_names}:
        table.clear()
    return variables


def set_variable(frame: FrameType, name: str, value: Any) -> None:
    (table := frame.f_locals)[name] = value
    if type(table) is dict and is_function(frame):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
