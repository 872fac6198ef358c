"""A copy-on-write view of the file system, which every process of the script shares.

`upper` mirrors the root, and holds whatever the script has written. `whiteouts` mirrors it too: a
file there says that the real path, with all below it, is gone. Nothing is kept in memory.
"""

# Paths are strings, and calls go to `posix`, because `os` and `pathlib` lead back here.
import errno
import os
import shutil
import stat
import sys
import threading
from _io import FileIO
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

if sys.platform != "win32":
    import fcntl
    import posix

_KERNEL_FOLDERS = ("/proc", "/sys", "/dev/fd")
_MOST_LINKS = 40


class Place(NamedTuple):
    path: str
    """As the script knows it, absolute and with no links."""
    real: str
    """Where to read it."""
    mode: int
    """Its `st_mode`, or 0 if it does not exist."""
    is_free: bool
    """Writes there really happen."""
    shows_lower: bool
    """No whiteout covers it."""


class Overlay:
    def __init__(self, scratch: str, free: Collection[str]) -> None:
        self._scratch, self._free = scratch, {scratch, *free}
        self._upper, self._whiteouts = f"{scratch}/upper", f"{scratch}/whiteouts"

    def create(self, hidden: Collection[str]) -> None:
        posix.mkdir(self._upper)
        posix.mkdir(self._whiteouts)
        for path in sorted(hidden):
            place = self.find(path, follow=False)
            if place.mode and not place.is_free:
                self._white_out(place)

    def is_free(self, real: str) -> bool:
        return any(f"{real}/".startswith(f"{root}/") for root in (*self._free, *_KERNEL_FOLDERS))

    def as_known(self, real: str) -> str:
        """The script's name for a real path."""
        if f"{real}/".startswith(f"{self._upper}/"):
            return real.removeprefix(self._upper) or "/"
        return real

    def find(self, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> Place:
        """Walk a path or a descriptor as the kernel would, but through both layers."""
        name = absolute(path, dir_fd)
        follow = follow or name.endswith(("/", "/."))
        for _ in range(_MOST_LINKS + name.count("..")):
            found = self._walk(name, follow)
            if isinstance(found, Place):
                return found
            name = found
        raise failure(errno.ELOOP, path)

    def _walk(self, name: str, follow: bool) -> Place | str:
        """The place, or another name to walk in its stead."""
        parts = [part for part in name.split("/") if part not in ("", ".")]
        path, real, mode = "", "/", stat.S_IFDIR
        is_free, in_upper, in_whiteouts, shows_lower = False, True, True, True
        for count, part in enumerate(parts, 1):
            parent, path = path, f"{path}/{part}"
            if part == "..":
                if not stat.S_ISDIR(mode):
                    raise failure(errno.ENOTDIR if mode else errno.ENOENT, name)
                return "/".join([parent.rpartition("/")[0], *parts[count:]]) or "/"
            if path == self._upper:
                return "/".join(["", *parts[count:]]) or "/"
            if path in _KERNEL_FOLDERS:
                path = "/".join([path, *parts[count:]])
                return Place(path, path, _mode(path), True, True)
            if path in self._free:
                is_free, in_upper, in_whiteouts, shows_lower = True, False, False, True
            if in_whiteouts:
                marker = _mode(self._whiteouts + path)
                in_whiteouts, shows_lower = stat.S_ISDIR(marker), not stat.S_ISREG(marker)
            mode = _mode(self._upper + path) if in_upper else 0
            in_upper = bool(mode)
            if in_upper or not shows_lower:
                real = self._upper + path
            else:
                real, mode = path, _mode(path)
            if stat.S_ISLNK(mode) and (follow or count < len(parts)):
                target = posix.readlink(real)
                start = target if target.startswith("/") else f"{parent}/{target}"
                return "/".join([start, *parts[count:]])
        return Place(path or "/", real, mode, is_free, shows_lower)

    def for_writing(self, place: Place, *, keep: bool = True) -> str:
        """Where to change or create it. `keep` is false if its contents are about to be dropped."""
        is_device = place.mode and stat.S_IFMT(place.mode) not in _COPIED_KINDS
        if place.is_free or is_device:
            return place.real
        upper = self._upper + place.path
        if place.mode and place.real == upper:
            return upper
        parent = self.find(place.path.rpartition("/")[0] or "/")
        if stat.S_ISDIR(parent.mode) and parent.path != "/":
            self.for_writing(parent)
        if place.mode:
            # Another process may be copying it too, and may already have written to its copy.
            with suppress(FileExistsError):
                self._copy(place.real, upper, keep=keep)
        return upper

    def whole(self, place: Place) -> str:
        """One real path that holds all of it, for code that cannot see through the layers."""
        real = self.for_writing(place)
        if stat.S_ISDIR(place.mode) and place.shows_lower and not place.is_free:
            for entry in self.entries(place):
                self.whole(self.find(f"{place.path}/{entry.name}", follow=False))
        return real

    def for_reading(self, place: Place) -> str:
        """As `whole`, but a folder that the script has left alone is not copied."""
        is_changed = place.real != place.path or _mode(self._whiteouts + place.path)
        return self.whole(place) if stat.S_ISDIR(place.mode) and is_changed else place.real

    def for_entering(self, place: Place) -> str:
        is_real = place.shows_lower and stat.S_ISDIR(_mode(place.path))
        return place.path if is_real else place.real

    def entries(self, place: Place) -> list[os.DirEntry[str]]:
        """The real ones keep their order, on which a script's data may depend."""
        if place.is_free or not stat.S_ISDIR(place.mode):
            return list(posix.scandir(place.real))
        found = {}
        if place.shows_lower and stat.S_ISDIR(_mode(place.path)):
            found = {entry.name: entry for entry in posix.scandir(place.path)}
            for marker in _entries_if_any(self._whiteouts + place.path):
                if marker.is_file():
                    found.pop(marker.name, None)
        found |= {entry.name: entry for entry in _entries_if_any(self._upper + place.path)}
        return list(found.values())

    def remove(self, place: Place, *, is_folder: bool) -> None:
        if not place.mode:
            raise failure(errno.ENOENT, place.path)
        if stat.S_ISDIR(place.mode) != is_folder:
            raise failure(errno.ENOTDIR if is_folder else errno.EISDIR, place.path)
        if is_folder and self.entries(place):
            raise failure(errno.ENOTEMPTY, place.path)
        self._white_out(place)
        if place.is_free or place.real != place.path:
            _delete(place.real)

    def rename(self, source: Place, target: Place) -> None:
        if not source.mode:
            raise failure(errno.ENOENT, source.path)
        if source.path == target.path:
            return
        is_folder = stat.S_ISDIR(source.mode)
        if target.mode and stat.S_ISDIR(target.mode) != is_folder:
            raise failure(errno.ENOTDIR if is_folder else errno.EISDIR, target.path)
        if stat.S_ISDIR(target.mode) and self.entries(target):
            raise failure(errno.ENOTEMPTY, target.path)
        old, new = self.whole(source), self.for_writing(target._replace(mode=0))
        try:
            posix.rename(old, new)
        except OSError as error:
            # The scratch folder may be on another device than a cache beside the script's files.
            if error.errno != errno.EXDEV or is_folder:
                raise
            with suppress(FileNotFoundError):
                posix.unlink(new)
            _copy_file(old, new, keep=True)
            posix.unlink(old)
        self._white_out(source)
        self._white_out(target)

    def _white_out(self, place: Place) -> None:
        if place.is_free or not place.shows_lower or not _mode(place.path):
            return
        marker = self._whiteouts
        for part in place.path.split("/")[1:]:
            with suppress(FileExistsError):
                posix.mkdir(marker)
            marker += f"/{part}"
        if stat.S_ISDIR(_mode(marker)):
            _delete(marker)
        FileIO(marker, "w").close()

    def _copy(self, real: str, upper: str, *, keep: bool) -> None:
        status = posix.lstat(real)
        if stat.S_ISLNK(status.st_mode):
            posix.symlink(posix.readlink(real), upper)
        elif stat.S_ISDIR(status.st_mode):
            posix.mkdir(upper, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
            posix.utime(upper, ns=(status.st_atime_ns, status.st_mtime_ns))
        else:
            partial = f"{self._scratch}/copy-{os.getpid()}-{threading.get_ident()}"
            _copy_file(real, partial, keep=keep)
            try:
                posix.link(partial, upper)
            finally:
                posix.unlink(partial)


_COPIED_KINDS = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


def absolute(path: Any, dir_fd: int | None = None) -> str:
    if isinstance(path, int):
        return _path_of_descriptor(path)
    name = os.fsdecode(path)
    if not name:
        raise failure(errno.ENOENT, path)
    if name.startswith("/"):
        return name
    return f"{posix.getcwd() if dir_fd is None else _path_of_descriptor(dir_fd)}/{name}"


def failure(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), path)


def _path_of_descriptor(descriptor: int) -> str:
    if posix.fstat(descriptor).st_nlink:
        if sys.platform == "darwin":
            with suppress(OSError):
                found = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024))
                return os.fsdecode(found.rstrip(b"\0"))
        elif (path := posix.readlink(f"/proc/self/fd/{descriptor}")).startswith("/"):
            return path
    return f"/dev/fd/{descriptor}"


def _mode(real: str) -> int:
    try:
        return posix.lstat(real).st_mode
    except OSError:
        return 0


def _entries_if_any(real: str) -> list[os.DirEntry[str]]:
    try:
        return list(posix.scandir(real))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _copy_file(old: str, new: str, *, keep: bool) -> None:
    status = posix.stat(old)
    with FileIO(new, "w") as target:
        if keep:
            with FileIO(old) as source:
                shutil.copyfileobj(source, target, 1 << 20)
    posix.chmod(new, stat.S_IMODE(status.st_mode))
    posix.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))


def _delete(real: str) -> None:
    if stat.S_ISDIR(_mode(real)):
        for name in posix.listdir(real):
            _delete(f"{real}/{name}")
        posix.rmdir(real)
    else:
        posix.unlink(real)
