"""What a table's columns say of its rows: which belong together, and when they happened."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._data.hold_out.identifiers import identifier, is_named_as_one
from glassrun._data.hold_out.keys import first_alike, keys_of
from glassrun._data.hold_out.sketch import MOST_ROWS, Matrix
from glassrun._data.notation import NUMBERS, Cell, Notation
from glassrun._data.tables.labels import EXACT, TEXT
from glassrun._data.tables.settling import BIRTH, date_notation, number_notation
from glassrun._data.tables.table import Table
from glassrun._util.errors import GlassrunError

_MOST_TRIED, _MOST_TIMES = 64, 4
_ROW_NUMBER = re.compile(r"(?i:(.*[\W_])?id)|.*[a-z](Id|ID)|Unnamed: 0")
_TIME = re.compile(r"(.*[\W_])?(timestamp|date)|ts|time|period", re.IGNORECASE)


def find_groups(table: Table, names: Collection[str], targets: Matrix | None) -> Sequence[str]:
    """The column among `names`, or the two, whose rows belong together."""
    columns = {name: table.columns[name] for name in names}
    tried = [name for name, one in columns.items() if one.filled and not one.dates]
    tried = sorted(tried, key=lambda name: not is_named_as_one(name))[:_MOST_TRIED]
    features = {name: EXACT if _holds_plain_numbers(table, name) else TEXT for name in tried}
    parts, size = [], 0
    for batch in (
        table.batches(features, dict.fromkeys(tried, Notation(decimal="."))) if tried else ()
    ):
        parts.append(batch)
        if (size := size + len(batch[tried[0]])) >= MOST_ROWS:
            break
    values = {name: np.concatenate([one[name] for one in parts])[:MOST_ROWS] for name in tried}
    return identifier(values, targets)


def _holds_plain_numbers(table: Table, name: str) -> bool:
    column = table.columns[name]
    is_long = len(column.first.get(Cell.NUMBER, (0, ""))[1]) > 15  # Past what float64 holds
    return column.numbers == column.filled and not (column.units or is_long)


def groups_in(table: Table, names: Sequence[str]) -> NDArray[Any]:
    """With "" for a row that lacks a value."""
    known = np.all([table.kinds(name) > Cell.MISSING for name in names], axis=0)
    first, *others = (table.column(name, TEXT) for name in names)
    return np.where(known, sum(("\n" + one for one in others), first), "")


def names_rows(name: str) -> bool:
    """Whether a column is called so that people would look a row up by it."""
    return is_named_as_one(name) or bool(_ROW_NUMBER.fullmatch(name))


def is_an_identifier(table: Table, name: str, groups: Mapping[str, NDArray[Any]]) -> bool:
    """Whether it is of no use on new rows, since all of its values will be new there."""
    if name not in table.columns:  # Only rows with no label had it.
        return False
    if groups and is_named_as_one(name):
        return _lies_within(table, name, *groups.values())
    if name in groups:
        return not _is_a_measure(table, name)
    column = table.columns[name]
    is_numbered = column.numbers == column.filled and _ROW_NUMBER.fullmatch(name)
    return bool(is_numbered) and len(table.distinct(name, NUMBERS)) == len(table)


def _is_a_measure(table: Table, name: str) -> bool:
    """As an income is, which tells a customer's rows by chance and still means something."""
    if is_named_as_one(name) or not _holds_plain_numbers(table, name):
        return False
    values = np.unique(table.column(name, EXACT, Notation(decimal=".")))
    return bool(np.nanmax(values) - np.nanmin(values) > 2 * len(values) or (values % 1 > 0).any())


def _lies_within(table: Table, name: str, groups: NDArray[Any]) -> bool:
    """Whether each of its values is in one group, as a session is with one user."""
    return bool((groups[first_alike(keys_of(table.column(name, TEXT)))] == groups).all())


def times_in(table: Table, name: str) -> NDArray[Any]:
    notation = (date_notation if table.columns[name].dates else number_notation)(table, name)
    return table.column(name, EXACT, notation)


def find_times(table: Table, names: Collection[str]) -> dict[str, NDArray[Any]]:
    """The columns that may say when a row came about."""
    found: dict[str, NDArray[Any]] = {}
    for name in names:
        column = table.columns[name]
        known = column.dates or (column.numbers if _TIME.fullmatch(name) else 0)
        if known < 0.95 * len(table) or BIRTH.search(name.replace("_", " ")):
            continue
        try:
            times = times_in(table, name)
        except GlassrunError:  # If the column is an input, reading it will say why.
            continue
        if len(found) < _MOST_TIMES and len(np.unique(times[~np.isnan(times)])) > 2:
            found[name] = times
    return found
