"""Settles a column's notation: by a flag, its own cells, its neighbours, or as in training."""

import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime

from glassrun._data.notation import CURRENCIES, DATES, NUMBERS, Cell, Notation, measure_of
from glassrun._data.tables.table import MARKS, Table
from glassrun._data.written_dates import date_parts
from glassrun._util.errors import log, option

Known = Mapping[str, Notation]
BIRTH = re.compile(r"birth|born|\bdob\b|geb(urt|oren)|naiss|nacim", re.IGNORECASE)
_ORDERS = {True: Cell.DAY_FIRST, False: Cell.MONTH_FIRST}


def settled(table: Table, name: str, known: Known) -> Notation:
    """Of a column that training knows, in another file."""
    settle = date_notation if known[name].is_date else number_notation
    return settle(table, name, known)


def number_notation(table: Table, name: str, known: Mapping[str, Notation] = {}) -> Notation:
    column = table.columns[name]
    if name in known:
        return replace(known[name], decimal=_mark(table, name, known))
    if witness := column.first_of(*DATES, Cell.TEXT):
        mend = f"Correct it, or give {option('categorical', name)} or {option('ignore', name)}."
        raise table.error(name, witness, f"is not a number. {mend}")
    unit = column.usual_unit
    if (column.has_word_unit or unit == "%") and column.units[unit] < column.numbers / 2:
        unit = ""  # Reading then names the stray cell.
    whole = column.counts[Cell.NUMBER] == column.numbers
    return Notation(decimal=_mark(table, name, known), whole=whole, unit=unit)


def _mark(table: Table, name: str, known: Known) -> str:
    column, given = table.columns[name], table.dialect.decimal
    shown = {mark: column.first[kind] for mark, kind in MARKS.items() if kind in column.first}
    marks = {*shown, *filter(None, [given])}
    if len(marks) > 1 and table.is_text:
        commonest = max(shown, key=lambda mark: column.counts[MARKS[mark]])
        mark = "," if (given or commonest) != "," else "."
        cause = f"has the decimal mark {mark!r}, unlike other numbers. Use one mark."
        raise table.error(name, shown[mark], cause)
    if given or len(marks) == 1:
        return given or marks.pop()
    unsure = column.first_of(Cell.POINT_OR_GROUP, Cell.COMMA_OR_GROUP)
    others = _marks_of_others(table, known)
    if name in known and (stored := known[name].decimal):
        if len(others) == 1 and known[name].whole:  # Its mark was only ever that of the file.
            return others.pop()
        if unsure and others - {stored}:
            cause = (
                f"had the decimal mark {stored!r} in training, and other columns now have another."
            )
            raise table.error(name, unsure, f"{cause} Pass {option('decimal')}.")
        return stored
    if unsure and name not in known and _groups_thousands(table, name, sure=bool(others)):
        log.info(
            f"{name!r} has thousands separators, as in {unsure[1]!r} (see {option('decimal')})."
        )
        return "," if Cell.POINT_OR_GROUP in column.first else "."
    if len(others) == 1:
        return others.pop()
    if not unsure:
        return ""
    was_whole = name in known and known[name].whole
    if "." in unsure[1] and table.delimiter != ";" and not was_whole:
        return "."
    cause = (
        "may have a decimal mark or a thousands separator. Pass "
        f"{option('decimal', '.')} or {option('decimal', ',')}"
    )
    raise table.error(name, unsure, cause)


def _marks_of_others(table: Table, known: Known) -> set[str]:
    """The file's own. After training, only a mark that has changed says anything new."""
    return {
        mark
        for mark, names in table.showing.items()
        if any(not known or (name in known and known[name].decimal != mark) for name in names)
    }


def _groups_thousands(table: Table, name: str, *, sure: bool) -> bool:
    """As in 950 and 1.200: a program that wrote 950 for 950.000 would not have written 1.200."""
    column = table.columns[name]
    if column.counts[Cell.POINT_OR_GROUP] and column.counts[Cell.COMMA_OR_GROUP]:
        return False
    digits = [measure_of(text)[0].lstrip("+-") for text in table.distinct(name, NUMBERS)]
    bare = [int(one) for one in digits if one.isdigit()]
    if any(one >= 1000 for one in bare):
        return False
    if CURRENCIES & column.units.keys() and (any(bare) or not sure):
        return True  # Prices have two decimals.
    return any(bare) and any(one.endswith("0") for one in digits if not one.isdigit())


def date_notation(table: Table, name: str, known: Mapping[str, Notation] = {}) -> Notation:
    column = table.columns[name]
    if witness := column.first_of(*NUMBERS, Cell.TEXT):
        raise table.error(name, witness, "is not a date. Write it as 2024-01-31.")
    day, month = column.first_of(Cell.DAY_FIRST), column.first_of(Cell.MONTH_FIRST)
    if day and month:
        cause = f"has day and month in another order than {min(day, month)[1]!r}. Use one."
        raise table.error(name, max(day, month), cause)
    day_first = bool(day) if day or month else _order(table, name, known)
    if name in known:
        return replace(known[name], day_first=day_first)
    return Notation(is_date=True, day_first=day_first, last_year=_last_year(table, name))


def _order(table: Table, name: str, known: Known) -> bool | None:
    """Of a column whose own dates do not show it."""
    if table.dialect.date_order:
        return table.dialect.date_order == "dmy"
    others = {
        order
        for other, one in table.columns.items()
        for order, kind in _ORDERS.items()
        if one.counts[kind] and one.dates == one.filled
        if not known or (other in known and known[other].day_first != order)
    }
    stored = known[name].day_first if name in known else None
    if len(orders := others | {stored} - {None}) == 1:
        return orders.pop()
    if not (unsure := table.columns[name].first_of(Cell.EITHER_FIRST)):
        return None
    if "." in unsure[1][:3]:
        return True
    parts = [*filter(None, map(date_parts, table.distinct(name, [Cell.EITHER_FIRST])))]
    if len({one["year"] for one in parts}) > 1:  # Months are written as their first days.
        for order, day in ((True, "one"), (False, "two")):
            if {int(one[day]) for one in parts} == {1}:
                return order
    cause = (
        f"may have its day or its month first. Pass {option('date_order', 'dmy')} or "
        f"{option('date_order', 'mdy')}."
    )
    raise table.error(name, unsure, cause)


def _last_year(table: Table, name: str) -> int:
    """The years follow one another, and lie in the past unless they run on from the present."""
    now, is_birth = datetime.now(UTC).year, bool(BIRTH.search(name.replace("_", " ")))
    short = table.distinct(name, DATES, r"^[0-9]{1,2}[^0-9][^:]*[-/. ][0-9]{2}($|,? [0-9]+:)")
    written = {parts["year"] for parts in map(date_parts, short) if parts}
    years = sorted(int(year) for year in written if len(year) == 2)
    if not years:
        return now if is_birth else Notation.last_year
    gap, end = max(
        ((b - a) % 100 or 100, a) for a, b in zip(years, [*years[1:], years[0]], strict=True)
    )
    last = now - (now - end) % 100
    if not is_birth and last + 100 <= now + 30 and last + gap <= now + 5:
        last += 100
    if is_birth or gap < 5:
        last, gap = now, 0
    chosen = last + gap // 2
    first, latest = (pick(chosen - (chosen - year) % 100 for year in years) for pick in (min, max))
    log.info(f"{name!r} has years of two digits, which are read as {first} to {latest}.")
    return chosen
