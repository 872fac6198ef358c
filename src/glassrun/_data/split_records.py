"""The records of one split, of one problem or of several, opened only when they are read."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from glassrun._util.errors import GlassrunError
from glassrun._util.order import Indices
from glassrun.records import Feature, Records
from glassrun.records._files import File
from glassrun.records._index import cached_checksum


@dataclass(frozen=True)
class Part:
    """One problem's split."""

    folder: Path
    split: str
    paths: list[str]
    size: int
    number: int | None = None  # The problem's place in a run that has several
    title: str = ""  # Its name, where results must tell it from the others


def opened(parts: Sequence[Part], features: Mapping[str, Feature]) -> Records:
    records = Records([path for part in parts for path in part.paths], features)
    if len(records) != sum(part.size for part in parts):
        if len(parts) > 1:
            for part in parts:  # Alone, the one that has changed raises under its own name.
                opened([part], features)
        raise GlassrunError(
            f"The split {parts[0].split!r} in {parts[0].folder} holds {len(records)} examples, and "
            f"datagen left {parts[0].size}. Its files have changed: run datagen again."
        )
    return records


def problem_key(features: Mapping[str, Feature]) -> str:
    return "problem_" if "problem" in features else "problem"


class SplitRecords(Records):
    """Records that know their size and features without opening their files.

    Opening reads an index of every record, which a language model never needs. In a run of
    several problems, each example also holds its problem's number.
    """

    def __init__(self, parts: Sequence[Part], features: Mapping[str, Feature]) -> None:
        self.parts = parts
        self.ends = np.cumsum([part.size for part in parts])
        self.paths = [path for part in parts for path in part.paths]
        self.features = dict(features)
        self.skipped = 0

    @cached_property
    def _opened(self) -> Records:
        return opened(self.parts, self.features)

    @cached_property
    def checksum(self) -> int:  # type: ignore[override]
        each = [cached_checksum(File.at(path)) for path in self.paths]
        return self._opened.checksum if None in each else zlib.crc32(np.array(each, "<u4").data)

    def __len__(self) -> int:
        return int(self.ends[-1])

    def __getitems__(self, indices: ArrayLike) -> list[dict[str, Any]]:
        examples, column = self._opened.__getitems__(indices), problem_column(self, indices).items()
        return [one | {k: v[row] for k, v in column} for row, one in enumerate(examples)]

    def batch(self, indices: ArrayLike) -> dict[str, Any]:
        return self._opened.batch(indices) | problem_column(self, indices)

    def read_ahead(self, indices: ArrayLike) -> None:
        self._opened.read_ahead(indices)

    def raw(self, index: int) -> bytes:
        return self._opened.raw(index)

    def lengths(self, name: str) -> Indices:
        return self._opened.lengths(name)

    def locate(self, index: int) -> tuple[str, int]:
        return self._opened.locate(index)

    def _sweep(self, most: int) -> Iterator[Indices]:
        return self._opened._sweep(most)


def by_problem(records: Records) -> dict[str, Records]:
    """Each problem's own records by its title, which is empty if there are no others to show."""
    if not isinstance(records, SplitRecords):
        return {"": records}
    return {part.title: SplitRecords([part], records.features) for part in records.parts}


def problem_column(records: Records, indices: ArrayLike) -> dict[str, Indices]:
    """The entry of a batch that holds each row's problem, if the run has several."""
    if not isinstance(records, SplitRecords) or records.parts[0].number is None:
        return {}
    numbers = np.array([part.number for part in records.parts], np.int64)
    places = records.ends.searchsorted(np.asarray(indices, np.int64) % len(records), "right")
    return {problem_key(records.features): numbers[places]}
