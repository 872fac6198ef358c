"""What a file's features look like over all its records, and the schema that follows."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from glassrun.records._column import (
    BYTES,
    KIND_NAMES,
    Array,
    Column,
    MalformedError,
    cell_rows,
    list_name,
)
from glassrun.records._feature import Feature
from glassrun.records._kernel import kernel
from glassrun.records._sequential import NOT_AN_EXAMPLE
from glassrun.records._stream import Run, Stream

MAX_FEATURES = 20_000
_RUN_BYTES_A_FEATURE, _LONGEST_RUN = 8 << 10, 64 << 20
Range = list[float]  # [least, greatest], or empty
Place = tuple[int, int, int]  # shard, record, byte offset


def _range_of(values: Array) -> Range:
    if not len(values):
        return []
    least, greatest = np.fmin.reduce(values).item(), np.fmax.reduce(values).item()
    return [] if least != least else [least, greatest]


def _widen(first: Range, second: Range) -> Range:
    return [min(first + second), max(first + second)] if first or second else []


@dataclass(frozen=True)
class Usage:
    """How one name is used."""

    records: int
    kinds: dict[str, Place]  # where each kind first holds a value
    empty_kind: str  # in case none ever does
    counts: Range  # of the values in a record, or in a step
    steps: Range  # empty unless it is a feature list
    values: Range  # of the numbers, or of the sizes of the bytes

    @classmethod
    def of(cls, column: Column, run: Run) -> "Usage":
        kinds, values = {}, []  # type: ignore[var-annotated]
        for kind in range(BYTES, len(KIND_NAMES)):
            if len(column.values[kind]):
                cell = np.argmax((column.kinds == kind) & (column.counts > 0))
                kinds[KIND_NAMES[kind]] = (0, *run.fault(cell_rows(column)[cell], "")[:2])
                values = _widen(values, _range_of(column.values[kind]))
        empty_kind = KIND_NAMES[column.kinds.max(initial=BYTES)]
        steps = [] if column.steps is None else _range_of(column.steps)
        return cls(len(column.rows), kinds, empty_kind, _range_of(column.counts), steps, values)

    def merge(self, later: "Usage") -> "Usage":
        return Usage(
            self.records + later.records,
            later.kinds | self.kinds,
            max(self.empty_kind, later.empty_kind),
            _widen(self.counts, later.counts),
            _widen(self.steps, later.steps),
            _widen(self.values, later.values),
        )

    def feature(self, records: int) -> Feature:
        """A feature that reads every one of `records` records."""
        dtype = next(iter(self.kinds), self.empty_kind)
        least, greatest = map(int, self.counts or (1, 1))
        fixed = least == greatest > 0 and (bool(self.steps) or self.records == records)
        shape = (None,) if not fixed else () if least == 1 else (least,)
        if self.steps:
            return Feature(dtype, (None, *shape), encoding="sequence")
        return Feature(dtype, shape)


@dataclass
class Survey:
    features: dict[str, Usage] = field(default_factory=dict)
    lists: dict[str, Usage] = field(default_factory=dict)
    obstacle: tuple[Place, str] | None = None  # why no schema can be inferred

    def runs(self, stream: Stream) -> Iterator[Run]:
        """Survey each run and pass it on.

        A run costs the same for each feature however few records it has, so runs grow with the
        number of features. Otherwise the time would grow with its square.
        """
        for run in stream:
            self._add_run(run)
            features = len(self.features) + len(self.lists)
            stream.run_bytes = min(features * _RUN_BYTES_A_FEATURE, _LONGEST_RUN)
            yield run

    def _add_run(self, run: Run) -> None:
        if self.obstacle:
            return
        try:
            found = kernel.parse(run.data, run.bounds)
        except MalformedError as error:
            self.obstacle = (0, *run.fault(error.args[0], "")[:2]), NOT_AN_EXAMPLE
            return
        if max(sum(map(len, found)), len(self.features) + len(self.lists)) > MAX_FEATURES:
            cause = f"more than {MAX_FEATURES:,} feature names. Pass `features` to choose some."
            self.obstacle = (0, run.record, run.offset), cause
            return
        features, lists = ({name: Usage.of(each[name], run) for name in each} for each in found)
        self.add(Survey(features, lists), 0)

    def add(self, later: "Survey", shard: int) -> None:
        if later.obstacle and not self.obstacle:
            (_, record, offset), cause = later.obstacle
            self.obstacle = (shard, record, offset), cause
        for mine, theirs in ((self.features, later.features), (self.lists, later.lists)):
            for name, usage in theirs.items():
                if name not in mine or usage.kinds.keys() - mine[name].kinds.keys():
                    kinds = {kind: (shard, *place[1:]) for kind, place in usage.kinds.items()}
                    usage = replace(usage, kinds=kinds)
                mine[name] = mine[name].merge(usage) if name in mine else usage

    def usages(self) -> dict[str, Usage]:
        lists = {list_name(name, self.features): usage for name, usage in self.lists.items()}
        return dict(sorted((self.features | lists).items()))
