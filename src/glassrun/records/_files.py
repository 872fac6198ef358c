"""Finding the files that a source names, here or behind an fsspec URL."""

import glob
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, BinaryIO, cast

from glassrun._util.errors import GlassrunError
from glassrun._util.files import StrPath

Source = StrPath | Iterable[StrPath]
Options = Mapping[str, Any] | None

# What other tools leave beside their shards.
_SIDE_SUFFIXES = {".json", ".txt", ".md", ".csv", ".pbtxt", ".yaml", ".idx", ".index", ".tfindex"}
_SIDE_NAMES = {"license", "readme", "thumbs.db", "desktop.ini", "_success"}


def is_url(path: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]+(://|::)", path) is not None


def filesystem(url: str, options: Options) -> tuple[Any, str]:
    """Ask anew for each use: fsspec keeps one for each process, which makes forks safe."""
    import fsspec

    options = dict(options or {})
    if url.startswith("s3://"):  # With the default of 10, most of a batch's requests would queue.
        given = fsspec.config.conf.get("s3", {}) | options
        options["config_kwargs"] = {"max_pool_connections": 128, **given.get("config_kwargs", {})}
    try:
        system, name = fsspec.core.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise GlassrunError(
            f"Cannot open {url}: {error}. The 'remote' extra has the back ends for s3:// and "
            'gs://. In your clone of glassrun, run: pip install ".[remote]"'
        ) from error
    return system, name


@dataclass(frozen=True)
class File:
    path: str  # absolute, or a URL
    size: int
    version: str  # changes when the contents do
    modified: int = 0  # in nanoseconds, if it is local
    options: Options = field(default=None, compare=False, repr=False)

    @classmethod
    def at(cls, path: str, options: Options = None) -> "File":
        if is_url(path):
            system, name = filesystem(path, options)
            # A listing and a request for one object describe it apart, and `ukey` hashes it all.
            entry = system.info(name)
            mark = entry.get("generation") or entry.get("ETag") or entry.get("etag")
            return cls(path, entry["size"], str(mark or system.ukey(name)), options=options)
        status = Path(path).stat()
        version = f"{status.st_mtime_ns}-{status.st_ctime_ns}"
        return cls(path, status.st_size, version, status.st_mtime_ns)

    @property
    def key(self) -> str:
        """The same however a URL is spelt, as with gs:// and gcs://."""
        if not is_url(self.path) or "::" in self.path:
            return self.path
        system, name = filesystem(self.path, self.options)
        return str(system.unstrip_protocol(name))

    def open(self) -> BinaryIO:
        if is_url(self.path):
            system, name = filesystem(self.path, self.options)
            return cast(BinaryIO, system.open(name, "rb", cache_type="none"))
        return Path(self.path).open("rb")


def find_files(source: Source, options: Options = None) -> list[File]:
    """A list keeps its order; the files of a folder or a pattern are sorted by name."""
    patterns = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not patterns:
        raise GlassrunError("The list of TFRecord files is empty.")
    return [File.at(path, options) for each in patterns for path in _expand(str(each), options)]


def _expand(pattern: str, options: Options) -> list[str]:
    if is_url(pattern):
        system, name = filesystem(pattern, options)
        system.invalidate_cache()
        is_file, is_folder, as_path = system.isfile, system.isdir, system.unstrip_protocol

        def match(wildcards: str) -> list[str]:
            found = system.glob(wildcards, detail=True)
            return [path for path, entry in found.items() if entry["type"] == "file"]
    else:
        name = os.path.expanduser(pattern)  # noqa: PTH111
        is_file, is_folder, as_path = os.path.isfile, os.path.isdir, os.path.abspath

        def match(wildcards: str) -> list[str]:
            return list(filter(is_file, glob.glob(wildcards, recursive=True)))  # noqa: PTH207

    if is_file(name):
        return [pattern if is_url(pattern) else as_path(name)]
    if is_folder(name):
        found = [path for path in match(f"{glob.escape(name)}/*") if not _is_side_file(path)]
        if not found:
            raise GlassrunError(
                f"The folder {pattern} holds no TFRecord files. "
                f"For those in its subfolders, give a pattern such as '{pattern}/**/*.tfrecord*'."
            )
    elif sharded := re.fullmatch(r"(.*)@(\d{1,6})(\.[\w.]+)?", name):
        stem, count, suffix = sharded[1], int(sharded[2]), sharded[3] or ""
        found = [f"{stem}-{shard:05}-of-{count:05}{suffix}" for shard in range(count)]
        present = {PurePath(path).name for path in match(f"{glob.escape(stem)}-*")}
        if absent := [path for path in found if PurePath(path).name not in present]:
            raise GlassrunError(
                f"{pattern} lacks {len(absent)} of its {count} shards, first {absent[0]}."
            )
    else:
        found = [path for path in match(name) if not PurePath(path).name.startswith(".")]
    if not found:
        raise GlassrunError(f"No file matches {pattern}. Check the path.")
    return sorted(map(as_path, found))


def _is_side_file(path: str) -> bool:
    name = PurePath(path.lower())
    return name.name[0] == "." or name.suffix in _SIDE_SUFFIXES or name.name in _SIDE_NAMES
