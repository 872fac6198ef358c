"""What both readers share: finding runs, choosing tags, and dropping what a restart superseded."""

import mmap
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from glassrun._util.errors import GlassrunError, warn
from glassrun._util.files import StrPath
from glassrun.summary._outbox import FORKED_SUFFIX
from glassrun.summary._plain import START
from glassrun.summary._values import Array

Tags = str | Iterable[str] | None


def find_runs(path: StrPath) -> dict[str, list[Path]]:
    """Each run's event files, in the order that TensorBoard loads them."""
    root = Path(path)
    if root.is_file():
        return {".": [root]}
    if not root.is_dir():
        raise GlassrunError(f"{root} does not exist. Give a log directory or an event file.")
    runs, visited = {}, set()
    for folder, children, names in os.walk(root, followlinks=True):
        visited.add(Path(folder).resolve())
        children[:] = sorted(
            name for name in children if Path(folder, name).resolve() not in visited
        )
        if files := sorted(filter(is_event_file, names)):
            runs[Path(folder).relative_to(root).as_posix()] = [Path(folder, name) for name in files]
    return runs


def is_event_file(name: str) -> bool:
    return "tfevents" in name and not name.endswith((".profile-empty", ".sagemaker-uploaded"))


def tag_filter(tags: Tags) -> Callable[[str], bool]:
    """Tags match whole, with `*` standing for any text."""
    if tags is None:
        return lambda tag: True
    patterns = [
        re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL)
        for pattern in ([tags] if isinstance(tags, str) else tags)
    ]
    return cache(lambda tag: any(pattern.fullmatch(tag) for pattern in patterns))


@contextmanager
def mapped(path: Path) -> Iterator[Any]:
    """The bytes that the file has now. Those that are skipped, such as pixels, are never read."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size == 0:
            yield b""
        else:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as buffer:
                yield buffer


def report_damage(path: Path, offset: int, fatal: bool) -> None:
    if fatal and offset == 0:
        warn(f"{path} is not an event file, and is skipped.")
    else:
        lost = "The rest of the file" if fatal else "That record"
        warn(f"{path} is damaged at byte {offset}. {lost} is skipped.")


def survivors(files: list[tuple[Path, Array]], tag_count: int) -> list[Array]:
    """For each file's rows, a mask of those that no later session logged again.

    A START event supersedes every tag from its step on. A new file supersedes each tag that it
    holds, from that tag's lowest step on, which covers restarts that wrote no START.
    """
    horizon = np.full(tag_count + 1, np.iinfo(np.int64).max)
    masks: list[Array] = []
    for number, (path, rows) in reversed(list(enumerate(files))):
        tags, steps = rows["tag"], rows["step"]
        keep, end = np.zeros(len(rows), bool), len(rows)
        for start in [*np.flatnonzero(rows["kind"] == START)[::-1], -1]:
            session = slice(start + 1, end)
            keep[session] = steps[session] <= horizon[tags[session]]
            if start >= 0:
                horizon, end = np.minimum(horizon, steps[start] - 1), start
        if number and not path.name.endswith(FORKED_SUFFIX):
            np.minimum.at(horizon, tags, steps - 1)
        masks.insert(0, keep)
    return masks
