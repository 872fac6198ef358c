"""`suspects`: the training examples whose labels are likeliest to be wrong."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from glassrun._core.program import Program, Setup, ask
from glassrun._data.readers.examples import Examples, examples_of
from glassrun._runs.past import all_checkpoints
from glassrun._runs.recorded import is_recording
from glassrun._runs.run import best_step_of
from glassrun._torch.devices import CPU
from glassrun._util.errors import GlassrunError
from glassrun.debug._answers import (
    Answers,
    answers_to,
    form_of,
    joined,
    log_probabilities,
    look_at,
    refuse_contrast,
)
from glassrun.debug._commands import with_script
from glassrun.debug._criteria import Call
from glassrun.debug._errors.held_out import alone
from glassrun.debug._examples import Example, Viewer, class_name, sources_of
from glassrun.debug._replay import Replay, Subject, can_rebuild, replaying, store_of
from glassrun.debug._shown import Result, render

_PARTS, _RIVALS, _MOST_SHOWN = 5, 31, 24


@dataclass(kw_only=True, eq=False, repr=False)
class Suspects(Result):
    """Every training example, the likeliest to be mislabelled first. The lists have that order."""

    examples: list[int]
    """Each example's index in the reader's source."""
    sources: list[str] | None
    """The name of each example's source, if the data is a `Mixture`."""
    places: list[str] | None
    """Where each is in your own data, such as its file and line, if that is known."""
    ids: list[str] | None
    """Each one's identifier, if it comes from a table that has a column of those."""
    scores: list[float]
    """For a classifier, 0 to 1, and over 0.5 if the model prefers another class. Else the loss."""
    labels: list[str] | None
    """The class that each example is labelled with, or None if the model is no classifier."""
    preferred: list[str] | None
    """The class that the model prefers for each example, or None if it is no classifier."""
    steps: list[int]
    """The steps whose weights were asked."""
    summary: str
    """What was found, in a sentence or two."""
    _shown: list[Example]

    def _lines(self) -> list[str]:
        return [
            self.summary,
            *[""] * bool(self._shown),
            *(line for one in self._shown[:10] for line in one.lines(sketch=False)),
        ]

    def _repr_html_(self) -> str:
        return render("suspects.html", suspects=self)


def suspects(run: Subject) -> Suspects:
    """Rank the training examples by how firmly the model disagreed with their labels.

        print(suspects(trainer))

    `run` is a Trainer, built as for training, or the Run of a registered model. Given time, a
    model memorises wrong labels too, so its opinions at four points of training are averaged.
    If the loss is not a classifier's, the examples are ranked by their loss.
    """
    if is_recording((store := store_of(run)).read_config()) and not can_rebuild(run):
        raise GlassrunError(
            with_script(store, "Examples are ranked by the model. For that", "suspects")
        )
    return ask(run, _suspects)


def _suspects(run: Subject) -> Suspects:
    with replaying(run) as replay:
        return rank_examples(replay)


def rank_examples(replay: Replay) -> Suspects:
    setup, steps = replay.program.setup, _steps_to_ask(replay)
    data, viewer = _plain_data(setup), Viewer(setup)
    count, opinions, scores = data.count, _Opinions(data.count), np.zeros(data.count)
    for step in steps:
        replay.seek(step)
        if answers := _look(replay.program, data, opinions):
            scores[answers.examples] += answers.losses / len(steps)
    at = f"at {'steps' if steps[1:] else 'step'} {', '.join(map(str, steps))}"
    names = None
    if answers:
        summary = f"The {count:,} examples by their mean loss {at}, the hardest first."
    else:
        totals = opinions.totals.astype(np.float64) / len(steps)
        margins = totals[:, 1:].max(1) - totals[:, 0]
        scores = np.where(opinions.labels >= 0, (1 + np.tanh(margins / 2)) / 2, 0)
        best = opinions.classes[np.arange(count), totals.argmax(1)]
        names = [[class_name(setup, k) for k in each.tolist()] for each in (opinions.labels, best)]
        disputed = np.count_nonzero(scores > 0.5)
        summary = (
            f"The model prefers another label for {f'{disputed:,}' if disputed else 'none'} of the "
            f"{count:,} examples, on average {at}."
            + " The likeliest to be wrong come first."
            * bool(disputed)
        )
    if broken := np.count_nonzero(np.isnan(scores)):
        summary += f" Before them are the {broken:,} for which the model gives NaN."
    order = np.argsort(-np.nan_to_num(scores, nan=np.inf), kind="stable").tolist()
    first = [one for one in order[:_MOST_SHOWN] if not (names and scores[one] <= 0.5)]
    shown = []
    for number, batch in alone(data.data, first, CPU).items():
        if answers:
            place = int(answers.examples.searchsorted(number))
            shown.append(
                viewer.answered(batch, replace(answers, losses=scores[answers.examples]), place)
            )
        elif names:
            shown.append(
                viewer.show(batch, 0, _remark(scores[number], *(k[number] for k in names)))
            )
    origins = [*map(viewer.places.of, order)] if viewer.places.of(order[0]) else []
    ids = [
        next((v for v in one.cells.values() if isinstance(v, str)), "") for one in origins if one
    ]
    return Suspects(
        examples=order,
        sources=sources_of(setup, order),
        places=[str(one or "") for one in origins] or None,
        ids=ids if any(ids) and len(ids) == count else None,
        scores=scores[order].tolist(),
        labels=[names[0][number] for number in order] if names else None,
        preferred=[names[1][number] for number in order] if names else None,
        steps=steps,
        summary=summary,
        _shown=shown,
    )


def _remark(score: float, label: str, preferred: str) -> str:
    if np.isnan(score):
        return "the model gives NaN"
    return f"labelled {label}, and the model prefers {preferred} ({score:.2f})"


def _plain_data(setup: Setup) -> Examples:
    """A recipe's augmentation is left out. A script's may be all that makes its batches fit."""
    if data := examples_of(setup.plain_data() if setup.plain_data else setup.data):
        return data
    data_is = f"The data, a {type(setup.data).__name__}," if setup.data != () else "The data"
    raise GlassrunError(
        f"{data_is} has no numbered examples to rank. That takes an "
        "InputReader, or a DataLoader over a dataset with a length."
    )


def _steps_to_ask(replay: Replay) -> list[int]:
    """The end of each fifth of the run but the first, after which the model knows too little.

    A checkpoint near such a step takes its place, which saves a replay. After its best step, a
    run of `fit` only memorises, so it ends there.
    """
    last = replay.check_step(best_step_of(replay.store, replay.store.read_config()) or replay.last)
    kept, steps = [step for step in all_checkpoints(replay.store) if 0 < step <= last], set()
    for look in range(2, _PARTS + 1):
        wanted = -(-last * look // _PARTS)
        nearest = min(kept, key=lambda step: abs(step - wanted), default=wanted)
        steps.add(nearest if abs(nearest - wanted) <= last / _PARTS / 2 else wanted)
    return sorted(steps)


class _Opinions:
    """The model's log-probabilities of each example's label and of its rivals, added up.

    The rivals are the other classes that the first look finds likeliest.
    """

    def __init__(self, count: int) -> None:
        self.labels, self.classes = np.full(count, -1), np.zeros((count, 0), np.int32)
        self.totals, self.is_first = np.zeros((count, 0), np.float32), True

    def add(self, examples: Any, call: Call) -> None:
        assert call.places
        logs, rows = log_probabilities(call).clamp_min(-69), call.places[0].cpu().numpy()
        labels = (call.labels > 0.5 if call.family == "decisions" else call.labels).long()
        examples, width = examples[rows], min(1 + _RIVALS, logs.size(1))
        if width > self.classes.shape[1]:
            self.classes = np.zeros((len(self.labels), width), np.int32)
            self.totals = np.zeros(self.classes.shape, np.float32)
        if self.is_first:
            own = (labels * call.counts)[:, None]
            ranked = logs.nan_to_num(0).scatter(1, own, torch.inf).topk(width)[1]
            self.classes[examples] = ranked.cpu().numpy()
            self.labels[examples] = labels.where(call.counts, -1).cpu().numpy()
        classes = torch.from_numpy(self.classes[examples]).to(logs.device, torch.int64)
        self.totals[examples] += logs.gather(1, classes).cpu().numpy()


def _look(program: Program, data: Examples, opinions: _Opinions) -> Answers | None:
    """A classifier's word is added to the `opinions`. Any other model's answers are given."""
    parts, classifies = list[Answers](), None
    with closing(data.once(program.device)) as batches:
        for batch in batches:
            loss, call = look_at(program, batch)
            if classifies is None:
                refuse_contrast(program, batch, call)
                form = call and form_of(call, batch, program.setup)
                classifies = data.may_share_classes and form == "class"
            if classifies and call:
                opinions.add(batch.examples, call)
            else:
                parts.append(answers_to(program, batch, loss, call))
    opinions.is_first = False
    return joined(parts) if parts else None
