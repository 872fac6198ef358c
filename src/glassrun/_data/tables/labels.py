"""Reading a table's label: a class, a number, several of either, or a list of tags."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._data.columns import (
    MAX_CLASSES,
    OwnColumns,
    Tally,
    class_positions,
    first_few,
    joined,
)
from glassrun._data.distinct import each_of
from glassrun._data.notation import Cell, Notation, Spellings
from glassrun._data.tables.settling import number_notation
from glassrun._data.tables.table import Table
from glassrun._util.errors import GlassrunError, option, warn
from glassrun.records import Feature

TEXT, EXACT = Feature("string"), Feature("float64")
_MOST_TAGS = 1000
_TRUTHS = {"yes": 1, "y": 1, "true": 1, "1": 1, "no": 0, "n": 0, "false": 0, "0": 0}
Tables = dict[str, Table]


@dataclass(frozen=True)
class Label:
    name: str
    feature: Feature
    values: dict[str, NDArray[Any]]
    """For each table, every row's label as it is stored."""
    classes: Sequence[Any] | None = None
    targets: Sequence[str] = ()


def read_label(
    problem: OwnColumns,
    tables: Tables,
    names: list[str],
    tags: str | None,
    is_numeric: Callable[[str], bool],
    notations: dict[str, Notation],
    as_written: Collection[str],
) -> Label:
    """Rows that have no label leave their table, and tables that have none leave `tables`.

    `notations` gains those of the label's columns. In those of `as_written`, each spelling counts.
    """
    if tags and len(names) > 1:
        raise GlassrunError(
            f"{option('tags')} reads one column, and {option('label')} names {len(names)}."
        )
    for split, table in [*tables.items()]:
        columns = [table.columns.get(name) for name in names]
        if not any(one and sum(one.counts[Cell.MISSING :]) for one in columns):
            if split == "train":
                raise GlassrunError(f"{table.path} has no rows of data with a {names[0]!r}.")
            problem._leave_out(split, tables)
    if tags:
        notations[names[0]] = Notation(separator=tags)
        return _tags(tables, names[0], tags)
    keep_labelled(tables, names, Cell.EMPTY)
    numeric = [*filter(is_numeric, names)]
    # Among words, NA may be a class. Among numbers it is a missing label.
    keep_labelled(tables, numeric, Cell.MISSING)
    notations |= {name: number_notation(tables["train"], name, notations) for name in numeric}
    of_numbers = {name: notations[name] for name in numeric}
    if len(names) > 1:
        return _several(problem, tables, names, of_numbers)
    return _one(problem, tables, names[0], of_numbers, as_written)


def numbers_in(table: Table, name: str, known: Mapping[str, Notation]) -> NDArray[Any]:
    """Classes such as 20240101 need more digits than float32 has."""
    return table.column(name, EXACT, number_notation(table, name, known))


def truths_in(table: Table, name: str) -> NDArray[Any]:
    texts = table.column(name, TEXT).tolist()
    for text in (text for text in texts if text.lower() not in _TRUTHS):
        raise GlassrunError(
            f"Several labels must each be a number, or yes or no, and {name!r} holds "
            f"{text!r:.40}. Train a model of its own for that label."
        )
    return np.array([_TRUTHS[text.lower()] for text in texts])


def tags_in(table: Table, name: str, separator: str) -> list[set[str]]:
    return [_pieces(text, separator) for text in table.column(name, TEXT).tolist()]


def keep_labelled(tables: Tables, names: Sequence[str], absent: Cell) -> None:
    """Leave out the rows in which one of these columns is empty or `absent`."""
    for table in tables.values():
        table.require(names)
        kept = np.ones(len(table), bool)
        for name in names:
            kept &= table.kinds(name) > absent
        if not kept.any():
            raise GlassrunError(f"{table.path} has no row with a value for every label.")
        if not kept.all():
            warn(
                f"{table.path}: left out the rows that have no label ({(~kept).sum():,}). The "
                f"first is row {table.row_numbers()[~kept][0]}."
            )
            table.keep(kept)


def _one(
    problem: OwnColumns,
    tables: Tables,
    name: str,
    numeric: Mapping[str, Notation],
    as_written: Collection[str],
) -> Label:
    def read(feature: Feature) -> tuple[dict[str, NDArray[Any]], dict[str, Tally]]:
        if feature is EXACT:
            found = {split: numbers_in(table, name, numeric) for split, table in tables.items()}
        else:
            found = {split: table.column(name, TEXT) for split, table in tables.items()}
            (spellings := Tally(MAX_CLASSES)).add(found["train"])
            if name not in as_written:
                spellings.keep_usual_spellings(name)
            respell = Spellings(sorted(spellings.counts))
            found = {split: each_of(texts, respell) for split, texts in found.items()}
        tallies = {split: Tally(MAX_CLASSES) for split in found}
        for split, tally in tallies.items():
            tally.add(found[split])
        problem._leave_out_withheld(tallies, tables)
        return {split: found[split] for split in tallies}, tallies

    found, tallies = read(EXACT if numeric else TEXT)
    if numeric and _merges(problem, tables, name, joined(tallies)):
        found, tallies = read(TEXT)
    if not numeric:
        _warn_of_tags(name, tallies["train"])
    if (classes := problem._classes(name, tallies)) is None:
        return Label(name, Feature("float32"), found)
    stored = {split: class_positions(values, classes) for split, values in found.items()}
    return Label(name, Feature("int64"), stored, classes)


def _merges(problem: OwnColumns, tables: Tables, name: str, numbers: Tally) -> bool:
    """Whether reading the label as a number makes one class of two, as of 3.1 and 3.10."""
    if numbers.overflowed or not problem._numbers_are_classes(numbers):
        return False
    texts = {text for table in tables.values() for text in table.column(name, TEXT).tolist()}
    spellings = {re.sub(r"\.0*$|,0{0,2}$", "", text) for text in texts}
    if merges := len(spellings) > len(numbers.counts):
        warn(
            f"{name!r} writes one number in several ways, which are kept as separate classes: "
            f"{first_few(sorted(spellings))}. Write it one way, or pass "
            f"{option('categorical', name)}."
        )
    return merges


def _pieces(text: str, separator: str) -> set[str]:
    """Lists that Python or JSON printed, such as ['a', 'b'], lose their brackets and quotes."""
    listed = text.startswith("[") and text.endswith("]")
    pieces = (text[1:-1] if listed else text).split(separator)
    return {piece.strip().strip("'\"" * listed) for piece in pieces} - {""}


def _warn_of_tags(name: str, tally: Tally) -> None:
    for separator in "|;,":
        lists = {text: _pieces(text, separator) for text in tally.counts}
        alone = {tag for tags in lists.values() if len(tags) == 1 for tag in tags}
        for text in (text for text, tags in lists.items() if len(tags & alone) > 1):
            warn(
                f"{name!r} looks like a list of tags, and {text!r:.40} is taken for one class. "
                f"If a row can have several, pass {option('tags', separator)}."
            )
            return


def _tags(tables: Tables, name: str, separator: str) -> Label:
    rows = {split: tags_in(table, name, separator) for split, table in tables.items()}
    tags = sorted({tag for lists in rows.values() for one in lists for tag in one})
    if len(tags) > _MOST_TAGS:
        raise GlassrunError(f"{name!r} has {len(tags):,} tags, and the limit is {_MOST_TAGS:,}.")
    if not tags:
        raise GlassrunError(f"{name!r} holds no tags.")
    places = {tag: at for at, tag in enumerate(tags)}
    stored = {split: np.zeros((len(lists), len(tags)), np.uint8) for split, lists in rows.items()}
    for split, lists in rows.items():
        for row, one in zip(stored[split], lists, strict=True):
            row[[places[tag] for tag in one]] = 1
    return Label(name, Feature("uint8", (len(tags),)), stored, tags)


def _several(
    problem: OwnColumns, tables: Tables, names: list[str], numeric: Mapping[str, Notation]
) -> Label:
    def column(table: Table, name: str) -> NDArray[Any]:
        return numbers_in(table, name, numeric) if name in numeric else truths_in(table, name)

    found = {s: np.stack([column(t, name) for name in names], 1) for s, t in tables.items()}
    binary = all(np.isin(values, (0, 1)).all() for values in found.values())
    if problem.task == "classification" and not binary:
        raise GlassrunError(f"To be classes, {', '.join(names)} must each hold only 0 and 1.")
    name, shape = ",".join(names), (len(names),)
    if binary and problem.task != "regression":
        stored = {split: values.astype(np.uint8) for split, values in found.items()}
        return Label(name, Feature("uint8", shape), stored, names)
    return Label(name, Feature("float32", shape), found, targets=names)
