"""Leads `open` and `os` through the overlay. `pathlib`, `shutil` and `glob` are built on those."""

import builtins
import errno
import functools
import glob
import io
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from glassrun._recording.harmless import overlay as overlay_module
from glassrun._recording.harmless.overlay import Overlay, failure
from glassrun._recording.harmless.redirecting import Around, Redirects

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND


def redirect_files(overlay: Overlay, redirects: Redirects) -> None:
    calls = _Calls(overlay)
    readers: dict[str, Around] = {
        **dict.fromkeys(["stat", "access", "statvfs", "pathconf", "getxattr"], calls.read),
        **dict.fromkeys(["lstat", "readlink"], functools.partial(calls.read, follow=False)),
        "getcwd": calls.getcwd,
        "getcwdb": calls.getcwd,
        "listxattr": calls.read,
        "listdir": calls.listdir,
        "scandir": calls.scandir,
        "chdir": calls.chdir,
    }
    writers: dict[str, Around] = {
        **dict.fromkeys(["chmod", "chown", "utime", "truncate", "chflags"], calls.change),
        **dict.fromkeys(["setxattr", "removexattr"], calls.change),
        **dict.fromkeys(["lchmod", "lchown"], functools.partial(calls.change, follow=False)),
        **dict.fromkeys(["mkdir", "mkfifo", "mknod"], calls.create),
        **dict.fromkeys(["remove", "unlink", "rmdir"], calls.remove),
        **dict.fromkeys(["rename", "replace"], calls.rename),
        "fchmod": lambda _, fd, mode: os.chmod(fd, mode),  # noqa: PTH101
        "fchown": lambda _, fd, uid, gid: os.chown(fd, uid, gid),
        "symlink": calls.symlink,
        "link": calls.link,
        "open": calls.open,
    }
    pairs = [
        redirects.add(os, name, around, writes=name in writers)
        for name, around in (readers | writers).items()
        if hasattr(os, name)
    ]
    # `shutil` looks functions up in these before it passes them an option.
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        able.update([stand_in for original, stand_in in pairs if original in able])
    pairs.append(redirects.add(builtins, "open", open_file, writes=True))
    redirects.add(os.path, "realpath", calls.realpath, writes=False)
    redirects.add(io, "FileIO", open_file, writes=True)
    raw = (sys.modules["posix"], sys.modules["_io"], overlay_module)
    redirects.rebind(pairs, [module for module in list(sys.modules.values()) if module not in raw])
    _rebind_in_classes(pairs)


def _rebind_in_classes(pairs: list[tuple[Any, Any]]) -> None:
    """These two modules keep functions of `os` as default arguments and as static methods."""
    stand_ins = {id(original): stand_in for original, stand_in in pairs}
    for owner in [*vars(tempfile).values(), *vars(glob).values()]:
        for name, member in list(vars(owner).items()) if isinstance(owner, type) else ():
            if isinstance(member, staticmethod) and id(member.__func__) in stand_ins:
                setattr(owner, name, stand_ins[id(member.__func__)])
            elif defaults := getattr(member, "__defaults__", None):
                member.__defaults__ = tuple(stand_ins.get(id(each), each) for each in defaults)


def open_file(original: Any, /, *arguments: Any, **options: Any) -> Any:
    """With an opener, the file keeps the name that the script gave it."""
    position = 3 if isinstance(original, type) else 7
    opener = arguments[position] if len(arguments) > position else options.get("opener")
    options["opener"] = opener or functools.partial(os.open, mode=0o666)
    return original(*arguments[:position], **options)


@contextmanager
def _naming(path: Any, other: Any = None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.filename = path if isinstance(path, int) else os.fspath(path)
        if other is not None:
            error.filename2 = os.fspath(other)
        raise


class _Calls:
    """Each takes the original function, and then that function's own arguments."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay, self._find = overlay, overlay.find

    def read(
        self, original: Any, path: Any = ".", *rest: Any, follow: bool = True, **options: Any
    ) -> Any:
        if isinstance(path, int) or not os.fspath(path):
            return original(path, *rest, **options)
        follow = options.get("follow_symlinks", follow)
        with _naming(path):
            place = self._find(path, options.pop("dir_fd", None), follow=follow)
            return original(_like(path, place.real), *rest, **options)

    def realpath(self, original: Any, filename: Any, **options: Any) -> Any:
        """In one walk, not one for each part of the path. `inspect` asks it of every module."""
        with suppress(OSError):
            if not options and isinstance(filename, str):
                place = self._find(filename)
                if not place.is_free:
                    return place.path
        return original(filename, **options)

    def change(
        self, original: Any, path: Any, *rest: Any, follow: bool = True, **options: Any
    ) -> None:
        follow = options.get("follow_symlinks", follow)
        with _naming(path):
            place = self._find(path, options.pop("dir_fd", None), follow=follow)
            real = self._overlay.for_writing(place)
            original(path if isinstance(path, int) and place.is_free else real, *rest, **options)

    def create(self, original: Any, path: Any, *rest: Any, **options: Any) -> None:
        with _naming(path):
            original(self._new(path, options.pop("dir_fd", None)), *rest, **options)

    def open(
        self, original: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> Any:
        with _naming(path):
            if flags & os.O_CREAT and flags & os.O_EXCL:
                return original(self._new(path, dir_fd), flags, mode)
            place = self._find(path, dir_fd, follow=not flags & os.O_NOFOLLOW)
            if not flags & WRITE_FLAGS:
                return original(place.real, flags, mode)
            real = self._overlay.for_writing(place, keep=not flags & os.O_TRUNC)
            return original(real, flags, mode)

    def remove(self, original: Any, path: Any, *, dir_fd: int | None = None) -> None:
        with _naming(path):
            place = self._find(path, dir_fd, follow=False)
            self._overlay.remove(place, is_folder=original.__name__ == "rmdir")

    def rename(
        self,
        _: Any,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
    ) -> None:
        with _naming(src, dst):
            source = self._find(src, src_dir_fd, follow=False)
            self._overlay.rename(source, self._find(dst, dst_dir_fd, follow=False))

    def symlink(self, original: Any, src: Any, dst: Any, *rest: Any, **options: Any) -> None:
        with _naming(src, dst):
            original(src, self._new(dst, options.pop("dir_fd", None)), *rest, **options)

    def link(self, original: Any, src: Any, dst: Any, **options: Any) -> None:
        with _naming(src, dst):
            follow = options.get("follow_symlinks", True)
            source = self._find(src, options.pop("src_dir_fd", None), follow=follow)
            new = self._new(dst, options.pop("dst_dir_fd", None))
            original(self._overlay.for_writing(source), new, **options)

    def listdir(self, _: Any, path: Any = None) -> list[Any]:
        return [_like(path, entry.name) for entry in self._entries(path)]

    def scandir(self, _: Any, path: Any = None) -> "_Listing":
        folder = "" if isinstance(path, int) else os.fsdecode("." if path is None else path)
        dir_fd = path if isinstance(path, int) else None
        return _Listing([_Entry(entry, folder, dir_fd, path) for entry in self._entries(path)])

    def chdir(self, original: Any, path: Any) -> None:
        with _naming(path):
            original(self._overlay.for_entering(self._find(path)))

    def getcwd(self, original: Any) -> Any:
        real = original()
        return _like(real, self._overlay.as_known(os.fsdecode(real)))

    def _entries(self, path: Any) -> list[os.DirEntry[str]]:
        path = "." if path is None else path
        with _naming(path):
            return self._overlay.entries(self._find(path))

    def _new(self, path: Any, dir_fd: int | None) -> str:
        place = self._find(path, dir_fd, follow=False)
        if place.mode:
            raise failure(errno.EEXIST, path)
        return self._overlay.for_writing(place)


def _like(given: Any, name: str) -> Any:
    is_bytes = isinstance(os.fspath(given) if isinstance(given, os.PathLike) else given, bytes)
    return os.fsencode(name) if is_bytes else name


class _Entry:
    """An `os.DirEntry` under the name that the script knows."""

    def __init__(self, real: os.DirEntry[str], folder: str, dir_fd: int | None, given: Any) -> None:
        self._real, self._dir_fd = real, dir_fd
        self.name = _like(given, real.name)
        self.path = _like(given, os.path.join(folder, real.name))  # noqa: PTH118

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, dir_fd=self._dir_fd, follow_symlinks=follow_symlinks)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        if follow_symlinks and self._real.is_symlink():
            return os.path.isdir(overlay_module.absolute(self.path, self._dir_fd))  # noqa: PTH112
        return self._real.is_dir(follow_symlinks=False)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        if follow_symlinks and self._real.is_symlink():
            return os.path.isfile(overlay_module.absolute(self.path, self._dir_fd))  # noqa: PTH113
        return self._real.is_file(follow_symlinks=False)


class _Listing:
    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
