"""The problem `table`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from glassrun._base.errors import warn
from glassrun._data.kinds import Batch
from glassrun._data.sources.base import (
    MAX_CATEGORIES,
    MAX_CLASSES,
    OwnColumns,
    Tally,
    class_positions,
    examples,
    visible,
)
from glassrun._data.sources.table import Table
from glassrun.records import Feature

_TEXT, _NUMBER = Feature("string"), Feature("float32")


@dataclass(kw_only=True)
class TableProblem(OwnColumns):
    """Your own CSV, TSV, JSON Lines or Parquet table.

    Columns of text become categories, as do the columns of numbers named in `categorical`.
    `decimal` settles whether 1,234 has a decimal mark, where the file does not show it.
    """

    categorical: tuple[str, ...] = ()
    decimal: Literal[".", ","] | None = None

    def prepare(self, assets: Path) -> None:
        source = Path(self.source)
        paths = self._split_paths(visible(source) if source.is_dir() else ())
        train = Table(paths["train"], decimal=self.decimal)
        label, names = self._choose("column", train.columns)
        categorical = self._named("column", self.categorical, train.columns)
        self._tables = {
            split: Table(path, decimal=self.decimal, label=label) for split, path in paths.items()
        }
        columns = self._tables["train"].columns

        def feature_of(name: str) -> Feature:
            return _NUMBER if columns[name].numeric and name not in categorical else _TEXT

        names = [n for n in names if n in columns and columns[n].numbers + columns[n].texts]
        inputs = {name: feature_of(name) for name in names}
        self._label: dict[str, Feature] = {}
        if label:  # Classes such as 20240101 need more digits than float32 has.
            self._label[label] = _TEXT if feature_of(label) is _TEXT else Feature("float64")
        labels = self._count_rows()
        self._class_values = self._classes(label, labels) if label else None

        tallies = {name: Tally(MAX_CATEGORIES) for name in inputs if inputs[name] is _TEXT}
        for batch in self._batches("train", dict.fromkeys(tallies, _TEXT)) if tallies else ():
            for name, tally in tallies.items():
                tally.add(batch[name])
        categories = self._categories(tallies, categorical)
        self._inputs = {n: one for n, one in inputs.items() if one is _NUMBER or n in categories}
        stored = Feature("int64") if self._class_values else _NUMBER
        self._set_kind(self._inputs, label, stored, self._class_values, categories=categories)

    def _count_rows(self) -> Tally:
        """Find the size of each table, and tally the labels of all."""
        labels, self._sizes = Tally(MAX_CLASSES), dict.fromkeys(self._tables, 0)
        for split, table in self._tables.items():
            counted = self._label or {next(iter(table.columns)): _TEXT}
            dropped = 0
            for batch in table.batches(counted):
                (values,) = batch.values()
                labels.add(values[values == values])
                self._sizes[split] += int(np.sum(values == values))
                dropped += int(np.sum(values != values))
            if dropped := dropped + table.unlabelled:
                warn(f"{table.path}: left out the rows that have no label ({dropped:,}).")
        return labels

    def _batches(self, split: str, features: Mapping[str, Feature]) -> Iterator[Batch]:
        def labelled(batch: Batch) -> Batch:
            for label in self._label:
                batch = {n: values[batch[label] == batch[label]] for n, values in batch.items()}
            return batch

        origin = self._origin(split)
        batches = self._tables[origin].batches({**features, **self._label})
        return self._select(split, map(labelled, batches), self._sizes[origin])

    def generate(self, split: str) -> Iterator[dict[str, Any]]:
        for batch in self._batches(split, self._inputs):
            if self._class_values:
                batch |= {n: class_positions(batch[n], self._class_values) for n in self._label}
            yield from examples([batch])
