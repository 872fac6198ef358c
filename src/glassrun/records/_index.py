"""Where each record of a file lies. Built in one pass, and cached."""

import atexit
import functools
import hashlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from glassrun._util.files import atomic_file
from glassrun.records._column import FRAMING, Array, Ints
from glassrun.records._files import File, is_url
from glassrun.records._stream import Fault, Skipped, Stream
from glassrun.records._survey import Survey, Usage

_FORMAT = 2


@dataclass
class Index:
    offsets: Ints
    sizes: Array  # uint32, with the framing
    checksum: int  # of the checksums that the records end with
    survey: Survey
    skipped: Skipped
    compression: str | None
    plain: File  # what the offsets refer to: the file, or its decompressed copy


def cached_index(file: File) -> Index | None:
    return next(filter(None, (_load(file, stem) for stem in _cache_stems(file))), None)


def cached_checksum(file: File) -> int | None:
    """From the index's first line, so it takes no longer for a larger file."""
    for stem in _cache_stems(file):
        with suppress(OSError, ValueError, KeyError), Path(f"{stem}.index").open("rb") as index:
            if (head := json.loads(index.readline()))["source"] == _source_of(file):
                return int(head["checksum"])
    return None


def _source_of(file: File) -> list[object]:
    return [_FORMAT, file.size, file.version]


def open_index(file: File, skip_bad: bool, record_limit: int, inflated_limit: int | None) -> Index:
    index = cached_index(file)
    # Where the cache holds something to refuse, the scan finds it again and says where.
    if (
        index
        and (skip_bad or not index.skipped.count)
        and int(index.sizes.max(initial=0)) - FRAMING <= record_limit
        and not (index.compression and index.plain.size > (inflated_limit or np.inf))
    ):
        return index
    if inflated_limit is None:
        inflated_limit = max(256 << 20, 200 * file.size)
    return _build(file, skip_bad, record_limit, inflated_limit)


def _cache_stems(file: File) -> Iterator[Path]:
    """Where the cache of a file may be, best first."""
    chosen = os.environ.get("GLASSRUN_CACHE")
    if not chosen and not is_url(file.path):
        yield Path(file.path).parent / ".glassrun" / Path(file.path).name
    user = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    name = hashlib.sha256(os.fsencode(file.key)).hexdigest()[:32]
    yield Path(os.path.expanduser(chosen or f"{user}/glassrun"), "records", name)  # noqa: PTH111


def _writable_stem(file: File) -> Path:
    for stem in _cache_stems(file):
        with suppress(OSError):
            parent = stem.parent.parent
            if parent.exists() and not parent.stat().st_mode & 0o222:
                continue  # The superuser could write here, but was asked not to.
            stem.parent.mkdir(parents=True, exist_ok=True)
            if os.access(stem.parent, os.W_OK) and len(os.fsencode(stem.name)) < 200:
                return stem
    return _temporary_folder() / stem.name


@functools.cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="glassrun-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _build(file: File, skip_bad: bool, record_limit: int, inflated_limit: int) -> Index:
    survey, skipped = Survey(), Skipped()
    stream = Stream(file, record_limit, skipped.add if skip_bad else None)
    offsets, sizes = [np.empty(0, np.int64)], [np.empty(0, np.uint32)]
    stem, copy, checksum = _writable_stem(file), None, 0
    with ExitStack() as stack:
        for run in survey.runs(stream):
            offsets.append(run.offset + run.bounds[:-1])
            sizes.append(np.diff(run.bounds).astype(np.uint32))
            ends = np.frombuffer(run.data, np.uint8)[run.bounds[1:, None] - np.arange(1, 5)]
            checksum = zlib.crc32(ends.tobytes(), checksum)
            if stream.compression:  # Deflate has no random access, so keep a plain copy.
                if run.offset + run.bounds[-1] > inflated_limit:
                    cause = (
                        f"it decompresses past the limit of {inflated_limit:,} bytes. If it is "
                        "meant to, raise max_inflated_bytes, or stream it with read_examples."
                    )
                    raise run.fault(0, cause).error(file.path)
                copy = copy or stack.enter_context(atomic_file(f"{stem}.plain"))
                copy.seek(run.offset)
                copy.write(run.data[: run.bounds[-1]])
        if copy:  # Racing processes replace one another's copies, so all get the same time.
            copy.flush()
            os.utime(copy.name, ns=(file.modified, file.modified))
    plain = File.at(f"{stem}.plain") if copy else file
    places = np.concatenate(offsets), np.concatenate(sizes)
    index = Index(*places, checksum, survey, skipped, stream.compression, plain)
    with suppress(OSError):  # Another process may be saving it; a full disk costs a scan.
        _save(index, file, stem)
    return index


def _save(index: Index, file: File, stem: Path) -> None:
    """A line of JSON, the offsets, the sizes, and a checksum of all three."""
    head = {
        "source": _source_of(file),
        "checksum": index.checksum,
        "survey": index.survey,
        "skipped": index.skipped,
        "compression": index.compression,
        "copy_size": None if index.plain is file else index.plain.size,
    }
    checksum = 0
    # The checksum shows up a torn file, so it needs no sync, which would slow many small shards.
    path = Path(f"{stem}.index")
    path.unlink(missing_ok=True)
    with path.open("xb") as out:
        text = json.dumps(head, default=vars).encode() + b"\n"
        for part in memoryview(text), index.offsets.data, index.sizes.data:
            out.write(part)
            checksum = zlib.crc32(part, checksum)
        out.write(checksum.to_bytes(4))


def _load(file: File, stem: Path) -> Index | None:
    """None unless the cache is whole, and is of this version of the file."""
    try:
        data = Path(f"{stem}.index").read_bytes()
        start = data.index(b"\n") + 1
        head = json.loads(data[:start])
        if head["source"] != _source_of(file):
            return None
        if zlib.crc32(memoryview(data)[:-4]) != int.from_bytes(data[-4:]):
            return None
        plain = file if head["copy_size"] is None else File.at(f"{stem}.plain")
        if head["copy_size"] not in (None, plain.size):
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    count = (len(data) - start - 4) // 12
    survey, skipped = head["survey"], head["skipped"]
    features, lists = (
        {name: Usage(**usage) for name, usage in survey[part].items()}
        for part in ("features", "lists")
    )
    return Index(
        np.frombuffer(data, np.int64, count, start),
        np.frombuffer(data, np.uint32, count, start + 8 * count),
        head["checksum"],
        Survey(features, lists, survey["obstacle"]),
        Skipped(skipped["count"], skipped["first"] and Fault(*skipped["first"])),
        head["compression"],
        plain,
    )
