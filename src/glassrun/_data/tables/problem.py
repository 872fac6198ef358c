"""The problem `table`."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from glassrun._data.added import ADDED
from glassrun._data.columns import (
    OwnColumns,
    Tally,
    class_name,
    examples,
    first_few,
)
from glassrun._data.hold_out.division import Structure
from glassrun._data.hold_out.sketch import MOST_ROWS, targets_of
from glassrun._data.info import MANIFEST, DataInfo, is_of_a_table, read_info
from glassrun._data.kinds import ArrayKind, Batch
from glassrun._data.labelled import Classification, Regression
from glassrun._data.origins import Origins
from glassrun._data.problem import Encoded
from glassrun._data.rounding import has_many_digits, watch_rounding
from glassrun._data.split_names import visible
from glassrun._data.tables import structure
from glassrun._data.tables.cells import Dialect
from glassrun._data.tables.encode import encoded
from glassrun._data.tables.labels import EXACT, TEXT, read_label
from glassrun._data.tables.roles import NUMBER, Roles
from glassrun._data.tables.settling import settled
from glassrun._data.tables.table import Table
from glassrun._data.tables.totals import leave_out_foot
from glassrun._util.errors import GlassrunError, log, option, warn
from glassrun._util.settings import NoneAsWord
from glassrun.records import Feature

_LONGEST_ID = 80


@dataclass(kw_only=True)
class TableProblem(OwnColumns):
    """Your own table: CSV, TSV, a workbook, JSON or Parquet.

    A column of words becomes categories, or free text if it holds prose. A column of dates
    becomes several numbers, such as the hour and the weekday.
    """

    categorical: tuple[str, ...] = ()
    """Columns to read as categories, whatever they hold, such as postcodes."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, where the file does not show whether 1,234 has one."""
    text: tuple[str, ...] = field(default=(), metadata=ADDED)
    """Columns to read as free text."""
    tags: str | None = field(default=None, metadata=ADDED)
    """The label is a list of tags with this between them, such as |."""
    date_order: Literal["dmy", "mdy"] | None = field(default=None, metadata=ADDED)
    """Whether 01/02/2024 has its day or its month first, where the file does not show it."""
    encoding: str | None = field(default=None, metadata=ADDED)
    """Such as cp1251 or shift_jis. Default: UTF-8, UTF-16, UTF-32 or Windows-1252."""
    no_header: bool = field(default=False, metadata=ADDED)
    """The first row is data. The columns are column_1, column_2 and so on."""
    sheet: str | None = field(default=None, metadata=ADDED)
    """A workbook's sheet. Default: the largest."""
    split_by_group: NoneAsWord | str | None = field(default=None, metadata=ADDED)
    """Rows with one value in this column, such as a patient, stay in one split. With none, no
    rows do. Default: an identifier, if the table has one."""
    split_by_time: NoneAsWord | str | None = field(default=None, metadata=ADDED)
    """The rows that are latest in this column are held out. With none, chance decides. Default: a
    date with which the label drifts."""
    vocabulary: str | None = field(default=None, metadata=ADDED)
    """A run whose inputs, and whose reading of each, to keep."""

    _trained_on = None  # The keys of rows that may not be held out
    name = "table"

    def prepare(self, assets: Path) -> None:
        self._old = old = _data_of(self.vocabulary) if self.vocabulary else None
        self._tables = tables = self._open_tables()
        self._rounded: dict[str, list[str]] = {}  # By split, the columns that float32 rounds
        train = tables["train"]
        labels, names = self._choose("column", train.columns)
        categorical = self._named("column", self.categorical, train.columns)
        texts = self._named("column", self.text, train.columns)
        self._roles = roles = Roles(train, categorical, texts, dict(old.notations) if old else {})
        reading = (
            functools.partial(roles.is_amount, task=self.task),
            roles.notations,
            roles.categorical,
        )
        self._label = label = (
            read_label(self, tables, labels, self.tags, *reading) if labels else None
        )
        others = [name for name in train.columns if name not in labels]
        groups = self._groups(others)
        if not (old or self.inputs):
            names = [name for name in names if not self._only_tells_rows_apart(name, groups)]
        words = roles.keep(old, names) if old else roles.choose(self, names)
        self._set_kind(
            self._roles.inputs,
            label.name if label else None,
            label.feature if label else NUMBER,
            label.classes if label else None,
            label.targets if label else (),
            **words,
        )
        self._hold_out(
            self._batches("train", self._roles.inputs, labelled=False),
            len(train),
            label.values["train"] if label else None,
            are_classes=bool(label and label.classes),
            texts=words["texts"],
            structure=Structure(
                together=self._column_in(self.split_by_group) is not None
                or not self.split_by_group,
                groups=groups,
                times=self._times(others),
                must_follow_time=self._column_in(self.split_by_time) is not None,
                trained_on=self._trained_on,
            ),
        )

    def _described(self) -> dict[str, Any]:
        return super()._described() | {"notations": self._roles.notations}

    def _classes(self, label: str, tallies: Mapping[str, Tally]) -> list[Any] | None:
        if self._old and isinstance(self._old.kind, Regression):
            return None
        found = super()._classes(label, tallies)
        if not (found and self._old and isinstance(self._old.kind, Classification)):
            return found
        given = {*map(class_name, found)}
        if absent := [name for name in self._old.kind.class_names if name not in given]:
            warn(
                f"{label!r} has no example of {first_few(absent)}, which the model will therefore "
                "unlearn. Add some of the old ones to keep that."
            )
        try:
            return sorted([*found, *map(type(found[0]), absent)])
        except ValueError:
            raise GlassrunError(
                f"{label!r} held words in {self.vocabulary}, and now numbers."
            ) from None

    def _numbers_are_classes(self, labels: Tally) -> bool:
        if self._old:
            return isinstance(self._old.kind, Classification)
        return super()._numbers_are_classes(labels)

    def generate(self, split: str) -> Iterator[dict[str, Any]]:
        return examples(self._stored(split))

    def _records(self, split: str) -> Iterable[Mapping[str, Any] | Encoded]:
        if type(self).generate is not TableProblem.generate:
            return self.generate(split)
        return filter(
            None, (Encoded(encoded(batch, self.features)) for batch in self._stored(split))
        )

    def _origins(self, split: str) -> Origins:
        table = self._tables[self._origin(split)]
        rows, cells = self._numbers_in(split, len(table)), dict[str, Any]()
        others = (name for name in table.columns if name not in self.features)
        for name in itertools.islice(filter(structure.names_rows, others), 1):
            cells[name] = [one[:_LONGEST_ID] for one in table.column(name, TEXT)[rows].tolist()]
        if rounded := self._rounded.get(split):
            columns = [*self._batches(split, dict.fromkeys(rounded, EXACT), labelled=False)]
            cells |= {name: np.concatenate([one[name] for one in columns]) for name in rounded}
        if (label := self._label) and self.features[label.name] == NUMBER:
            values = label.values[self._origin(split)][rows]
            cells |= {label.name: values} if has_many_digits(values) else {}
        numbers, unit = table.row_numbers()[rows], table.counted_in
        return Origins(
            size=len(rows), files=[table.path.name], unit=unit, firsts=numbers, cells=cells
        )

    @property
    def _arrays(self) -> ArrayKind:
        assert isinstance(self.kind, ArrayKind)
        return self.kind

    def _stored(self, split: str) -> Iterator[Batch]:
        exact = {name: EXACT if one == NUMBER else one for name, one in self._roles.inputs.items()}
        numbers = [name for name, one in self._roles.inputs.items() if one == NUMBER]
        rounded = self._rounded[split] = list[str]()

        def noted(batch: Batch) -> Batch:
            rounded.extend([k for k in numbers if k not in rounded and has_many_digits(batch[k])])
            return batch

        batches = map(noted, self._batches(split, exact))
        label = self._arrays.label if isinstance(self._arrays, Regression) else None
        return watch_rounding(batches, label, self._arrays.dates) if split == "train" else batches

    def _open_tables(self) -> dict[str, Table]:
        source = Path(self.source)
        paths = self._split_paths(visible(source) if source.is_dir() else ())
        labels = [self.label] if self.label else ["label", "labels"]
        dialect = Dialect(
            decimal=self.decimal,
            date_order=self.date_order,
            encoding=self.encoding,
            no_header=self.no_header,
            sheet=self.sheet,
            lists=dict.fromkeys(labels, self.tags) if self.tags else {},
        )
        train = Table(paths["train"], dialect, self._old.features if self._old else ())
        tables = {
            split: train if split == "train" else Table(path, dialect, train.columns)
            for split, path in paths.items()
        }
        for table in tables.values():
            leave_out_foot(table)
        return tables

    def _named(self, what: str, given: Sequence[str], names: Any) -> list[str]:
        if self.no_header:  # A column's number will do for its name.
            texts = [given] if isinstance(given, str) else given
            given = [re.sub(r"(?<!\w)(?=\d)", "column_", text) for text in texts]
        return super()._named(what, given, names)

    def _column_in(self, given: str | None) -> str | None:
        """The one that a flag of the split names. The word none names no column."""
        columns = self._tables["train"].columns
        if not given or (given.lower() == "none" and given not in columns):
            return None
        if self.stratify:
            raise GlassrunError(f"{option('stratify')} splits by chance alone, not by {given!r}.")
        if not self._holds_out:
            raise GlassrunError(
                f"The data has its own validation split, so {given!r} splits nothing."
            )
        name, *others = self._named("column", [given], columns)
        if others:
            raise GlassrunError(f"One column can split the data, and {given!r} names several.")
        return name

    def _groups(self, names: list[str]) -> dict[str, Any]:
        """Each row's group, under the name of the column or columns that give it."""
        train, label = self._tables["train"], self._label
        if name := self._column_in(self.split_by_group):
            return {name: structure.groups_in(train, [name])}
        if self.split_by_group or self.stratify or not self._holds_out:
            return {}
        inputs = self._named("column", self.inputs, train.columns)
        names = [
            name
            for name in names
            if name not in {*self._roles.categorical, *self._roles.texts, *inputs}
        ]
        targets = (
            targets_of(label.values["train"][:MOST_ROWS], bool(label.classes)) if label else None
        )
        if not (found := structure.find_groups(train, names, targets)):
            return {}
        log.info(
            f"Rows with one {' and '.join(map(repr, found))} belong together, and stay on one side "
            f"of the split. If new rows will have the same ones, give "
            f"{option('split_by_group', 'none')}."
        )
        return {" and ".join(found): structure.groups_in(train, found)}

    def _only_tells_rows_apart(self, name: str, groups: Mapping[str, Any]) -> bool:
        is_meant = name in self._roles.texts or name in self._roles.categorical
        found = bool(self.split_by_group) and name in groups
        if found or (
            not is_meant and structure.is_an_identifier(self._tables["train"], name, groups)
        ):
            log.info(f"{name!r} is left out: it only tells rows apart.")
            return True
        return False

    def _times(self, names: list[str]) -> dict[str, Any]:
        train = self._tables["train"]
        if (name := self._column_in(self.split_by_time)) is None:
            looks = self._holds_out and not (self.split_by_time or self.stratify)
            return structure.find_times(train, names) if looks else {}
        times = structure.times_in(train, name)
        if missing := int(np.isnan(times).sum()):
            raise GlassrunError(f"{name!r} orders the split, and is missing in {missing:,} rows.")
        if times.min() == times.max():
            raise GlassrunError(f"{name!r} has one value, so it cannot split the data.")
        return {name: times}

    def _batches(
        self, split: str, features: Mapping[str, Feature], *, labelled: bool = True
    ) -> Iterator[Batch]:
        """Until the examples have their sides, `train` is all of the source."""
        origin, label = self._origin(split), self._label if labelled else None
        table, known = self._tables[origin], self._roles.notations
        table.require(features)
        if origin != "train" or self._old:
            known = {name: settled(table, name, known) for name in known.keys() & features.keys()}

        def batches() -> Iterator[Batch]:
            first = 0
            for batch in table.batches(features, known):
                end = first + len(next(iter(batch.values())))
                labels = {label.name: label.values[origin][first:end]} if label else {}
                yield self._arrays._respelled(batch) | labels
                first = end

        return self._select(split, batches())


def _data_of(run_dir: str) -> DataInfo:
    assets = Path(run_dir, "assets")
    if not (assets / MANIFEST).is_file():
        raise GlassrunError(f"{option('vocabulary')} names a run, and {run_dir} is none.")
    info, _ = read_info(assets / MANIFEST, assets, "Name another run.")
    if not is_of_a_table(info):
        raise GlassrunError(f"{run_dir} was not trained on a table.")
    return info
