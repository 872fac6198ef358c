"""Refuses writes that went round the overlay: those of Python by audit, others by Landlock."""

import ctypes
import os
import stat
import struct
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from glassrun._recording.harmless.files import WRITE_FLAGS, open_file
from glassrun._recording.harmless.native import is_in_memory
from glassrun._recording.harmless.overlay import Overlay, absolute
from glassrun._recording.harmless.redirecting import real_files
from glassrun._util.errors import GlassrunError


class Refused(GlassrunError, PermissionError):
    """A library that can do without something expects an `OSError` when it is denied it."""


def nearest_caller(between: Collection[str]) -> str:
    """The name of the nearest calling module outside this package and those `between`."""
    frame: Any = sys._getframe(1)
    while frame:
        name = str(frame.f_globals.get("__name__"))
        if not name.startswith(__package__) and name.partition(".")[0] not in between:
            return name
        frame = frame.f_back
    return ""


# For each audit event, the positions of each path that it changes and of that path's `dir_fd`.
_CHANGES: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "os.chflags": [(0, None)],
    "os.chmod": [(0, 2)],
    "os.chown": [(0, 3)],
    "os.link": [(0, 2), (1, 3)],
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.removexattr": [(0, None)],
    "os.rename": [(0, 2), (1, 3)],
    "os.rmdir": [(0, 1)],
    "os.setxattr": [(0, None)],
    "os.symlink": [(1, 2)],
    "os.truncate": [(0, None)],
    "os.utime": [(0, 3)],
    "sqlite3.connect": [(0, None)],
}
_FOLLOWING_LINKS = ("open", "os.chmod", "os.truncate", "sqlite3.connect")
WRITE_EVENTS = tuple(_CHANGES)


def refuse_write(overlay: Overlay, event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        if isinstance(arguments[0], int) or not arguments[2] & WRITE_FLAGS:
            return
        # Python announces the script's name for the file before it calls our opener.
        if sys._getframe(2).f_code is open_file.__code__:
            return
    elif event == "sqlite3.connect":
        if is_in_memory(name := os.fsdecode(arguments[0])):
            return
        if name.startswith("file:"):
            arguments = (unquote(name.removeprefix("file:").partition("?")[0]),)
    for position, folder in _CHANGES[event]:
        dir_fd = None if folder is None or arguments[folder] < 0 else arguments[folder]
        path = absolute(arguments[position], dir_fd)
        if path.startswith(("/dev/fd/", "/proc/")):
            continue
        with real_files():
            if event in _FOLLOWING_LINKS:
                real = os.path.realpath(path)
            else:
                parent, _, last = path.rpartition("/")
                real = f"{os.path.realpath(parent or '/')}/{last}"
            is_device = False
            with suppress(OSError):
                kind = stat.S_IFMT(os.stat(real).st_mode)  # noqa: PTH116
                is_device = event == "open" and kind in (stat.S_IFCHR, stat.S_IFIFO)
        if not is_device and not overlay.is_free(real):
            raise Refused(
                f"The script would change {real} in a way that glassrun cannot hold back "
                f"({event}). A question never changes your files, so this was refused."
            )


_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_NO_NEW_PRIVILEGES = 38
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14


def landlock_version() -> int:
    """0 where the kernel has none that is of use: the first forbids renaming between folders."""
    if sys.platform != "linux":
        return 0
    version = _call(_CREATE_RULESET, None, 0, 1)
    return version if version >= 2 else 0


def restrict_writes(allowed: Iterable[str]) -> None:
    """From now on this thread, and whatever it starts, can write only below these paths."""
    on_files = _WRITE_FILE | (_TRUNCATE if landlock_version() >= 3 else 0)
    on_folders = on_files | _REMOVE_AND_MAKE | _REFER
    ruleset = _call(_CREATE_RULESET, struct.pack("Q", on_folders), 8, 0)
    for path in allowed:
        with suppress(OSError):
            descriptor = os.open(path, os.O_PATH)
            rights = on_folders if stat.S_ISDIR(os.fstat(descriptor).st_mode) else on_files
            _call(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, descriptor), 0)
            os.close(descriptor)
    ctypes.CDLL(None).prctl(*map(ctypes.c_long, (_NO_NEW_PRIVILEGES, 1, 0, 0, 0)))
    _call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _call(*arguments: int | bytes | None) -> int:
    values = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    return int(ctypes.CDLL(None).syscall(*values))
