"""A data directory in a bucket, which is made and read through a local copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from glassrun._util.buckets import Bucket, Copy
from glassrun._util.errors import warn
from glassrun._util.files import StrPath, url_in

MANIFEST = "dataset.json"


def local_data_dir(data_dir: StrPath, problem: str) -> Path:
    """A local folder that holds the problem's data, if `data_dir` does."""
    if not (url := url_in(data_dir)):
        return Path(data_dir)
    copy = _copy_of(url, problem)
    with copy.opened():
        try:
            for name in copy.removed():
                del copy.agreed[name]
            copy.pull()
        except OSError as error:
            if MANIFEST not in copy.agreed:
                raise
            warn(f"{error}. The copy in {copy.path} is used.")
    return copy.home


def problems_in(data_dir: StrPath) -> list[str]:
    """The names of those that have finished data there."""
    if url := url_in(data_dir):
        manifests = [Path(name) for name in Bucket(url).versions() if name.count("/") == 1]
    else:
        manifests = [*Path(data_dir).glob(f"[!.]*/{MANIFEST}")]
    return sorted(path.parent.name for path in manifests if path.name == MANIFEST)


@contextmanager
def sent_afterwards(data_dir: StrPath, problem: str) -> Iterator[Path]:
    """A local data directory for the block to write in."""
    yield local_data_dir(data_dir, problem).absolute()
    if not (url := url_in(data_dir)):
        return
    copy = _copy_of(url, problem)
    with copy.opened():
        if copy.unsent():
            # Data without its manifest is unfinished, so that goes first and comes back last.
            copy.bucket.remove(MANIFEST)
            copy.agreed.pop(MANIFEST, None)
            for name, stamp in sorted(copy.unsent().items(), key=lambda item: item[0] == MANIFEST):
                copy.bucket.upload(name, copy.path / name)
                copy.note_sent(name, stamp)
            for name in copy.removed():
                copy.bucket.remove(name)
                del copy.agreed[name]


def _copy_of(url: str, problem: str) -> Copy:
    copy = Copy(f"{url.rstrip('/')}/{problem}", "data")
    copy.path = copy.home / problem
    return copy
