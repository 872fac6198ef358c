"""What each of a table's columns is read as: a number, a date, a category or a text."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from glassrun._data.columns import MAX_CATEGORIES, OwnColumns, Tally, tallied
from glassrun._data.dates import Date
from glassrun._data.info import DataInfo
from glassrun._data.notation import NUMBERS, Cell, Notation, Spellings
from glassrun._data.tables.labels import EXACT, TEXT
from glassrun._data.tables.settling import date_notation, number_notation
from glassrun._data.tables.table import Table
from glassrun._util.errors import log, warn
from glassrun.records import Feature

NUMBER = Feature("float32")


@dataclass
class Roles:
    """`categorical` and `texts` are the columns that the user asked to have read so."""

    table: Table
    categorical: Collection[str]
    texts: list[str]
    notations: dict[str, Notation]
    inputs: dict[str, Feature] = field(default_factory=dict)

    def choose(self, problem: OwnColumns, names: list[str]) -> dict[str, Any]:
        """Fill `inputs` and `notations`. Returns the kind's `categories`, `texts` and `dates`."""
        table = self.table
        for name in names:
            if name not in table.columns or not table.columns[name].filled:
                log.info(f"{name!r} is left out: it is empty.")
            elif name not in self.texts and self._is_date(name):
                self.inputs[name], self.notations[name] = EXACT, date_notation(table, name)
            elif name not in self.texts and self._is_numeric(name):
                self.inputs[name], self.notations[name] = NUMBER, number_notation(table, name)
            else:
                self.inputs[name] = TEXT
        categories, texts = self._sort_words(problem)
        return {"categories": categories, "texts": texts, "dates": self._fit_dates()}

    def keep(self, old: DataInfo, names: list[str]) -> dict[str, Any]:
        """As `choose`, with the inputs of an earlier run. New categories join the old ones."""
        kind: Any = old.kind
        self.inputs = {name: old.features[name] for name in kind.input_names}
        train = self.table
        train.require(self.inputs)
        if others := [name for name in names if name not in self.inputs]:
            log.info(f"Left out, as in the earlier run: {', '.join(others):.300}.")
        for name in (name for name, one in self.inputs.items() if one == NUMBER):
            if name not in self.notations:  # Formats 1 and 2 stored none.
                self.notations[name] = number_notation(train, name)
        categories = {}
        for name, known in kind.categories.items():
            found = map(Spellings(known), set(train.column(name, TEXT).tolist()))
            categories[name] = tuple(sorted({*known, *found}))
        return {"categories": categories, "texts": kind.texts, "dates": kind.dates}

    def is_amount(self, name: str, task: str | None) -> bool:
        """Of a label. A few values such as "3 stars" are names."""
        train = self.table
        if train.columns[name].has_word_unit and task != "regression":
            return self._is_numeric(name) and len(train.distinct(name, NUMBERS)) > 20
        return self._is_numeric(name)

    def _is_numeric(self, name: str) -> bool:
        """A few words among numbers are mistakes to refuse. Many make a column of codes."""
        table = self.table
        column = table.columns[name]
        if name in self.categorical or not column.numeric:
            return False
        if column.has_word_unit and len(column.units) > 1:
            return column.units.total() <= 0.1 * column.filled
        if column.filled - column.numbers > 0.1 * column.filled:
            words = table.distinct(name, range(NUMBERS.stop, len(Cell)))
            if len(words) > 3:
                log.info(
                    f"{name!r} mixes numbers with codes such as {min(words)!r:.40}, "
                    "and is read as text."
                )
                return False
        return True

    def _is_date(self, name: str) -> bool:
        table = self.table
        column = table.columns[name]
        if name in self.categorical or column.dates <= column.filled / 2:
            return False
        if stray := column.first_of(*NUMBERS, Cell.TEXT):
            warn(
                f"{table.path}, row {stray[0]}, column {name!r}: {stray[1]!r:.60} is not a date, "
                "so the column is read as text. Correct or empty that cell."
            )
        return not stray

    def _sort_words(self, problem: OwnColumns) -> tuple[dict[str, Any], tuple[str, ...]]:
        """Each column of words becomes categories or text, or is left out."""
        texts = self.texts
        worded = [name for name, one in self.inputs.items() if one is TEXT and name not in texts]
        batches = self.table.batches(dict.fromkeys(worded, TEXT)) if worded else ()
        tallies = tallied(batches, worded, MAX_CATEGORIES)
        free = (name for name in worded if name not in self.categorical)
        texts = [*texts, *(n for n in free if _is_prose(tallies[n], len(self.inputs) == 1))]
        for name in {*worded} - {*texts, *self.categorical}:
            tallies[name].keep_usual_spellings(name)
        categories = problem._categories(
            {name: tally for name, tally in tallies.items() if name not in texts}, self.categorical
        )
        for name in set(worded) - {*categories, *texts}:
            del self.inputs[name]
        if found := tuple(name for name in self.inputs if name in texts):
            log.info(f"Read as text: {', '.join(found)}.")
        return categories, found

    def _fit_dates(self) -> dict[str, Date]:
        dates: dict[str, Date] = {}
        for name in (name for name, one in self.inputs.items() if one is EXACT):
            notation = self.notations[name]
            seconds = self.table.column(name, EXACT, notation)
            since = next(reversed(dates), None)
            dates[name] = Date.fitted(seconds, since, notation.day_first is not False)
            log.info(f"{name!r} is a date, and gives the inputs {', '.join(dates[name].parts)}.")
        return dates


def _is_prose(tally: Tally, only_input: bool) -> bool:
    """Sentences and names, or codes that repeat and are too many for categories. No identifiers."""
    values = [text for text in tally.counts if text]
    words = np.mean(
        [len(text.split()) if text.isascii() else len(text) / 5 for text in values or [""]]
    )
    if tally.looks_like_categories():
        return bool(len(values) > 10 and words >= (2 if only_input else 5))
    return bool(only_input or words >= 2.5 or len(values) < tally.counts.total() / 2)
