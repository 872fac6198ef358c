"""`compare`: two runs' models on the same examples."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from glassrun._core.program import Setup, ask
from glassrun._data.hold_out.keys import keys_of, row_keys, told_apart
from glassrun._torch.devices import CPU
from glassrun._util.errors import GlassrunError
from glassrun.debug._answers import ERRORS, Answers, mean_of
from glassrun.debug._errors import intervals
from glassrun.debug._errors.held_out import alone, answers_of, become_answering, held_out_of
from glassrun.debug._errors.slices import Slice, figure_of, slice_line, slices_of
from glassrun.debug._examples import Example, Viewer
from glassrun.debug._replay import Subject, replaying
from glassrun.debug._shown import Result

_MOST_LISTED, _MOST_SHOWN = 10, 3


@dataclass(kw_only=True, eq=False, repr=False)
class Comparison(Result):
    """Two models, A and B, on the same examples. Print it to read everything."""

    metric: str
    """What is compared: an error rate, an absolute error or the loss. Lower is better."""
    count: int
    """The number of examples that both runs held out."""
    a: float
    """A's value of the metric."""
    b: float
    """B's value of the metric."""
    difference: float
    """B's value less A's."""
    interval: tuple[float, float]
    """The difference's paired interval, at 95%."""
    better: Literal["a", "b"] | None
    """The better model, or None if the difference could be chance."""
    verdict: str
    """That, in a sentence."""
    improved: list[int]
    """The examples on which B gains most, by their index in A's evaluation data."""
    worsened: list[int]
    """The examples on which B loses most."""
    slices: list[Slice]
    """Where the difference is really other than elsewhere."""
    notes: list[str]
    """Examples that were left out, and anything that casts doubt on the models."""
    _text: list[str] = field(default_factory=list)
    _shown: dict[str, list[Example]] = field(default_factory=dict)

    def _lines(self) -> list[str]:
        lines = list(self._text)
        for caption, shown in self._shown.items():
            lines += ["", caption] * bool(shown)
            lines += [line for one in shown for line in one.lines(sketch=False)]
        return lines + [line for note in self.notes for line in ("", note)]


class _Side(NamedTuple):
    answers: Answers
    labels: list[str]  # By name, since two runs may number their classes differently
    remarks: list[str]
    places: list[str]  # Empty unless each example has its own
    setup: Setup
    notes: list[str]


def compare(a: Subject, b: Subject) -> Comparison:
    """Score two runs on the same held-out examples, and say whether the difference could be chance.

        print(compare(Run("runs/a"), Run("runs/b")))

    Each is a Trainer, built as for training, or the Run of a registered model. The verdict is
    about these two models. Another seed would give each run another.
    """
    first, second = ask(a, _side), ask(b, _side)
    own, other, notes = _paired(first, second)
    x, y = first.answers.only(own), second.answers.only(other)
    metric, figure = ERRORS.get(x.form, "loss"), figure_of(x)
    before, after = ((one.errors if x.form in ERRORS else one.losses) for one in (x, y))
    if not np.isfinite(changes := after - before).all():
        raise GlassrunError(
            f"{'B' if np.isfinite(before).all() else 'A'} gives NaN for some examples."
        )
    means = mean_of(before, x.counts), mean_of(after, x.counts)
    difference = means[1] - means[0]
    # Tokens of one example are not independent, so each example is one observation.
    is_even = not np.ptp(x.counts)
    spread = (
        changes if is_even else difference + (changes - difference) * x.counts / x.counts.mean()
    )
    low, high = intervals.of_difference(spread)
    better: Any = "b" if high < 0 else "a" if low > 0 else None
    verdict = f"{str(better).upper()} is better, and chance is unlikely to explain it."
    verdict = verdict if better else "The difference could be chance."
    slices = [
        one
        for sign in (1, -1)
        for one in slices_of(x, first.setup, changes, intervals.of_difference, sign, chance=0.025)
    ]
    order = np.lexsort((y.losses - x.losses, changes))
    improved, worsened = (
        [at for at in rows[:_MOST_LISTED].tolist() if sign * changes[at] > 0]
        for sign, rows in ((-1, order), (1, order[::-1]))
    )
    signed = figure_of(x, "+")
    text = [
        f"On the same {len(own):,} held-out examples, the {metric} is {figure(means[0])} for A and "
        f"{figure(means[1])} for B.",
        f"B less A is {signed(difference)}, with a 95% interval of {signed(low)} to {signed(high)}."
        f" {verdict}",
    ]
    if x.form == "class":
        text.append(f"B mends {(changes < 0).sum():,} answers, and spoils {(changes > 0).sum():,}.")
    text += ["", "The difference is other than elsewhere in these slices:"] * bool(slices)
    text += [f"  {slice_line(one, signed)}" for one in slices]
    remarks = {
        int(x.examples[at]): f"A {first.remarks[own[at]]}, and B {second.remarks[other[at]]}"
        for at in improved[:_MOST_SHOWN] + worsened[:_MOST_SHOWN]
    }
    cards, numbers = ask(a, _shown, remarks), (x.examples[improved], x.examples[worsened])
    return Comparison(
        metric=metric,
        count=len(own),
        a=means[0],
        b=means[1],
        difference=difference,
        interval=(low, high),
        better=better,
        verdict=verdict,
        improved=numbers[0].tolist(),
        worsened=numbers[1].tolist(),
        slices=slices,
        notes=notes + first.notes + second.notes,
        _text=text,
        _shown={
            f"B {word} most on these:": [cards[one] for one in some.tolist() if one in cards]
            for word, some in zip(("gains", "loses"), numbers, strict=True)
        },
    )


def _side(run: Subject) -> _Side:
    with replaying(run, quietly=True) as replay:
        become_answering(replay)
        setup = replay.program.setup
        answers = answers_of(replay.program, data := held_out_of(setup))
        viewer = Viewer(setup, data)
        origins = [viewer.places.of(number) for number in answers.examples.tolist()]
    labels, remarks = [""] * len(origins), [f"has the loss {one:.4g}" for one in answers.losses]
    if answers.form in ("class", "numbers") and (answers.counts == 1).all():
        labels = [viewer.name_of(answers, one) for one in answers.labels]
        remarks = [f"answers {viewer.name_of(answers, one)}" for one in answers.answers]
    places = [str(one) for one in origins if one and one.is_own]
    is_placed = len(set(places)) == len(origins)
    plain = Setup(kind=setup.kind)
    return _Side(answers, labels, remarks, places * is_placed, plain, replay.notes)


def _paired(a: _Side, b: _Side) -> tuple[NDArray[Any], NDArray[Any], list[str]]:
    """Each side's rows, and a note if some are left out."""
    x, y = a.answers, b.answers
    if x.form != y.form:
        raise GlassrunError("The two runs answer different kinds of question.")
    own, other = _matched(a, b)
    if _have_other_inputs(x.only(own), y.only(other)):
        raise GlassrunError("The two runs hold out other examples: their inputs are unrelated.")
    if not np.array_equal(x.counts[own], y.counts[other]) or (
        x.form == "tokens" and x.classes != y.classes
    ):
        raise GlassrunError(
            "The two runs cut their examples into other tokens, or hold out others."
        )
    scored = x.counts[own] > 0
    note = (
        f"A holds out {len(x.examples):,} examples and B {len(y.examples):,}. Only those that "
        "both hold out are compared."
    )
    return own[scored], other[scored], [note] * (len(own) < max(len(x.examples), len(y.examples)))


def _matched(a: _Side, b: _Side) -> tuple[NDArray[Any], NDArray[Any]]:
    """By the first of these that tells the examples apart, and under which the labels agree."""
    shared = [name for name in a.answers.columns if name in b.answers.columns]
    contents: list[Any] = [
        row_keys({k: one.answers.columns[k] for k in shared}) if shared else [] for one in (a, b)
    ]
    numbers = a.answers.examples, b.answers.examples
    ways: list[Any] = [numbers] * np.array_equal(*numbers)
    ways = [(a.places, b.places), contents, *ways]
    for keys in ways:
        if all(len(one) and len(set(one)) >= 0.9 * len(one) for one in keys):
            first, second = map(_made_distinct, keys)
            _, own, other = np.intersect1d(first, second, return_indices=True)
            agree = np.array([a.labels[i] == b.labels[k] for i, k in zip(own, other, strict=True)])
            if len(own) and (agree.all() or (keys is contents and agree.mean() > 0.9)):
                return own[agree], other[agree]
    raise GlassrunError(
        f"The two runs hold out other examples. Their {len(numbers[0]):,} and {len(numbers[1]):,} "
        "agree neither by line, nor by content, nor by index."
    )


def _made_distinct(keys: Any) -> NDArray[Any]:
    return told_apart(keys_of(np.array(keys, object)), np.ones(len(keys), bool))


def _have_other_inputs(a: Answers, b: Answers) -> bool:
    """Two scripts may scale an input differently, or list the same columns in another order."""
    sides = [[one for one in k.columns.values() if one.dtype != object] for k in (a, b)]
    sides = [[one for one in each if np.isfinite(one).all() and one.std()] for each in sides]
    if not all(sides) or a.columns.keys() != b.columns.keys():
        return False
    first, second = (np.array(each, float) for each in sides)
    return bool(abs(np.corrcoef(first, second)[: len(first), len(first) :]).max() < 0.9)


def _shown(run: Subject, remarks: dict[int, str]) -> dict[int, Example]:
    with replaying(run, quietly=True) as replay:
        data: Iterable[Any] = held_out_of(replay.program.setup)
        viewer, batches = Viewer(replay.program.setup, data), alone(data, [*remarks], CPU)
        return {number: viewer.show(one, 0, remarks[number]) for number, one in batches.items()}
