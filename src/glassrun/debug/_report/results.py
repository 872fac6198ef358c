"""What the run's model makes of held-out data."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from glassrun._core.program import Program
from glassrun._torch.devices import CPU
from glassrun._torch.modules import evaluating
from glassrun._torch.seeding import seed_globals
from glassrun.debug._answers import ERRORS, Answers, mean_of
from glassrun.debug._errors import intervals
from glassrun.debug._errors.held_out import alone, answers_of, become_answering, held_out_of
from glassrun.debug._errors.slices import Slice, figure_of, weak_slices
from glassrun.debug._examples import Example, Viewer, class_name
from glassrun.debug._replay import Replay

_MOST_CLASSES_DRAWN, _MOST_WORST, _BINS, _FEWEST_IN_A_BIN = 20, 8, 10, 20


class Bin(NamedTuple):
    """Of examples to which the model gave a like probability."""

    said: float
    found: float
    interval: tuple[float, float]
    count: int  # type: ignore[assignment]


@dataclass
class Results:
    caption: str
    scores: dict[str, float]  # As thresholds leave them
    worst: list[Example]
    worst_number: int | None
    chance: str | None  # What guess does as well, if one does
    error: str = ""  # Its name, where there are slices
    slices: list[tuple[Slice, list[str]]] = field(default_factory=list)  # With figures as text
    classes: list[str] = field(default_factory=list)
    counts: list[list[int]] = field(default_factory=list)  # [label][prediction]
    all_classes: int = 0
    calibrated: str = ""  # The event whose probability the bins are of
    bins: list[Bin] = field(default_factory=list)


def samples_of(replay: Replay) -> list[str]:
    program = replay.program
    if not program.setup.write_samples:
        return []
    become_answering(replay)
    seed_globals(0, program.device)
    with evaluating(program.model):
        return program.setup.write_samples(program.model)


def results_of(replay: Replay) -> Results:
    step, setup = become_answering(replay), replay.program.setup
    answers = answers_of(replay.program, data := held_out_of(setup), setup.held_out_batches)
    answers = answers.only(answers.counts > 0)
    figure, count = figure_of(answers), len(answers.examples)
    error, caption = mean_of(answers.errors, answers.counts), f"of {count:,} held-out examples"
    if answers.form == "class":
        caption = f"{count - int(answers.errors.sum()):,} {caption} are right"
    elif answers.form in ERRORS:
        caption = f"the {ERRORS[answers.form]} {caption} is {figure(error)}"
    else:
        caption = f"the mean loss {caption} is {mean_of(answers.losses, answers.counts):.4g}"
    is_wrong = (answers.errors != 0) | (answers.form == "tokens")
    order = np.argsort(-np.nan_to_num(answers.losses, nan=np.inf), kind="stable")
    worst = {int(answers.examples[at]): at for at in order[is_wrong[order]][:_MOST_WORST]}
    viewer, batches = Viewer(setup, data), alone(data, [*worst], CPU)
    results = Results(
        caption=f"With the weights of step {step:,}, {caption}.",
        scores={"accuracy": 1 - error} if setup.thresholds else {},
        worst=[viewer.answered(batches[k], answers, at) for k, at in worst.items() if k in batches],
        worst_number=next(iter(worst), None),
        chance=_guess_as_good(answers),
        error=ERRORS.get(answers.form, ""),
    )
    for one in weak_slices(answers, setup):
        results.slices.append((one, [*map(figure, (one.value, *one.interval, one.elsewhere))]))
    if answers.form == "class":
        _add_confusion(results, answers, replay.program)
        _add_calibration(results, answers.only(np.isfinite(answers.chances)), replay.program)
    return results


def _add_confusion(results: Results, answers: Answers, program: Program) -> None:
    labels, chosen, size = answers.labels.astype(int), answers.answers.astype(int), answers.classes
    wrong = labels != chosen
    mistakes = np.bincount(labels, wrong, size) + np.bincount(chosen, wrong, size)
    drawn = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES_DRAWN])
    results.classes = [class_name(program.setup, one) for one in drawn.tolist()]
    results.counts = [
        np.bincount(chosen[labels == k], minlength=size)[drawn].tolist() for k in drawn
    ]
    results.all_classes = size


def _add_calibration(results: Results, answers: Answers, program: Program) -> None:
    said, happened, results.calibrated = answers.chances, answers.errors == 0, "the answer is right"
    if answers.classes == 2:
        said, happened = np.where(answers.answers == 1, said, 1 - said), answers.labels == 1
        results.calibrated = f"the class is {class_name(program.setup, 1)}"
    if count := min(_BINS, len(said) // _FEWEST_IN_A_BIN):
        for rows in np.array_split(np.argsort(said, kind="stable"), count):
            interval = intervals.of_share(happened[rows].sum(), len(rows))
            results.bins.append(Bin(said[rows].mean(), happened[rows].mean(), interval, len(rows)))


def _guess_as_good(answers: Answers) -> str | None:
    """A model is above chance if its answers or its probabilities clearly beat a constant's."""
    if answers.form not in ("class", "numbers") or answers.counts.max() > 1:
        return None
    if answers.form == "numbers":
        squares = (answers.labels - answers.labels.mean()) ** 2
        gains, guess = [squares - answers.errors**2], "always answering the mean"
    else:
        labels = answers.labels.astype(int)
        shares = np.bincount(labels) / len(labels)
        gains = [
            (labels != shares.argmax()) - answers.errors,
            -np.log(shares[labels]) - answers.losses,
        ]
        guess = "always answering the commonest class"
        if answers.classes == 2 and _ranks_well(answers):
            return None
    return None if any(intervals.of_mean(one)[0] > 0 for one in gains) else guess


def _ranks_well(answers: Answers) -> bool:
    """Class weights spoil a model's accuracy and its loss alike, and leave its order."""
    of_second = np.where(answers.answers == 1, answers.chances, 1 - answers.chances)
    ranks = np.searchsorted(np.sort(of_second), of_second)
    if not (np.ptp(ranks) and np.ptp(answers.labels)):
        return False
    return bool(np.corrcoef(ranks, answers.labels)[0, 1] * len(ranks) ** 0.5 > 2.5)
