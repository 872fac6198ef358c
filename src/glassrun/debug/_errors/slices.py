"""The slices of the held-out examples on which a model is worst."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._core.program import Setup
from glassrun._data.kinds import arrays_of
from glassrun.debug._answers import ERRORS, Answers
from glassrun.debug._errors import intervals
from glassrun.debug._errors.columns import LENGTH
from glassrun.debug._errors.search import CHANCE, Condition, highest, rows_of
from glassrun.debug._examples import class_name, written_date, written_number

_CLASS = "the class"


@dataclass(kw_only=True)
class Slice:
    """Some examples, and the mean of an error over them."""

    description: str
    """Such as "age is 41 to 58 and region is north"."""
    columns: list[str]
    count: int
    value: float
    interval: tuple[float, float]
    """It is at 95%, and takes no account of the search."""
    elsewhere: float
    """The mean over all the other examples."""


def weak_slices(answers: Answers, setup: Setup) -> list[Slice]:
    if answers.form not in ERRORS:
        return []
    return [*slices_of(answers, setup, answers.errors, intervals.of_error)]


def slices_of(
    answers: Answers,
    setup: Setup,
    values: NDArray[Any],
    interval: Callable[[NDArray[Any]], tuple[float, float]],
    sign: int = 1,
    chance: float = CHANCE,
) -> Iterator[Slice]:
    """Where `sign * values` is highest."""
    known = (answers.counts > 0) & np.isfinite(values)
    answers, values = answers.only(known), values[known]
    columns = dict(answers.columns)
    for name in [name for name in columns if LENGTH + name in columns]:  # A word, or a text?
        is_word = len(set(columns[name])) < len(values) / 2
        del columns[LENGTH + name if is_word else name]
    searches = [(columns, chance * 4 / 5)]
    # Classes come apart, and last: the rare class of two is nearly always the harder.
    if answers.form == "class":
        names = (class_name(setup, one) for one in answers.labels.astype(int).tolist())
        searches.append(({_CLASS: np.fromiter(names, object)}, chance / 5))
    dates = getattr(arrays_of(setup.kind), "dates", ())
    columns = {name: one for own, _ in searches for name, one in own.items()}
    for conditions in (found for one in searches for found in highest(sign * values, *one)):
        rows = rows_of(conditions)
        words = (_worded(one, columns[one.column], one.column in dates) for one in conditions)
        yield Slice(
            description=" and ".join(words),
            columns=[one.column for one in conditions],
            count=int(rows.sum()),
            value=float(values[rows].mean()),
            interval=interval(values[rows]),
            elsewhere=float(values[~rows].mean()),
        )


def _worded(condition: Condition, values: NDArray[Any], is_date: bool) -> str:
    name, own = condition.column, values[condition.rows]
    if values.dtype == object:
        return f"{name} is {own[0] or 'empty'}"
    if np.isnan(own[0]):
        return f"{name} is missing"
    low, high = map(written_date if is_date else written_number, (own.min(), own.max()))
    is_first, is_last = own.min() == np.nanmin(values), own.max() == np.nanmax(values)
    if low == high:
        return f"{name} is {low}"
    if is_first != is_last:
        return f"{name} is {f'at most {high}' if is_first else f'at least {low}'}"
    return f"{name} is {low} to {high}"


def figure_of(answers: Answers, sign: str = "") -> Callable[[float], str]:
    """How its errors are written."""
    is_share = answers.form in ("class", "labels")
    return lambda value: format(value, sign + (".1%" if is_share else ".4g"))


def slice_line(one: Slice, figure: Callable[[float], str]) -> str:
    low, high = map(figure, one.interval)
    return (
        f"{one.description}: {figure(one.value)} ({low} to {high}) in {one.count:,} examples, "
        f"and {figure(one.elsewhere)} elsewhere"
    )


def slice_lines(slices: list[Slice], answers: Answers) -> list[str]:
    if not slices:
        return [f"In no slice of the examples is the {ERRORS[answers.form]} clearly higher."]
    lines = (f"  {slice_line(one, figure_of(answers))}" for one in slices)
    return [f"The {ERRORS[answers.form]} is highest in these slices, with 95% intervals:", *lines]
