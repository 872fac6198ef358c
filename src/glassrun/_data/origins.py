"""Where each stored example came from, in the user's own files."""

import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from glassrun._data.remote import MANIFEST
from glassrun._util.files import read_json
from glassrun.records import Records

ORIGINS = "origins.npz"


class Origins(TypedDict):
    """Of one split, as stretches of examples that follow each other in one file."""

    size: int
    files: Sequence[str]  # One for each stretch, or one for all
    unit: NotRequired[str]  # What the numbers count, unless each example is a whole file
    firsts: NotRequired[ArrayLike]  # The number at which each stretch begins in its file
    starts: NotRequired[ArrayLike]  # Its first example. Without these, each is a stretch.
    # An identifier, and the numbers that float32 has rounded
    cells: NotRequired[Mapping[str, NDArray[Any]]]


class Origin(NamedTuple):
    file: str
    unit: str = ""
    number: int = 0
    cells: Mapping[str, Any] = {}
    is_own: bool = True  # False for a record that is known only by its shard

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}" if self.unit else self.file


def named_from(file: Path, source: Path) -> str:
    """Nothing above the source is kept, since a report that shows it may be passed on."""
    is_within = source.is_dir() and file.is_relative_to(source)
    return (
        f"{source.resolve().name}/{file.relative_to(source).as_posix()}" if is_within else file.name
    )


def write_origins(folder: Path, splits: Mapping[str, Origins]) -> None:
    arrays: dict[str, Any] = {}
    for split, origins in splits.items():
        cells = origins.get("cells", {})
        own = {name: origins.get(name) for name in ("files", "firsts", "starts")}
        own |= {"names": [origins.get("unit", ""), *cells]}
        own |= {f"cells {place}": one for place, one in enumerate(cells.values())}
        arrays |= {f"{split} {name}": _plain(one) for name, one in own.items() if one is not None}
    if arrays:
        np.savez(folder / ORIGINS, **arrays)


def _plain(values: Any) -> NDArray[Any]:
    is_text = len(values) and isinstance(values[0], str)
    return np.array([*map(os.fsencode, values)] if is_text else values)


class Finder:
    """It reads each data folder's origins once."""

    def __init__(self) -> None:
        self._shards = functools.cache(_origins_of_shard)

    def origin(self, path: str, record: int) -> Origin:
        arrays, before = self._shards(path)
        if not arrays:
            return Origin(path, "record", record, is_own=False)
        index, files = before + record, arrays["files"]
        stretch = (
            int(arrays["starts"].searchsorted(index, "right")) - 1 if "starts" in arrays else index
        )
        file = os.fsdecode(files[min(stretch, len(files) - 1)])
        unit, *names = map(os.fsdecode, arrays["names"])
        if not unit:
            return Origin(file)
        further = index - arrays["starts"][stretch] if "starts" in arrays else 0
        values = (arrays[f"cells {place}"][index].item() for place in range(len(names)))
        cells = (os.fsdecode(one) if isinstance(one, bytes) else one for one in values)
        number = int(arrays["firsts"][stretch] + further)
        return Origin(file, unit, number, dict(zip(names, cells, strict=True)))


def _origins_of_shard(path: str) -> tuple[dict[str, NDArray[Any]], int]:
    """Those of its split, and the number of examples in the shards before it."""
    shard = Path(path)
    if not shard.with_name(ORIGINS).is_file():
        return {}, 0
    for split, names in read_json(shard.with_name(MANIFEST))["files"].items():
        if shard.name in names:
            earlier = itertools.takewhile(shard.name.__ne__, names)
            before = sum(len(Records(shard.with_name(name), {})) for name in earlier)
            with np.load(shard.with_name(ORIGINS)) as stored:
                own = (name for name in stored if name.startswith(f"{split} "))
                return {name.removeprefix(f"{split} "): stored[name] for name in own}, before
    return {}, 0
