"""Finds the delimiter and the row of names in the first lines of a delimited file."""

import csv
import itertools
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from glassrun._data.notation import MISSING
from glassrun._util.errors import GlassrunError, option, warn

Row = tuple[list[str], int]  # its cells, and its last line
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")


class Header(NamedTuple):
    names: list[str]
    line: int
    delimiter: str


def find_header(path: Path, lines: list[str], known: str | None, no_header: bool) -> Header:
    """The header is the first row that is as wide as most others, and is no title."""
    hint = re.fullmatch(r'"?sep=(.)"?\n', lines[0])  # Excel's way to name the delimiter
    delimiters = hint[1] if hint else known or "\t;,|"
    delimiter, width, rows = _best_reading(path, lines, delimiters, skip=int(bool(hint)))
    if no_header:
        width = max(width, len(rows[0][0]))
        return Header([f"column_{n}" for n in range(1, width + 1)], int(bool(hint)), delimiter)
    used = len({at for row, _ in rows if len(row) == width for at, c in enumerate(row) if c})
    # A spreadsheet pads its title with delimiters, so count the cells that are filled.
    enough = max(used - 1, min(used, 2))
    candidates = [row for row in rows[:30] if sum(map(bool, row[0])) >= enough]
    if used == 2 and rows[0][0][0] == "" and len(rows[0][0]) == 2:
        candidates = rows  # an unnamed index, and one column
    header, header_line = next(
        (row for row in candidates[:2] if len(row[0]) >= width), (candidates or rows)[0]
    )
    if candidates and header is not candidates[0][0] and any(map(_NUMBER.fullmatch, header)):
        header, header_line = candidates[0]
    if below := _header_below_title(rows, width, enough, header_line):
        header, header_line, confirmed = below
        if not confirmed:
            warn(
                f"{path}: line {header_line} is taken for the header, and the lines above for a "
                "title. Remove the title, or else the blank line."
            )
    _check_names(path, header, header_line)
    _check_unlike_data(path, header, header_line, rows)
    _check_unnamed(path, header, header_line, rows)
    return Header(header, header_line, delimiter)


def _best_reading(
    path: Path, lines: list[str], delimiters: str, skip: int
) -> tuple[str, int, list[Row]]:
    """The first delimiter that gives the most rows one width, with that width and the rows."""
    best: tuple[str, int, list[Row]] = "", 0, []
    most = -1
    for delimiter in delimiters:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [([cell.strip() for cell in row], reader.line_num) for row in reader]
        except csv.Error:
            continue
        rows = [(row, line) for row, line in rows[skip:] if any(row)]
        width, count = (Counter(len(row) for row, _ in rows).most_common(1) or [(0, 0)])[0]
        if (agreeing := count if width > 1 else 0) > most:
            best, most = (delimiter, width, rows), agreeing
    if not best[2]:
        raise GlassrunError(f"{path} has no rows that can be read. Check its quotes.")
    return best


def _check_unlike_data(path: Path, header: list[str], line: int, rows: list[Row]) -> None:
    """A row of data has numbers above the numbers, and words that come again below."""
    below = [row for row, n in rows if n > line and len(row) == len(header) and row != header]
    again, numbers = [], 0
    for name, cells in zip(header, zip(*below, strict=True), strict=False):
        numeric = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) > len(cells) / 2
        if numeric and name.lower() not in MISSING and not _NUMBER.fullmatch(name):
            return
        numbers += numeric and bool(name)
        if name and not numeric and name in cells:
            again.append(name)
    if again:
        message = (
            f"{path}, row {line}: it looks like data, not like the names of the columns, since "
            f"{again[0]!r:.40} comes again below. If the file has no header, pass "
            f"{option('no_header', True)}."
        )
        if numbers:
            raise GlassrunError(message)
        warn(message)


def _check_unnamed(path: Path, header: list[str], line: int, rows: list[Row]) -> None:
    """The first column with no name is an index. Any other that holds values is a loss."""
    below = [row for row, number in rows if number > line]
    for at in (at for at, name in enumerate(header) if at and not name):
        if any(row[at : at + 1] not in ([], [""]) for row in below):
            warn(f"{path}: column {at + 1} has no name, and is left out. Name it to use it.")
            return


def _check_names(path: Path, header: list[str], header_line: int) -> None:
    named = [name for name in header if name]
    counting = named == [str(number) for number in range(len(named))]
    if sum(bool(_NUMBER.fullmatch(name)) for name in named) > len(named) / 2 and not counting:
        values = [name for name in named if re.search(r"[.,]|^-", name)]
        if values or all(map(_NUMBER.fullmatch, named)) or len(set(named)) < len(named):
            raise GlassrunError(
                f"{path}, row {header_line}: expected the names of the columns, "
                f"and found numbers ({', '.join(named[:4])}). Add a header row, "
                f"or pass {option('no_header', True)}."
            )
    if twice := [name for name, count in Counter(named).items() if count > 1]:
        raise GlassrunError(
            f"{path} has two columns named {twice[0]!r}. Rename one, or if the file "
            f"has no header, pass {option('no_header', True)}."
        )


def _header_below_title(
    rows: list[Row], width: int, enough: int, header_line: int
) -> tuple[list[str], int, bool] | None:
    """A row of names after the first blank line, where the title above is as wide.

    Returns its cells, its line, and whether numbers under it confirm that it is the header.
    """
    for (_, above), (row, line) in itertools.pairwise(rows[:6]):
        if line - "".join(row).count("\n") > above + 1:
            break
    else:
        return None
    names = {at: name for at, name in enumerate(row) if name}
    if header_line >= line or len(row) != width or len(names) < enough:
        return None
    others = [(cells, n) for cells, n in rows if n != line and len(cells) == width]
    if any(re.search(r"^\W*\d", name) for name in names.values()) or any(
        cells[at] == name for cells, _ in others for at, name in names.items()
    ):
        return None
    following = [cells for cells, n in others if n == line + 1]
    if not following:  # Some programs write a blank line after every row.
        return None
    confirmed = any(
        _NUMBER.fullmatch(following[0][at]) and name.lower() not in MISSING
        for at, name in names.items()
    )
    return row, line, confirmed
