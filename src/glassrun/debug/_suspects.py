"""`suspects`: the training examples whose labels are likeliest to be wrong."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassrun._core.batch import Batch
from glassrun._core.program import Program, Setup, ask
from glassrun._data.readers.examples import Examples, examples_of
from glassrun._runs.past import all_checkpoints
from glassrun._runs.recorded import is_recording
from glassrun._torch.devices import CPU
from glassrun._util.errors import GlassrunError
from glassrun.debug._commands import with_script
from glassrun.debug._examples import Example, Viewer, sources_of
from glassrun.debug._measure import class_probabilities, row_figures
from glassrun.debug._replay import Replay, Subject, can_rebuild, replaying, store_of
from glassrun.debug._shown import Result, render

_PARTS, _FEWEST_SHOWN, _MOST_SHOWN = 5, 6, 24


@dataclass(kw_only=True, eq=False, repr=False)
class Suspects(Result):
    """Every training example, the likeliest to be mislabelled first. The lists have that order."""

    examples: list[int]
    """Each example's index in the reader's source."""
    sources: list[str] | None
    """The name of each example's source, if the data is a `Mixture`."""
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
            "",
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
    data = _plain_data(replay.program.setup)
    count, viewer, steps = data.count, Viewer(replay.program.setup), _steps_to_ask(replay)
    totals: Any = 0
    for step in steps:
        replay.seek(step)
        figures, labels = _look(replay.program, data, count)
        totals = totals + figures / len(steps)
    at = f"at {'steps' if steps[1:] else 'step'} {', '.join(map(str, steps))}"
    if labels is None:
        scores, names = totals, None
        summary = f"The {count:,} examples by their mean loss {at}, the hardest first."
    else:
        rows, known = np.arange(count), (labels >= 0) & (labels < totals.shape[1])
        best, own = totals.argmax(1), totals[rows, labels * known]
        totals[rows, labels * known] = -np.inf
        margins = (totals.max(1) - own).astype(np.float64)
        scores = np.where(known, (1 + np.tanh(margins / 2)) / 2, 0)
        names = [[viewer.class_name(one) for one in each.tolist()] for each in (labels, best)]
        summary = (
            f"The model prefers another label for {np.count_nonzero(scores > 0.5):,} of the "
            f"{count:,} examples, on average {at}. The likeliest to be wrong come first."
        )
    if broken := np.count_nonzero(np.isnan(scores)):
        summary += f" Before them are the {broken:,} for which the model gives NaN."
    order = np.argsort(-np.nan_to_num(scores, nan=np.inf), kind="stable").tolist()
    disputed = np.count_nonzero(~(scores <= 0.5)) if names else count
    shown, first = [], order[: np.clip(disputed, _FEWEST_SHOWN, _MOST_SHOWN)]
    alone = {one.examples[0]: one for one in data.alone(first, CPU) if one.examples is not None}
    for number in (one for one in first if one in alone):
        classes = [each[number] for each in names or ()]
        shown.append(viewer.show(alone[number], 0, _remark(scores[number], *classes)))
    return Suspects(
        examples=order,
        sources=sources_of(replay.program.setup, order),
        scores=scores[order].tolist(),
        labels=[names[0][number] for number in order] if names else None,
        preferred=[names[1][number] for number in order] if names else None,
        steps=steps,
        summary=summary,
        _shown=shown,
    )


def _remark(score: float, label: str | None = None, preferred: str | None = None) -> str:
    if np.isnan(score):
        return "the model gives NaN"
    if label is None:
        return f"loss {score:.4g}"
    opinion = "which the model doubts" if score <= 0.5 else f"and the model prefers {preferred}"
    return f"labelled {label}, {opinion} ({score:.2f})"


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

    A checkpoint near such a step takes its place, which saves a replay.
    """
    last = replay.check_step(replay.last)
    kept, steps = [step for step in all_checkpoints(replay.store) if 0 < step <= last], set()
    for look in range(2, _PARTS + 1):
        wanted = -(-last * look // _PARTS)
        nearest = min(kept, key=lambda step: abs(step - wanted), default=wanted)
        steps.add(nearest if abs(nearest - wanted) <= last / _PARTS / 2 else wanted)
    return sorted(steps)


def _look(program: Program, data: Examples, count: int) -> tuple[Any, Any]:
    """Each example's `[classes]` log-probabilities and its label, or else its loss and None."""
    figures: Any = None
    labels = np.full(count, -1)
    classifies = data.may_share_classes
    with closing(data.once(program.device)) as batches:
        for batch in batches:
            found = class_probabilities(program, batch) if classifies else None
            if figures is None:
                classifies = found is not None
                if found and _classes_are_rows(program, batch, found[0].size(1)):
                    raise GlassrunError(
                        "The loss compares the rows of a batch with each other, as a contrastive "
                        "loss does, so an example has no label or loss of its own to rank it by."
                    )
                figures = np.zeros((count, found[0].size(1)) if found else count, np.float32)
            if found:
                figures[batch.examples] = found[0].clamp_min(1e-30).log().numpy()
                labels[batch.examples] = found[1].numpy()
            else:
                figures[batch.examples] = row_figures(program, batch, gradients=False)[:, 0]
    return figures, labels if classifies else None


def _classes_are_rows(program: Program, batch: Batch, classes: int) -> bool:
    """Whether the number of classes grows with the batch."""
    if classes < batch.rows - 1 or batch.rows == 1:
        return False
    found = class_probabilities(program, batch.picked([*range(batch.rows), 0]))
    return found is not None and found[0].size(1) != classes
