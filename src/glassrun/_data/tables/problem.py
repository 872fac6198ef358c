"""The problem `table`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from glassrun._data import hold_out
from glassrun._data.added import ADDED
from glassrun._data.columns import MAX_CATEGORIES, OwnColumns, Tally, examples, tallied
from glassrun._data.dates import Date
from glassrun._data.kinds import Batch
from glassrun._data.rounding import watch_rounding
from glassrun._data.split_names import visible
from glassrun._data.tables.cells import Dialect
from glassrun._data.tables.encode import encoded
from glassrun._data.tables.labels import EXACT, TEXT, read_label
from glassrun._data.tables.table import Table
from glassrun._data.tables.totals import leave_out_totals
from glassrun._data.tables.values import NUMBERS, Cell
from glassrun._util.errors import GlassrunError, log, option, warn
from glassrun.records import Feature

_NUMBER = Feature("float32")
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?id)|.*[a-z](Id|ID)|Unnamed: 0")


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
    split_by_group: str | None = field(default=None, metadata=ADDED)
    """Rows with one value in this column, such as a patient, stay in one split."""
    split_by_time: str | None = field(default=None, metadata=ADDED)
    """The rows that are latest in this column are held out."""

    def prepare(self, assets: Path) -> None:
        self._tables = self._open_tables()
        train = self._tables["train"]
        labels, names = self._choose("column", train.columns)
        self._categorical = set(self._named("column", self.categorical, train.columns))
        label = (
            read_label(self, self._tables, labels, self.tags, self._is_numeric) if labels else None
        )
        self._label = label
        group = self._hold_out(train)
        self._stratify(label.values["train"] if label and label.classes else None)

        if not self.inputs:
            names = [name for name in names if name != group and not self._is_identifier(name)]
        texts = self._named("column", self.text, train.columns)
        self._inputs, self._orders = dict[str, Feature](), dict[str, bool]()
        for name in names:
            if name not in train.columns or not train.columns[name].filled:
                log.info(f"{name!r} is left out: it is empty.")
            elif name not in texts and self._is_date(train, name):
                self._inputs[name], self._orders[name] = EXACT, self._day_first(train, name)
            else:
                numeric = name not in texts and self._is_numeric(train, name)
                self._inputs[name] = _NUMBER if numeric else TEXT
        categories, prose = self._sort_words(texts)
        self._set_kind(
            self._inputs,
            label.name if label else None,
            label.feature if label else _NUMBER,
            label.classes if label else None,
            label.targets if label else (),
            categories=categories,
            texts=prose,
            dates=self._fit_dates(),
        )

    def generate(self, split: str) -> Iterator[dict[str, Any]]:
        return examples(self._stored(split))

    def _records(self, split: str) -> Iterable[Mapping[str, Any] | bytes]:
        if type(self).generate is not TableProblem.generate:
            return self.generate(split)
        return (row for batch in self._stored(split) for row in encoded(batch, self.features))

    def _stored(self, split: str) -> Iterator[Batch]:
        exact = {name: EXACT if one is _NUMBER else one for name, one in self._inputs.items()}
        batches = self._batches(split, exact)
        return watch_rounding(batches, self._orders) if split == "train" else batches

    def _open_tables(self) -> dict[str, Table]:
        source = Path(self.source)
        paths = self._split_paths(visible(source) if source.is_dir() else ())
        labels = [self.label] if self.label else ["label", "labels"]
        dialect = Dialect(
            decimal=self.decimal,
            encoding=self.encoding,
            no_header=self.no_header,
            sheet=self.sheet,
            lists=dict.fromkeys(labels, self.tags) if self.tags else {},
        )
        tables = {split: Table(path, dialect) for split, path in paths.items()}
        for table in tables.values():
            leave_out_totals(table)
        return tables

    def _named(self, what: str, given: Sequence[str], names: Any) -> list[str]:
        if self.no_header:  # A column's number will do for its name.
            texts = [given] if isinstance(given, str) else given
            given = [re.sub(r"(?<!\w)(?=\d)", "column_", text) for text in texts]
        return super()._named(what, given, names)

    def _hold_out(self, train: Table) -> str | None:
        """Split by a column, if one is named for that. Returns the column of groups."""
        if bool(self.split_by_group) + bool(self.split_by_time) + self.stratify > 1:
            raise GlassrunError(
                f"Give one of {option('stratify')}, {option('split_by_group')} and "
                f"{option('split_by_time')}."
            )
        if not (given := self.split_by_group or self.split_by_time):
            return None
        if not self._holds_out:
            raise GlassrunError(
                f"The data has its own validation split, so {given!r} splits nothing."
            )
        name, *others = self._named("column", [given], train.columns)
        if others:
            raise GlassrunError(f"One column can split the data, and {given!r} names several.")
        if self.split_by_group:
            groups = train.column(name, TEXT)
            self._held = hold_out.grouped(groups, name, self._share(len(train)), self._split_key())
            return name
        dates = {name: self._day_first(train, name)} if train.columns[name].dates else {}
        self._held = hold_out.latest(
            train.column(name, EXACT, dates), name, self._share(len(train))
        )
        return None

    def _is_numeric(self, table: Table, name: str) -> bool:
        """A few words among numbers are mistakes to refuse. Many make a column of codes."""
        column = table.columns[name]
        if name in self._categorical or not column.numeric:
            return False
        if column.filled - column.numbers > 0.1 * column.filled:
            words = set(table.column(name, TEXT)[table.kinds(name) >= NUMBERS.stop])
            if len(words) > 3:
                log.info(
                    f"{name!r} mixes numbers with codes such as {min(words)!r:.40}, "
                    "and is read as text."
                )
                return False
        return True

    def _is_date(self, table: Table, name: str) -> bool:
        column = table.columns[name]
        if name in self._categorical or column.dates <= column.filled / 2:
            return False
        if stray := column.first_of(*NUMBERS, Cell.TEXT):
            warn(
                f"{table.path}, row {stray[0]}, column {name!r}: {stray[1]!r:.60} is not a date, "
                "so the column is read as text. Correct or empty that cell."
            )
        return not stray

    def _day_first(self, table: Table, name: str) -> bool:
        """By the column's own dates, then the option, then the other columns' dates."""
        if self.date_order:
            return table.day_first(name, self.date_order == "dmy")
        shown = {
            kind == Cell.DAY_FIRST
            for kind in (Cell.DAY_FIRST, Cell.MONTH_FIRST)
            if any(one.counts[kind] and one.dates == one.filled for one in table.columns.values())
        }
        if len(shown) == 1:
            return table.day_first(name, shown.pop())
        unsure = table.columns[name].first_of(Cell.EITHER_FIRST)
        if (
            unsure
            and "." not in unsure[1]
            and table.day_first(name, True) != table.day_first(name, False)
        ):
            warn(
                f"{table.path}, row {unsure[0]}, column {name!r}: {unsure[1]!r} is read with the "
                f"day first. Pass {option('date_order', 'dmy')} if that is right, or "
                f"{option('date_order', 'mdy')}."
            )
        return table.day_first(name, True)

    def _is_identifier(self, name: str) -> bool:
        train = self._tables["train"]
        column = train.columns.get(name)
        if not (column and column.numbers == column.filled and _IDENTIFIER.fullmatch(name)):
            return False
        if len(set(train.column(name, TEXT).tolist())) == len(train):
            log.info(f"{name!r} is left out: it only tells rows apart.")
            return True
        log.info(
            f"{name!r} is an input. If it only tells rows apart, name it in {option('ignore')}."
        )
        return False

    def _sort_words(self, texts: list[str]) -> tuple[dict[str, Any], tuple[str, ...]]:
        """Each column of words becomes categories or text, or is left out."""
        worded = [name for name, one in self._inputs.items() if one is TEXT and name not in texts]
        batches = self._batches("train", dict.fromkeys(worded, TEXT)) if worded else ()
        tallies = tallied(batches, worded, MAX_CATEGORIES)
        free = (name for name in worded if name not in self._categorical)
        texts = [*texts, *(n for n in free if _is_prose(tallies[n], len(self._inputs) == 1))]
        categories = self._categories(
            {name: tally for name, tally in tallies.items() if name not in texts}, self._categorical
        )
        for name in set(worded) - {*categories, *texts}:
            del self._inputs[name]
        if found := tuple(name for name in self._inputs if name in texts):
            log.info(f"Read as text: {', '.join(found)}.")
        return categories, found

    def _fit_dates(self) -> dict[str, Date]:
        dates: dict[str, Date] = {}
        for name, day_first in self._orders.items():
            seconds = np.concatenate([one[name] for one in self._batches("train", {name: EXACT})])
            dates[name] = Date.fitted(seconds, next(reversed(dates), None), day_first)
            log.info(f"{name!r} is a date, and gives the inputs {', '.join(dates[name].parts)}.")
        return dates

    def _batches(self, split: str, features: Mapping[str, Feature]) -> Iterator[Batch]:
        origin, label = self._origin(split), self._label

        def labelled() -> Iterator[Batch]:
            first = 0
            for batch in self._tables[origin].batches(features, self._orders):
                end = first + len(next(iter(batch.values())))
                yield batch | ({label.name: label.values[origin][first:end]} if label else {})
                first = end

        return self._select(split, labelled(), len(self._tables[origin]))


def _is_prose(tally: Tally, only_input: bool) -> bool:
    """Sentences and names, or codes that repeat and are too many for categories. No identifiers."""
    values = [text for text in tally.counts if text]
    words = np.mean(
        [len(text.split()) if text.isascii() else len(text) / 5 for text in values or [""]]
    )
    if tally.looks_like_categories():
        return bool(len(values) > 10 and words >= (2 if only_input else 5))
    return bool(only_input or words >= 2.5 or len(values) < tally.counts.total() / 2)
