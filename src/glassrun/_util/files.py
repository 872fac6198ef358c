"""Files that are whole or absent, whenever the process dies."""

import errno
import json
import os
import re
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from glassrun._util.errors import GlassrunError

StrPath = str | os.PathLike[str]
TEMPORARY_SUFFIX = ".partial"


class DamagedFileError(GlassrunError):
    """A file that glassrun wrote no longer holds what it did."""


def url_in(path: StrPath) -> str | None:
    """The URL that `path` is, even if pathlib has since dropped one of its slashes."""
    found = re.fullmatch(r"([A-Za-z][\w+-]+):/{1,3}(.*)", os.fspath(path), re.DOTALL)
    return found and f"{found[1]}://{'/' * (found[1] == 'file')}{found[2]}"


def cache_folder() -> Path:
    user = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    return Path(os.environ.get("GLASSRUN_CACHE") or Path(user, "glassrun")).expanduser().absolute()


def local_path(path: StrPath) -> Path:
    """Refuse a URL, which would otherwise become a folder named `s3:`."""
    if url := url_in(os.fspath(path).removeprefix(f"{Path.cwd()}{os.sep}")):
        raise GlassrunError(f"{url} is a URL, and a local path is needed there.")
    return Path(path)


def way_to(path: Path, start: Path) -> str:
    """A relative path, where there is one."""
    path, start = path.resolve(), start.resolve()
    return Path(os.path.relpath(path, start) if path.drive == start.drive else path).as_posix()


def make_folder(path: Path) -> None:
    local_path(path)
    if path.is_file():
        raise GlassrunError(f"{path} is a file, and a folder is needed there. Choose another path.")
    path.mkdir(parents=True, exist_ok=True)


def sync_file(descriptor: int) -> None:
    if sys.platform == "darwin":  # There fsync leaves the bytes in the drive's cache.
        import fcntl

        with suppress(OSError):  # Network file systems lack it.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_directory(path: Path) -> None:
    """Make a rename in `path` durable. Windows cannot open a directory, and needs no sync."""
    if sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync_file(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some FUSE mounts cannot.
                raise
        finally:
            os.close(descriptor)


@contextmanager
def atomic_file(path: StrPath) -> Iterator[BinaryIO]:
    """Write under a temporary name, and become `path` only if the block succeeds."""
    path = local_path(path)
    writer = f"{os.getpid()}-{threading.get_native_id()}"
    temporary = path.with_name(f".{path.name}.{writer}{TEMPORARY_SUFFIX}")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            sync_file(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_directory(path.parent)


def half_written_in(folder: Path) -> list[Path]:
    """What `atomic_file`, or a lease, left when its process was killed."""
    files = filter(Path.is_file, folder.glob(f".*{TEMPORARY_SUFFIX}"))
    return [file for file in files if re.fullmatch(r"\..+\.(\d+-|lease\.)\d+", file.stem)]


@contextmanager
def output_file(path: StrPath) -> Iterator[BinaryIO]:
    """A file that the user has named, which is replaced only if the block succeeds.

    A link stays a link, and the file keeps its permissions. A pipe or a device is written at once.
    """
    if is_stream(path := local_path(path)):
        with path.open("ab") as stream:
            yield stream
        return
    if path.is_dir():
        raise GlassrunError(f"{path} is a folder. Name the file to write.")
    make_folder((target := path.resolve()).parent)
    with atomic_file(target) as file:
        with suppress(FileNotFoundError):
            old = target.stat()
            if sys.platform != "win32":
                for owner in ((-1, old.st_gid), (old.st_uid, -1)):
                    with suppress(OSError):  # Few may give a file away.
                        os.fchown(file.fileno(), *owner)
            shutil.copymode(target, file.name)
        yield file


def is_stream(path: Path) -> bool:
    """A pipe, a device, or an open descriptor such as /dev/stdout, wherever that leads."""
    if not path.is_file():
        return path.exists() and not path.is_dir()
    while not re.fullmatch(r"/dev/fd|/proc/.+/fd", str(path.parent.resolve())):
        if not path.is_symlink():
            return False
        path = path.parent / path.readlink()
    return True


def write_json(path: Path, value: Any) -> None:
    with atomic_file(path) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


def read_json(path: Path, remedy: str = "") -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise damaged(path, f"it is not valid JSON ({error})", remedy) from error
    if not isinstance(value, dict):
        raise damaged(path, "it does not hold a JSON object", remedy)
    return value


def damaged(path: Path, how: str, remedy: str = "") -> DamagedFileError:
    return DamagedFileError(f"{path} is damaged: {how}. {remedy}".rstrip())


def check_format(path: Path, found: object, newest: int) -> None:
    if not isinstance(found, int):
        raise GlassrunError(f"{path} was not written by glassrun: it has no format number.")
    if found > newest:
        raise GlassrunError(
            f"{path} has format {found}, and this glassrun reads formats up to {newest}. "
            "Upgrade glassrun to open it."
        )


def link_or_copy(source: str, target: str) -> None:
    try:
        Path(target).hardlink_to(source)
    except OSError:  # Another file system, or one without links.
        shutil.copyfile(source, target)
