"""The records of one split, of one problem or of several, opened only when they are read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from glassrun._util.errors import GlassrunError
from glassrun._util.order import Indices
from glassrun.records import Feature, Records


@dataclass(frozen=True)
class Part:
    """One problem's split. `number` is the problem's place in a run that has several."""

    folder: Path
    split: str
    paths: list[str]
    size: int
    number: int | None = None


def opened(parts: Sequence[Part], features: Mapping[str, Feature]) -> Records:
    records = Records([path for part in parts for path in part.paths], features)
    if len(records) != sum(part.size for part in parts):
        for part in parts if parts[1:] else ():
            opened([part], features)
        raise GlassrunError(
            f"The split {parts[0].split!r} in {parts[0].folder} holds {len(records)} examples, and "
            f"datagen left {parts[0].size}. Its files have changed: run datagen again."
        )
    return records


def problem_key(features: Mapping[str, Feature]) -> str:
    return "problem_" if "problem" in features else "problem"


class SplitRecords(Records):
    """In a run of several problems, each example also holds its problem's number.

    Opening reads an index of every record, which a language model never needs.
    """

    def __init__(self, parts: Sequence[Part], features: Mapping[str, Feature]) -> None:
        self._parts, self._ends = parts, np.cumsum([part.size for part in parts])
        self.paths, self.features = [path for part in parts for path in part.paths], dict(features)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_parts" not in vars(self) or "skipped" in vars(self):
            raise AttributeError(name)
        vars(self).update(vars(opened(self._parts, self.features)))
        return getattr(self, name)

    def __len__(self) -> int:
        return int(self._ends[-1])

    def batch(self, indices: ArrayLike) -> dict[str, Any]:
        return super().batch(indices) | problem_column(self, indices)

    def __getitems__(self, indices: ArrayLike) -> list[dict[str, Any]]:
        examples, column = super().__getitems__(indices), problem_column(self, indices).items()
        return [one | {k: v[row] for k, v in column} for row, one in enumerate(examples)]


def by_problem(records: Records) -> dict[str, Records]:
    """Each problem's own records by its name, or nothing unless the run has several."""
    if not isinstance(records, SplitRecords) or records._parts[0].number is None:
        return {}
    return {part.folder.name: SplitRecords([part], records.features) for part in records._parts}


def problem_column(records: Records, indices: ArrayLike) -> dict[str, Indices]:
    """The entry of a batch that holds each row's problem, if the run has several."""
    if not isinstance(records, SplitRecords) or records._parts[0].number is None:
        return {}
    numbers = np.array([part.number for part in records._parts], np.int64)
    places = records._ends.searchsorted(np.asarray(indices, np.int64) % len(records), "right")
    return {problem_key(records.features): numbers[places]}
