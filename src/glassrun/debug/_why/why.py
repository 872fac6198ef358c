"""`why`: the training examples that taught an answer, and the proof by training without them."""

import operator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PositiveInt
from torch import Tensor, nn

from glassrun._core.batch import Batch
from glassrun._core.losses import read_loss
from glassrun._core.metrics import Mean
from glassrun._core.program import Program, Solved, ask
from glassrun._data.readers.examples import examples_of
from glassrun._runs.recorded import is_recording
from glassrun._torch.devices import CPU
from glassrun._torch.nested import as_tensor, cloned, count_rows, map_leaves, to_device
from glassrun._util.errors import GlassrunError, log, option
from glassrun._util.progress import Progress
from glassrun._util.settings import checked
from glassrun.debug._answers import Answers, graded, look_at, mean_of
from glassrun.debug._commands import with_script
from glassrun.debug._errors.held_out import (
    alone,
    become_answering,
    held_out_of,
    refuse_augmentation,
    rows_of,
)
from glassrun.debug._examples import Example, Viewer
from glassrun.debug._measure import looking
from glassrun.debug._replay import Replay, Subject, can_rebuild, replaying, store_of
from glassrun.debug._shown import Result, render
from glassrun.debug._why.reversal import Reversal
from glassrun.debug._why.span import Span, span_of
from glassrun.debug._why.updates import groups_of, obstacle_in

_MOST_SHOWN, _MOST_HELPFUL_SHOWN, _MOST_SKETCHED = 24, 3, 3
_SHARE_OF_SCORES = 0.2  # In the second set, they settle what the gradient products leave close.


@dataclass(kw_only=True, eq=False, repr=False)
class Why(Result):
    """The training examples behind one answer. Print it to read everything."""

    examples: list[int]
    """The training examples that raised the loss most, the worst first."""
    scores: list[float]
    """For each of those, an estimate of how far the loss would fall without it alone."""
    helpful: list[int]
    """The examples that lowered the loss most, the best first."""
    all_scores: list[float]
    """The score of every training example, by its number."""
    loss: float
    """The loss of the questioned example, under the run's model."""
    loss_without: float
    """The loss after really training without `examples`."""
    loss_without_random: float
    """The loss after training without `random_examples`, for comparison."""
    random_examples: list[int]
    """As many as `examples`, drawn from the others."""
    answer: str | None
    """What the model answers, or None if the loss does not show that."""
    answer_without: str | None
    """Its answer after training without `examples`."""
    answer_without_random: str | None
    """Its answer after training without `random_examples`."""
    method: Literal["differentiated", "gradient products"]
    """How the scores were found. Gradient products are the cheaper and rougher way."""
    steps: list[int]
    """The first and the last step that the scores and the proof cover."""
    notes: list[str]
    """What was left out, and anything that casts doubt on the replay."""
    _asked: list[Example] = field(default_factory=list)
    _harmful: list[Example] = field(default_factory=list)
    _helpful: list[Example] = field(default_factory=list)

    @property
    def _trainings(self) -> list[tuple[str, float, str | None]]:
        count = len(self.examples)
        some = f"{count:,} example{'s' * (count > 1)}"
        return [
            ("As it was trained", self.loss, self.answer),
            (f"Without the worst {some}", self.loss_without, self.answer_without),
            (f"Without {some} at random", self.loss_without_random, self.answer_without_random),
        ]

    @property
    def _verdict(self) -> str:
        gain, chance = self.loss - self.loss_without, abs(self.loss - self.loss_without_random)
        if gain > 2 * chance:
            return (
                "Training without them lowers the loss, and by more than random examples move it."
            )
        return (
            "Training without them does no more than leaving out random examples, so these alone "
            "do not explain the answer."
        )

    def _lines(self) -> list[str]:
        lines = [line for one in self._asked for line in one.lines()]
        for caption, shown in (("raised", self._harmful), ("lowered", self._helpful)):
            lines += ["", f"These training examples {caption} its loss most:"] * bool(shown)
            for place, one in enumerate(shown):
                lines += one.lines(sketch=place < _MOST_SKETCHED and shown is self._harmful)
        width = max(len(one[0]) for one in self._trainings) + 1
        lines += ["", "The proof, by training again:"]
        for name, loss, answer in self._trainings:
            lines.append(f"  {name + ':':{width}} loss {loss:.4g}{f', {answer}' * bool(answer)}")
        return [*lines, self._verdict, *(line for note in self.notes for line in ("", note))]

    def _repr_html_(self) -> str:
        return render("why.html", why=self)


def why(run: Subject, batch: Any, *, top: int = 10, steps: int | None = None) -> Why:
    """Find the training examples that made the model's answer wrong, and prove it.

        print(why(trainer, {"x": x[:1], "y": y[:1]}))

    `run` is a Trainer, built as for training, or the Run of a registered model. `batch` is any
    batch that the loss takes, or an example's index in the evaluation data. The run is trained
    again without the `top` examples, and once more without as many random ones. Its directory is
    left as it is.

    Only the last `steps` steps are covered: by default all, or those that take ten minutes.
    """
    top = checked("argument", "top", top, PositiveInt)
    steps = checked("argument", "steps", steps, PositiveInt | None)
    if isinstance(batch, int | np.integer):
        batch = operator.index(batch)
    if is_recording((store := store_of(run)).read_config()) and not can_rebuild(run):
        flags = ["--example", batch if isinstance(batch, int) else "N"]
        raise GlassrunError(with_script(store, "To train again", "why", *flags))
    span = ask(run, _checked_span, batch, steps)
    log.info(span.notice)
    return ask(run, _why, batch, top, span)


def _checked_span(run: Subject, given: Any, steps: int | None) -> Span:
    with replaying(run, quietly=True) as replay:
        refuse_augmentation(replay.program, _batch_of(replay.program, given))
    return span_of(run, steps)


def _batch_of(program: Program, given: Any) -> Batch:
    if not isinstance(given, int):
        data = to_device(map_leaves(as_tensor, given), program.device)
        return Batch(data, count_rows(data), count_rows(data))
    data = held_out_of(program.setup)
    if batch := alone(data, [given], program.device).get(given):
        return batch
    known = f" They run from 0 to {one.count - 1}." if (one := examples_of(data)) else ""
    raise GlassrunError(f"The evaluation data has no example {given}.{known}")


class _Outcome(NamedTuple):
    loss: float
    answers: Answers | None


def _why(run: Subject, given: Any, top: int, span: Span) -> Why:
    with replaying(run) as replay:
        program, notes = replay.program, list[str]()
        batch = _usable(replay, span, asked := _batch_of(program, given))
        before, obstacle = _outcome(program, batch), obstacle_in(program)
        found, uses, after = _scores(replay, batch, span, differentiates=not obstacle)
        if not (obstacle or np.isfinite(found[-1]).all()):
            obstacle, found = "The run has steps that are not finite or not stable", found[:1]
        if not len(used := np.flatnonzero(uses)):
            raise GlassrunError(f"Steps {after + 1} to {span.last} made no update.")
        products, scores = np.nan_to_num(found[[0, -1]])
        raises = (scores > 0) | (products > 0)
        order = used[np.argsort(-scores[used], kind="stable")]
        span, seen = span._replace(after=after), dict[int, Batch]()
        suspected, helpful = _candidates(order, scores, products, top), order[::-1][:top].tolist()
        wanted = [n for one in suspected for n in one[:_MOST_SHOWN]] + helpful[:_MOST_HELPFUL_SHOWN]

        def without(examples: list[int], name: str) -> _Outcome:
            seen.update(_train_without(replay, span, examples, name, {*wanted} - seen.keys()))
            return _outcome(program, batch)

        trials = [(without(one, "the worst"), one) for one in suspected]
        mended, worst = min(trials, key=lambda one: np.nan_to_num(one[0].loss, nan=np.inf))
        helpful = [one for one in helpful if one not in worst or len(used) < 2 * top]
        others = np.setdiff1d(used, worst) if len(used) >= 2 * top else used
        random = sorted(np.random.default_rng(0).choice(others, len(worst), False).tolist())
        outcomes = [before, mended, without(random, "random ones")]
        shown = [*worst[:_MOST_SHOWN], *helpful[:_MOST_HELPFUL_SHOWN]]
        setup = program.setup
        if examples_of(data := setup.plain_data() if setup.plain_data else setup.data):
            seen |= alone(data, shown, CPU)
        viewer, remarks = Viewer(setup), {one: f"score {scores[one]:.3g}" for one in shown}
        cards = {one: viewer.show(seen[one], 0, remarks[one]) for one in shown if one in seen}
        questioned = _questioned(program, asked, before)
    if obstacle:
        notes.append(
            f"{obstacle}, so its updates cannot be differentiated. The scores are gradient "
            "products, which are cheaper and rougher. The proof holds all the same."
        )
    if after:
        notes.append(
            f"This covers only steps {after + 1:,} to {span.last:,}, in which {len(used):,} "
            "examples came. What the model had learnt before stays in it, also in the proof. "
            f"{option('steps')} sets how many are covered."
        )
    words = [_worded(viewer, one.answers) if one.answers else None for one in outcomes]
    return Why(
        examples=worst,
        scores=scores[worst].tolist(),
        helpful=helpful,
        all_scores=scores.tolist(),
        loss=before.loss,
        loss_without=outcomes[1].loss,
        loss_without_random=outcomes[2].loss,
        random_examples=random,
        answer=words[0],
        answer_without=words[1],
        answer_without_random=words[2],
        method="gradient products" if obstacle else "differentiated",
        steps=[after + 1, span.last],
        notes=notes + replay.notes,
        _asked=[questioned],
        _harmful=[cards[one] for one in worst if one in cards and raises[one]],
        _helpful=[cards[one] for one in helpful if one in cards and scores[one] < 0],
    )


def _candidates(
    order: NDArray[Any], scores: NDArray[Any], products: NDArray[Any], top: int
) -> list[list[int]]:
    """The highest scores, and the highest gradient products, if those are others.

    Examples that teach the same thing stand in for each other, so each alone has a low score,
    though together they do most. Their gradient products stay high.
    """
    each = (scores[order], products[order])
    own, summed = (one / (np.abs(np.sort(one)[-top:]).mean() or 1) for one in each)
    both = summed + _SHARE_OF_SCORES * own
    first, second = order[:top], order[np.sort(np.argsort(-both, kind="stable")[:top])]
    return [first.tolist(), *[second.tolist()] * (not np.array_equal(first, second))]


def _usable(replay: Replay, span: Span, batch: Batch) -> Batch:
    """With the run's model in place. A loss with a bare squeeze() needs two copies of one row."""
    replay.seek(span.last)
    become_answering(replay, span.last)
    for tried in (batch, batch.picked([0, 0]))[: 1 + (batch.rows == 1)]:
        try:
            loss, _ = look_at(replay.program, tried)
        except Exception as error:
            failure = error
        else:
            if not np.isfinite(loss):
                raise GlassrunError(f"The loss of this example is {loss}, which has no gradient.")
            return tried
    raise GlassrunError(f"The loss cannot take this batch. It fails with {failure!r}.") from failure


def _outcome(program: Program, batch: Batch) -> _Outcome:
    loss, call = look_at(program, batch)
    return _Outcome(loss, graded(call, batch, program.setup) if call else None)


def _scores(
    replay: Replay, batch: Batch, span: Span, differentiates: bool
) -> tuple[NDArray[Any], NDArray[Any], int]:
    """Each example's scores and number of uses, and the step after which those count."""
    replay.seek(span.last)
    become_answering(replay, span.last)
    program = replay.program
    groups, solved = groups_of(program), _solved_part(program)
    weights = [one for group in groups for one in group.weights]
    fixed = [one.requires_grad_() for one in solved.weights] if solved else []
    gradients = iter(_gradients(program, batch, [*weights, *fixed]))
    pulls = [group.flat(next(gradients) for _ in group.weights) for group in groups]
    for one in fixed:
        one.requires_grad_(False)
    own = solved.slopes([*gradients]).cpu().numpy() if solved else np.zeros(0)
    reversal = Reversal(replay, span.last, pulls, differentiates)
    scores, uses = reversal.scores(span.after)
    data = examples_of(program.setup.data)
    more = (0, max(len(uses), len(own), data.count if data else 0) - len(uses))
    scores, uses = np.pad(scores, ((0, 0), more)), np.pad(uses, more)
    scores[:, : len(own)] += own
    uses[: len(own)] += 1
    return scores, uses, reversal.first - 1


def _solved_part(program: Program) -> Solved | None:
    return program.setup.solved(program.model) if program.setup.solved else None


def _gradients(program: Program, batch: Batch, weights: list[Tensor]) -> tuple[Tensor, ...]:
    # cuDNN takes a recurrent layer's gradients only in training mode.
    with looking(program, lambda one: isinstance(one, nn.RNNBase) and not one.dropout):
        loss: Any = read_loss(program.loss(batch._replace(data=cloned(batch.data))), 1)[0]
        loss = loss.total / loss.count if isinstance(loss, Mean) else loss
        return torch.autograd.grad(loss, weights, materialize_grads=True)


def _train_without(
    replay: Replay, span: Span, examples: list[int], name: str, missing: set[int]
) -> dict[int, Batch]:
    """As a fork would that skips them. It gives those of the `missing` examples that it meets."""
    replay.seek(span.after)
    replay.diverge()
    seen: dict[int, Batch] = {}
    left_out = set(examples)
    with Progress(span.after, span.last, doing=f"without {name}") as progress:
        while replay.number < span.last:
            batch = replay.batch()
            numbers = [] if batch.examples is None else batch.examples.tolist()
            if met := missing.intersection(numbers):
                seen |= rows_of(batch._replace(data=cloned(batch.data)), met)
                missing -= met
            rows = [row for row, number in enumerate(numbers) if number in left_out]
            result = replay.advance(batch.without(rows) if rows else batch)
            progress.show(replay.number, result.loss)
    become_answering(replay, span.last)
    if solved := _solved_part(replay.program):
        solved.leave_out(examples)
    return seen


def _questioned(program: Program, batch: Batch, outcome: _Outcome) -> Example:
    data = held_out_of(program.setup) if batch.drawn is not None else ()
    viewer, remark = Viewer(program.setup, data), f"loss {outcome.loss:.4g}"
    if batch.rows > 1:
        return Example(title=f"The batch of {batch.rows:,} rows", remark=remark)
    answers = outcome.answers
    example = viewer.answered(batch, answers, 0) if answers else viewer.show(batch, 0, remark)
    example.title = "The example" if batch.drawn is None else f"Held-out example {batch.drawn[0]}"
    return example


def _worded(viewer: Viewer, answers: Answers) -> str:
    error = mean_of(answers.errors, answers.counts)
    is_one = len(set(answers.answers.tolist())) == 1 and answers.counts.max() == 1
    if answers.form == "numbers":
        return f"answers {answers.answers[0]:.6g}" if is_one else f"off by {error:.4g} on average"
    if is_one:
        name = viewer.name_of(answers, answers.answers[0])
        return (
            f"answers {name} ({answers.chances[0]:.2f}), which is {'wrong' if error else 'right'}"
        )
    count = int(answers.counts.sum())
    what = {"class": "examples", "labels": "labels", "tokens": "tokens"}[answers.form]
    return f"{round(count * (1 - error)):,} of {count:,} {what} right"
