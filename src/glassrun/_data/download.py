"""Fetches raw data, and reads archives without unpacking them."""

import hashlib
import http.client
import io
import lzma
import re
import sys
import tarfile
import time
import urllib.error
import urllib.request
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, BinaryIO
from urllib.parse import urlsplit

from glassrun._util.errors import GlassrunError, log, option
from glassrun._util.files import StrPath, atomic_file

_PAUSES = (1.0, 3.0, 9.0)
_TIMEOUT = 30.0
_CHUNK = 1 << 16
_TEMPORARY_STATUSES = (408, 429, 500, 502, 503, 504)
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError)


def download(url: str, folder: StrPath, *, checksum: str) -> Path:
    """Fetch `url` into `folder`, unless it is there already, and return the file.

    `checksum` is "md5:HEX" or "sha256:HEX". The file appears in `folder` only once it matches
    the checksum. A transfer that breaks off or does not match is tried up to four times.
    """
    if not re.fullmatch(r"md5:[0-9a-f]{32}|sha256:[0-9a-f]{64}", checksum := checksum.lower()):
        raise GlassrunError(
            f"The checksum {checksum!r} must be 'md5:' and 32 hex digits, or 'sha256:' and 64."
        )
    address = urlsplit(url)
    name = Path(address.path).name
    if address.scheme not in ("http", "https") or name in ("", ".."):
        raise GlassrunError(f"{url!r} is not an http or https address that ends in a file name.")
    path = Path(folder) / name
    if path.exists():
        found = _checksum_of(path, checksum.partition(":")[0])
        if found == checksum:
            return path
        aside = path.rename(f"{path}.{found[-8:]}.rejected")
        log.info(f"{path} has the wrong checksum, and is now {aside.name}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    log.info(f"Downloading {url} to {path}")
    pauses = list(_PAUSES)
    while True:
        try:
            _fetch(url, path, checksum)
            return path
        except (OSError, http.client.HTTPException) as error:
            refused = isinstance(error, urllib.error.HTTPError) and (
                error.code not in _TEMPORARY_STATUSES
            )
            if refused or not pauses:
                raise GlassrunError(
                    f"Could not download {url}: {error}. Fetch the file another way, then put it "
                    f"in {path.parent} or name it with {option('source')}."
                ) from error
            log.info(f"The download failed ({error}). Trying again in {pauses[0]:g} s.")
            time.sleep(pauses.pop(0))


def _checksum_of(path: Path, algorithm: str) -> str:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return f"{algorithm}:{digest.hexdigest()}"


def _fetch(url: str, path: Path, checksum: str) -> None:
    algorithm = checksum.partition(":")[0]
    digest = hashlib.new(algorithm, usedforsecurity=False)
    request = urllib.request.Request(url, headers={"User-Agent": "glassrun"})
    with urllib.request.urlopen(request, timeout=_TIMEOUT) as response, atomic_file(path) as file:
        size = response.length
        for chunk in _with_progress(iter(partial(response.read, _CHUNK), b""), path.name, size):
            digest.update(chunk)
            file.write(chunk)
        if size is not None and file.tell() < size:
            raise OSError(f"the connection closed after {file.tell():,} of {size:,} bytes")
        if (found := f"{algorithm}:{digest.hexdigest()}") != checksum:
            raise OSError(f"expected the checksum {checksum}, and found {found}")


def _with_progress(chunks: Iterator[bytes], name: str, size: int | None) -> Iterator[bytes]:
    """A bar on a terminal; elsewhere a line every five seconds, and one at the end."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    terminal = sys.stderr.isatty()
    columns = (*Progress.get_default_columns(), DownloadColumn())
    total = f" of {size / 1e6:.1f}" if size else ""
    done, reported = 0, time.monotonic()
    with Progress(*columns, console=Console(stderr=True), disable=not terminal) as bar:
        task = bar.add_task("Downloading", total=size)
        for chunk in chunks:
            yield chunk
            done += len(chunk)
            bar.update(task, completed=done)
            if not terminal and (done == size or time.monotonic() > reported + 5):
                log.info(f"{name}: {done / 1e6:.1f}{total} MB")
                reported = time.monotonic()


def read_archive(path: StrPath, *, max_bytes: int = 2 << 30) -> Iterator[tuple[str, BinaryIO]]:
    """Yield the name and content of each file in a tar archive, a zip archive or a folder.

    Names are relative, with forward slashes; read each file before asking for the next. Nothing
    is written to disk and an archive's links are skipped, so it cannot reach outside itself. An
    archive that unpacks to more than `max_bytes` is refused.
    """
    path = Path(path)
    if path.is_dir():
        for member in sorted(filter(Path.is_file, path.rglob("*"))):
            with member.open("rb") as file:
                yield member.relative_to(path).as_posix(), file
        return
    if not path.exists():
        raise GlassrunError(f"{path} does not exist. Name a tar or zip archive, or a folder.")
    total = 0
    try:
        for name, size, open_member in _members(path):
            total += size
            if total > max_bytes:
                raise GlassrunError(
                    f"{path} unpacks to more than the limit of {max_bytes:,} bytes. "
                    "If that is as it should be, unpack it yourself and name the folder."
                )
            if content := open_member():
                # Read here, so that damage is reported as the archive's.
                yield name.removeprefix("./"), io.BytesIO(content.read(size))
    except (*_DAMAGE, RuntimeError) as error:  # zipfile raises the last for a password
        raise GlassrunError(
            f"{path} is damaged or cannot be unpacked ({error}). Fetch it again."
        ) from error


def _members(path: Path) -> Iterator[tuple[str, int, Callable[[], IO[bytes] | None]]]:
    if tarfile.is_tarfile(path):
        with tarfile.open(path) as tar:
            for entry in tar:
                if entry.isfile():
                    yield entry.name, entry.size, partial(tar.extractfile, entry)
            # gzip checks its CRC only at the very end, which lies past tar's padding.
            assert tar.fileobj is not None
            tar.fileobj.read(1 << 20)
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            for item in archive.infolist():
                is_link = item.external_attr >> 28 == 0xA
                if not item.is_dir() and not is_link:
                    yield item.filename, item.file_size, partial(archive.open, item)
    else:
        raise GlassrunError(
            f"{path} is not a tar or zip archive, or its start is damaged. "
            "Name an archive or a folder."
        )
