"""Finds the column that says which rows belong together, such as those of one customer."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._data.hold_out.keys import first_alike, keys_of, row_keys
from glassrun._data.hold_out.sketch import Matrix, chance_of_equals, matters

_IDENTIFYING = frozenset({"id", "uid", "uuid", "guid", "no", "nr", "key", "ref", "email", "mrn"})
_ENTITIES = frozenset(
    {"customer", "client", "user", "patient", "subject", "participant", "person", "member"}
    | {"account", "household", "student", "employee", "speaker", "author", "player", "driver"}
    | {"session", "device", "machine", "sensor", "vehicle", "kunde", "group"}
    | {"cust", "acct", "subj", "usr"}
)
# New rows bring the same values of these again, so that a model should learn them.
_RECURRING = frozenset(
    {"zip", "zipcode", "postcode", "postal", "plz", "city", "state", "region", "country", "zone"}
    | {"category", "type", "class", "status", "year", "month", "week", "day", "hour", "age", "of"}
)
# These usually come again too, unless each has its own stretch of rows.
_STOCK = frozenset({"store", "shop", "branch", "product", "item", "sku", "brand", "route"})
_MOST_PAIRED = 8
_FEWEST_NAMED, _FEWEST_UNNAMED, _LEAST_GAIN = 10, 40, 0.05


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]{2,}(?![a-z])|[A-Za-z][a-z]*", name)]


def is_named_as_one(name: str) -> bool:
    """As customer, CustomerId or account_number, and not as customer_age."""
    words = _words(name)
    if not words or (_RECURRING | _STOCK).intersection(words):
        return False
    last = words[-1]
    of_entity = last in ("number", "num", "name", "code") and _ENTITIES.intersection(words)
    return bool(last in _IDENTIFYING or last.removesuffix("id") in _ENTITIES or of_entity)


def identifier(columns: Mapping[str, NDArray[Any]], targets: Matrix | None) -> Sequence[str]:
    """Of several, the one that gives most of the label away. Words are objects, and "" is none."""
    if not columns:
        return ()
    gains, firsts = {}, first_alike(row_keys(dict(columns)))
    is_first = firsts == np.arange(len(firsts))  # Copies share every value, whatever it means.
    alone = (((name,), values) for name, values in columns.items())
    for names, values in itertools.chain(alone, _pairs(columns, is_first)):
        name = names[0] if len(names) == 1 else ""
        is_filled = values != "" if values.dtype == object else ~np.isnan(values)
        rows = np.flatnonzero(is_filled & (is_first | is_named_as_one(name)))
        groups = first_alike(keys_of(values[rows]))
        counts, named = np.bincount(groups, minlength=1), is_named_as_one(name)
        distinct = np.count_nonzero(counts)
        if distinct < (_FEWEST_NAMED if named else _FEWEST_UNNAMED) or distinct == len(rows):
            continue
        if counts.max() > (0.25 if named else 0.05) * len(values):
            continue
        each = (
            np.zeros(0)
            if targets is None
            else _gains(values[rows], groups, targets.take(rows, axis=0))
        )
        is_telling = matters(each, len(values), _LEAST_GAIN)
        if named or (is_telling and _may_be_one(name, values[rows], groups)):
            gain = float(each.sum()) / 1.2 ** len(names) if is_telling else -distinct
            gains[names] = (named, is_telling, gain)
    return max(gains, key=gains.__getitem__, default=())


def _pairs(
    columns: Mapping[str, NDArray[Any]], rows: NDArray[np.bool_]
) -> Iterator[tuple[tuple[str, ...], NDArray[Any]]]:
    """Two numbers, such as an age and an income, that come together far more often than by chance.

    Each pair is one column of ranks.
    """
    numbers = {k: one for k, one in columns.items() if one.dtype != object}
    ranks = {k: np.unique(one, return_inverse=True)[1] for k, one in numbers.items()}
    counts = {name: int(one.max()) + 1 for name, one in ranks.items()}
    repeated = sorted(
        (k for k in ranks if 1 < counts[k] < rows.sum() / 1.8), key=lambda k: -counts[k]
    )
    alone = {name: chance_of_equals(ranks[name][rows]) for name in repeated[:_MOST_PAIRED]}
    for a, b in itertools.combinations(alone, 2):
        both = ranks[a] * counts[b] + ranks[b]
        if 3 * alone[a] * alone[b] < chance_of_equals(both[rows]) < 0.8 * alone[a]:
            yield (a, b), np.where(np.isnan(numbers[a] + numbers[b]), np.nan, both)


def _may_be_one(name: str, values: NDArray[Any], groups: NDArray[Any]) -> bool:
    """Numbers and codes may. Plain words are categories, unless each fills a stretch of rows."""
    if _RECURRING.intersection(_words(name)) or len(np.unique(groups)) > len(groups) / 1.8:
        return False
    if values.dtype == object and np.mean([len(one.split()) for one in values[:1000]]) > 3:
        return False
    is_code = (
        values.dtype != object or np.mean([bool(re.search(r"\d", v)) for v in values[:1000]]) > 0.9
    )
    if is_code and not _STOCK.intersection(_words(name)):
        return True
    return bool(np.count_nonzero(np.diff(groups)) < 1.2 * len(np.unique(groups)))


def _gains(values: NDArray[Any], groups: NDArray[Any], targets: Matrix) -> NDArray[Any]:
    """How much better a row of the same value tells the label than one of the next value does."""
    chance = np.random.default_rng(0).permutation(len(values))
    ranks = chance[groups] if values.dtype == object else np.unique(values, return_inverse=True)[1]
    order = np.argsort(ranks * len(values) + chance)
    same = np.diff(groups[order]) == 0
    steps = np.diff(targets.take(order, axis=0), axis=0)
    errors = np.einsum("ij,ij->i", steps, steps)
    # Each pair within a value is set against the pair across its border.
    borders = errors[~same]
    if len(borders) < 10:
        return np.zeros(0)
    within = np.cumsum(~same)[same]
    across = borders[np.minimum(within, len(borders) - 1)]
    return np.asarray(np.bincount(within, across - errors[same])[np.bincount(within) > 0])
