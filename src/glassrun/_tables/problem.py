"""The problem `table`."""

import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from glassrun._datasets.columns import (
    MAX_CATEGORIES,
    MAX_CLASSES,
    MISSING,
    OwnColumns,
    Tally,
    class_positions,
    examples,
    first_few,
    joined,
)
from glassrun._datasets.kinds import Batch
from glassrun._datasets.rounding import watch_rounding
from glassrun._datasets.splits import visible
from glassrun._tables.table import Table
from glassrun._util.errors import GlassrunError, GlassrunWarning, log, warn
from glassrun.records import Feature

_TEXT, _NUMBER, _EXACT = Feature("string"), Feature("float32"), Feature("float64")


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
        with warnings.catch_warnings(action="ignore", category=GlassrunWarning):  # read again below
            train = Table(paths["train"], decimal=self.decimal)
        label, names = self._choose("column", train.columns)
        categorical = self._named("column", self.categorical, train.columns)
        self._tables = {
            split: Table(path, decimal=self.decimal, label=label) for split, path in paths.items()
        }
        if not (columns := self._tables["train"].columns):
            raise GlassrunError(f"{paths['train']} has no rows of data with a {label!r}.")

        def feature_of(name: str) -> Feature:
            return _NUMBER if columns[name].numeric and name not in categorical else _TEXT

        names = [n for n in names if n in columns and columns[n].numbers + columns[n].texts]
        inputs = {name: feature_of(name) for name in names}
        for name in (n for n in names if inputs[n] is _NUMBER and not self.inputs):
            if re.fullmatch(r"(.*[\W_])?id", name, re.IGNORECASE):
                log.info(f"{name!r} is an input. If it only tells rows apart, --ignore it.")
        self._label: dict[str, Feature] = {}
        if label:  # Classes such as 20240101 need more digits than float32 has.
            self._label[label] = _TEXT if feature_of(label) is _TEXT else _EXACT
        labels = self._count_rows()
        if label and self._label[label] is _EXACT and self._merges(label, joined(labels)):
            self._label[label] = _TEXT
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

    def _count_rows(self) -> dict[str, Tally]:
        """Find the size of each table, and tally its labels."""
        tallies = {split: Tally(MAX_CLASSES) for split in self._tables}
        self._sizes = dict.fromkeys(self._tables, 0)
        for split, table in self._tables.items():
            if not table.columns:
                continue
            counted = self._label or {next(iter(table.columns)): _TEXT}
            dropped = 0
            for batch in table.batches(counted):
                (values,) = batch.values()
                tallies[split].add(values[values == values])
                self._sizes[split] += int(np.sum(values == values))
                dropped += int(np.sum(values != values))
            if dropped := dropped + table.unlabelled:
                warn(f"{table.path}: left out the rows that have no label ({dropped:,}).")
        if self._label:
            self._leave_out_withheld(tallies, self._tables)
        return tallies

    def _merges(self, label: str, numbers: Tally) -> bool:
        """Whether reading the label as a number makes one class of two, as of 3.1 and 3.10."""
        if numbers.overflowed or not numbers.counts or not self._numbers_are_classes(numbers):
            return False
        spellings = {
            re.sub(r"\.0*$|,0{0,2}$", "", text)
            for table in self._tables.values()
            for batch in table.batches({label: _TEXT})
            for text in set(batch[label])
            if text.lower() not in MISSING
        }
        if merges := len(spellings) > len(numbers.counts):
            warn(
                f"{label!r} writes one number in several ways, which are kept as separate classes: "
                f"{first_few(sorted(spellings))}. Write it one way, "
                f"or pass --categorical {label!r}."
            )
        return merges

    def _batches(self, split: str, features: Mapping[str, Feature]) -> Iterator[Batch]:
        def labelled(batch: Batch) -> Batch:
            for label in self._label:
                batch = {n: values[batch[label] == batch[label]] for n, values in batch.items()}
            return batch

        origin = self._origin(split)
        batches = self._tables[origin].batches({**features, **self._label})
        return self._select(split, map(labelled, batches), self._sizes[origin])

    def generate(self, split: str) -> Iterator[dict[str, Any]]:
        exact = {name: _EXACT if one is _NUMBER else one for name, one in self._inputs.items()}
        batches = self._batches(split, exact)
        if classes := self._class_values:
            batches = (
                b | {n: class_positions(b[n], classes) for n in self._label} for b in batches
            )
        return examples(watch_rounding(batches) if split == "train" else batches)
