"""Noticing the row of totals at the foot of a spreadsheet."""

import re
from collections import deque

import numpy as np

from glassrun._data.notation import NUMBERS
from glassrun._data.tables.settling import number_notation
from glassrun._data.tables.table import Table
from glassrun._util.errors import GlassrunError, warn
from glassrun.records import Feature

_WORD = re.compile(r"(grand |sub-?)?(totals?|totale|totaal|sum|summe|suma|gesamt):?", re.IGNORECASE)
_MOST_COLUMNS = 20


def leave_out_foot(table: Table) -> None:
    """Empty rows at the end go, and a last row that holds the sums of the rest."""
    _trim(table)
    _leave_out_totals(table)
    _trim(table)


def _trim(table: Table) -> None:
    if (filled := table.filled_rows()).any():
        table.keep(np.logical_or.accumulate(filled[::-1])[::-1])


def _leave_out_totals(table: Table) -> None:
    (chunk,) = deque(table.chunks(), maxlen=1)
    size = len(table)
    cells = {name: chunk.column(name)[0][-1].as_py() for name in chunk.names}
    # A column of categories may well have one that is called "total".
    says_so = any(
        _WORD.fullmatch(cell) and (table.column(name, Feature("string")) == cell).sum() == 1
        for name, cell in cells.items()
    )
    numeric = [
        n for n, kind in zip(chunk.names, chunk.kinds[:, -1], strict=True) if kind in NUMBERS
    ]
    sums = sum(_last_is_the_sum(table, name) for name in numeric[:_MOST_COLUMNS]) if size > 3 else 0
    shown = ", ".join(filter(None, cells.values()))
    place = f"{table.path}, row {chunk.rows[-1]} ({shown:.60})"
    if sums >= 2 or (sums and (says_so or "" in cells.values())):
        warn(f"{place} holds the totals of the rows above, and is left out.")
        table.keep(np.arange(size) < size - 1)
    elif says_so:
        warn(f"{place} may be a row of totals. If it is, remove it.")


def _last_is_the_sum(table: Table, name: str) -> bool:
    try:
        column = table.column(name, Feature("float64"), number_notation(table, name))
    except GlassrunError:  # If the column is used, reading it will say why.
        return False
    above, last = column[:-1][np.isfinite(column[:-1])], column[-1]
    # Among small counts and values of both signs, a sum can match by chance.
    stands_out = np.count_nonzero(above) >= 3 and abs(last) > np.abs(above).max()
    return bool(stands_out and abs(above.sum() - last) <= 1e-3 * abs(last))
