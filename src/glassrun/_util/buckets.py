"""A folder behind an fsspec URL, and its copy in the local cache."""

import hashlib
import json
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from glassrun._util.errors import GlassrunError
from glassrun._util.files import TEMPORARY_SUFFIX, cache_folder, read_json, write_json
from glassrun._util.locks import ProcessLock, holding
from glassrun._util.redaction import redacted
from glassrun._util.withheld import needed, remember

_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "created")


class Bucket:
    """Files by their names within the folder. Any trouble with the service is an OSError."""

    def __init__(self, url: str) -> None:
        self.url: str = remember(needed(url.rstrip("/")))

    @contextmanager
    def _service(self) -> Iterator[tuple[Any, str]]:
        """Asked for anew each time: fsspec keeps one for each process, which makes forks safe."""
        import fsspec

        try:
            system, root = fsspec.core.url_to_fs(self.url)
        except (ImportError, ValueError) as error:
            raise GlassrunError(
                f"Cannot open {self.url}: {error}. The 'remote' extra has the back ends for s3:// "
                'and gs://. In your clone of glassrun, run: pip install ".[remote]"'
            ) from error
        try:
            system.invalidate_cache()
            yield system, root
        except FileNotFoundError:
            raise
        except Exception as error:  # Each back end has errors of its own.
            raise OSError(f"Cannot reach {self.url}: {error}") from error

    def versions(self) -> dict[str, str]:
        """For each file that is not hidden, text that changes when it does."""
        with suppress(FileNotFoundError), self._service() as (system, root):
            found = system.find(root, detail=True).items()
            names = ((path.removeprefix(f"{root}/"), entry) for path, entry in found)
            return {
                name: str([entry["size"], *(entry[k] for k in _VERSION_KEYS if k in entry)][:2])
                for name, entry in names
                if entry["type"] == "file" and not re.search(r"(^|/)([./]|$)|\\", name)
            }
        return {}

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError), self._service() as (system, root):
            return bytes(system.cat_file(f"{root}/{name}"))
        return None

    def write(self, name: str, content: bytes) -> None:
        with self._placing(name) as (system, path):
            system.pipe_file(path, content)

    def upload(self, name: str, file: Path) -> None:
        with self._placing(name) as (system, path):
            system.put_file(str(file), path)

    def download(self, name: str, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        temporary = file.with_name(f".{file.name}{TEMPORARY_SUFFIX}")
        with self._service() as (system, root):
            system.get_file(f"{root}/{name}", str(temporary))
        temporary.replace(file)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError), self._service() as (system, root):
            system.rm_file(f"{root}/{name}")

    @contextmanager
    def _placing(self, name: str) -> Iterator[tuple[Any, str]]:
        """An object store shows a file only once it is whole. Others need folders and a rename."""
        try:
            with self._service() as (system, root):
                path = PurePosixPath(root, name)
                if system.async_impl:
                    yield system, str(path)
                    return
                system.makedirs(str(path.parent), exist_ok=True)
                yield system, (temporary := str(path.with_name(f".{path.name}{TEMPORARY_SUFFIX}")))
                system.mv(temporary, str(path))
        except FileNotFoundError as error:
            raise OSError(f"Cannot write to {self.url}: {error}") from error


class Copy:
    """The folder's local copy. It remembers each file as it was when the two last agreed."""

    def __init__(self, url: str, purpose: str) -> None:
        self.bucket = Bucket(url)
        digest = hashlib.sha256(self.bucket.url.encode()).hexdigest()[:16]
        self.home = cache_folder() / purpose / digest
        self.path = self.home / re.sub(r"[^\w-]", "_", redacted(self.bucket.url).rpartition("/")[2])
        self.agreed: dict[str, Any] = {}

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Other threads and processes on this machine wait meanwhile."""
        self.home.mkdir(parents=True, exist_ok=True)
        memory = self.home / ".agreed.json"
        with holding(ProcessLock(self.home / ".lock")):
            self.agreed = read_json(memory) if memory.exists() and self.path.exists() else {}
            before = json.dumps(self.agreed)
            try:
                yield
            finally:
                if json.dumps(self.agreed) != before or not self.agreed:
                    write_json(memory, self.agreed)

    def pull(self, wanted: Callable[[str], bool] = bool) -> list[str]:
        """Bring in the bucket's changes, but over none made here. Returns their names."""
        versions = {name: one for name, one in self.bucket.versions().items() if wanted(name)}
        changed = []
        for name in sorted(versions.keys() | self.agreed.keys()):
            version, stamp = self.agreed.get(name, ("", None))
            if name in self.agreed and stamp != self._stamp(name):
                continue
            if name not in versions:
                (self.path / name).unlink(missing_ok=True)
                changed.append(name)
                del self.agreed[name]
                continue
            if version is not None and version != versions[name]:
                try:
                    self.bucket.download(name, self.path / name)
                except FileNotFoundError:
                    continue
                changed.append(name)
            self.agreed[name] = versions[name], self._stamp(name)
        return changed

    def unsent(self) -> dict[str, Any]:
        """The files that are new or changed here, each with what `note_sent` takes."""
        # Unlike `rglob`, this passes over a folder that is deleted meanwhile.
        files = (Path(folder, name) for folder, _, names in os.walk(self.path) for name in names)
        names = (file.relative_to(self.path).as_posix() for file in files)
        stamps = {name: self._stamp(name) for name in sorted(names) if "/." not in f"/{name}"}
        return {k: v for k, v in stamps.items() if v and v != self.agreed.get(k, (0, 0))[1]}

    def removed(self) -> list[str]:
        return [name for name in self.agreed if not (self.path / name).exists()]

    def note_sent(self, name: str, stamp: Any) -> None:
        self.agreed[name] = None, stamp  # The next listing gives its version.

    def _stamp(self, name: str) -> list[int] | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            status = (self.path / name).stat()
            return None if stat.S_ISDIR(status.st_mode) else [status.st_size, status.st_mtime_ns]
        return None
