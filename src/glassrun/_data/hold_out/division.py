"""Puts the experiments together: what belongs together, what drifts, and so who is held out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._data.hold_out import sides
from glassrun._data.hold_out.copies import near_copies
from glassrun._data.hold_out.drift import drift
from glassrun._data.hold_out.keys import Keys, first_alike, first_linked, keys_of, told_apart
from glassrun._data.hold_out.sketch import Matrix, Sketch
from glassrun._util.errors import GlassrunError, log, option

_MOST_COPIES = 32
MOST_IN_FOLDS, _MOST_ROWS_IN_FOLDS = 2500, 10_000  # The first counts each group once.


@dataclass(frozen=True, kw_only=True)
class Structure:
    """What a table's columns say of its rows."""

    together: bool = True
    """Whether copies stay on one side."""
    groups: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """One column, or none. A row with "" there is in no group."""
    times: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """The columns to try for drift."""
    must_follow_time: bool = False
    trained_on: Keys | None = None
    """Those of the examples that an earlier model has learnt."""


@dataclass(frozen=True)
class Division:
    sides: sides.Sides
    rule: str
    """Data made by one rule agrees on each example's side. It is "" if other examples count too."""
    has_folds: bool = False


def divide(
    sketch: Sketch, targets: Matrix | None, structure: Structure, share: float, seed: int
) -> Division:
    keys, has_near_copies = _joined(sketch, targets, structure)
    if (keys == keys[0]).all():
        raise GlassrunError("All the examples belong together, so none can be held out.")
    if time := _drifting(sketch, targets, structure, keys):
        found = sides.by_time(structure.times[time], keys, share, seed)
        if spare := int((found == sides.SPARE).sum()):
            log.info(f"{spare:,} rows would join the two sides, and go to the split 'spare'.")
    else:
        found = sides.by_chance(keys, share, seed)
    if structure.trained_on is not None and sketch.tells_copies:
        known = np.isin(keys, keys[np.isin(sketch.keys, structure.trained_on)])
        found[known & (found == sides.HELD)] = 1
    if not ((found == sides.HELD).any() and (found > sides.HELD).any()):
        raise GlassrunError(f"No examples are left to hold out. Give {option('eval_source')}.")
    is_few = len(keys) <= _MOST_ROWS_IN_FOLDS and len(np.unique(keys)) <= MOST_IN_FOLDS
    rule = f"{share:.4g} by seed {seed}, grouped by {[*structure.groups] or structure.together}"
    return Division(found, "" if time or has_near_copies else rule, has_folds=is_few and not time)


def _joined(sketch: Sketch, targets: Matrix | None, structure: Structure) -> tuple[Keys, bool]:
    """The examples that belong together take the key of the first of them."""
    size, rows = len(sketch.keys), np.arange(len(sketch.keys))
    # Equal rows that come by chance will come again in new data, and are no copies.
    are_copies = structure.together and sketch.tells_copies
    firsts = first_alike(sketch.keys)
    # Nor are those of an example that makes up much of the data.
    is_common = np.bincount(firsts)[firsts] > min(max(_MOST_COPIES, size / 100), size / 4)
    keys = told_apart(sketch.keys, is_common | (not are_copies))
    links = [(rows, first_alike(keys))]
    copies = np.count_nonzero(links[0][1] != rows)
    for groups in structure.groups.values():
        keys = np.where(groups == "", keys, keys_of(groups))
        links.append((rows, first_alike(keys)))
    near = []
    if are_copies and targets is not None and sketch.stride == 1:
        # What is together already would pass for the gain of near-copies.
        alone = np.intersect1d(firsts, first_alike(keys))
        found = near_copies(sketch.vectors()[alone], targets[alone])
        near = [(alone[a], alone[b]) for a, b in found]
    copies += np.count_nonzero(first_linked(size, near) != rows) if near else 0
    if copies >= size / 100:
        what = "copies or near-copies" if near else "copies"
        log.info(
            f"{copies:,} examples are {what} of others, and stay on one side of the split with "
            f"them. {option('stratify', True)} would split by chance alone."
        )
    firsts = first_linked(size, [*links, *near])
    if structure.groups and np.bincount(firsts).max() > size / 3:  # Copies have chained the groups.
        return keys, False
    return keys[firsts], bool(near)


def _drifting(
    sketch: Sketch, targets: Matrix | None, structure: Structure, keys: Keys
) -> str | None:
    if structure.must_follow_time:
        return next(iter(structure.times))
    if targets is None or not structure.times:
        return None
    some, vectors = slice(None, None, sketch.stride), sketch.vectors(without=structure.times)
    shares = {
        name: drift(times[some], vectors, targets[some], keys[some])
        for name, times in structure.times.items()
    }
    name = max(shares, key=shares.__getitem__, default=None)
    if name is None or not shares[name]:
        return None
    log.info(
        f"The label drifts with {name!r}: knowing other rows of the same time removes "
        f"{shares[name]:.0%} of a simple model's error. So the latest rows are held out. To split "
        f"by chance, give {option('split_by_time', 'none')}."
    )
    return name
