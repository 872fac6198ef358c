"""Tests each possible cause of a spike, and words what the tests showed."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from glassrun._core.batch import Batch
from glassrun._core.journal import Entries
from glassrun._core.spikes import Spike
from glassrun._probes.culprit import find_culprit
from glassrun._runs.recorded import is_recording
from glassrun._util.errors import GlassrunError
from glassrun.debug._commands import command_for
from glassrun.debug._examples import Example, Viewer
from glassrun.debug._explain.suspicion import OddBatch, odd_batches
from glassrun.debug._explain.trials import RAISED, Trials
from glassrun.debug._measure import Figures
from glassrun.debug._replay import Replay
from glassrun.debug._shown import Result, render, spans

Cause = Literal["data", "state", "both", "none"]
_CAUSES = {
    "data": "The data caused it.",
    "state": "The state of training caused it, not the data.",
    "both": "The data and the state of training both had a part in it.",
}
_UNSETTLED = "No experiment removed it. Its batch is a hard one, but not enough so to explain it."
_REMNANT = 0.02
_MOST_SHOWN, _MOST_SKETCHED, _ORDINARY_BATCHES = 12, 3, 6


@dataclass(kw_only=True, eq=False, repr=False)
class Explanation(Result):
    """What `explain` found out about one step. Print it to read everything."""

    step: int | None
    """The step that was explained, or None if the run has no spike."""
    cause: Cause | None
    """`"data"`, `"state"` (the weights, optimizer or learning rate), `"both"` or `"none"`.

    It is None for a recording whose script was not given.
    """
    examples: list[int] = field(default_factory=list)
    """The numbers of the examples to blame."""
    spikes: list[int] = field(default_factory=list)
    """The first step of each of the run's spikes."""
    summary: str
    """What happened and why, in a sentence or two."""
    evidence: list[str] = field(default_factory=list)
    """What each experiment showed."""
    command: str | None = None
    """A command, or for a notebook's run a line of Python, that goes on from before the spike."""
    notes: list[str] = field(default_factory=list)
    """Other spikes, and anything that casts doubt on the replay."""
    _advice: str = ""
    _caption: str = ""
    _shown: list[Example] = field(default_factory=list)

    def _lines(self) -> list[str]:
        lines = [self.summary, *(line for one in self.evidence for line in f"- {one}".split("\n"))]
        lines += ["", self._caption] * bool(self._shown)
        for place, example in enumerate(self._shown):
            lines += example.lines(sketch=place < _MOST_SKETCHED and bool(self.examples))
        lines += [line for note in self.notes for line in ("", note)]
        return lines + (["", self._advice, f"  {self.command}"] if self.command else [])

    def _repr_html_(self) -> str:
        return render("explanation.html", explanation=self)


def hardest(viewer: Viewer, batch: Batch, figures: Figures) -> list[Example]:
    """The two rows with the highest loss, and the two with the largest gradient."""
    rows = dict.fromkeys(np.argsort(-figures, axis=0, kind="stable")[:2].T.flatten().tolist())
    return [viewer.show(batch, row, _remark(figures[row])) for row in rows]


def what_happened(spike: Spike, journal: Entries) -> str:
    losses = journal["loss"][spike.step - 1 : spike.last]
    later = int(np.where(np.isfinite(losses), losses, np.inf).argmax())
    reached = f"rose to {spike.peak:.4g}" if np.isfinite(spike.peak) else "was not finite"
    when = f" by step {spike.step + later}" * bool(later)
    return f"the loss left its level of {spike.level:.4g} and {reached}{when}"


def _remark(figures: Figures) -> str:
    loss, norm = (f"{one:.4g}" if np.isfinite(one) else "not finite" for one in figures)
    return f"loss {loss}, gradient norm {norm}"


class Inquiry:
    """The experiments on one spike. None starts before the step `not_before`."""

    def __init__(self, replay: Replay, spike: Spike, not_before: int) -> None:
        self.replay, self.spike, self.evidence = replay, spike, list[str]()
        self._was_cured = self._is_unsettled = False
        self.trials = Trials(replay, spike, not_before)
        self.course, self.figures = self.trials.as_it_was()
        self._check_that_it_recurs()
        self.times = self.course.times_usual_rate()
        self.raised = [step for step, times in self.times.items() if times > RAISED]
        self.movement = self.course.first_movement()
        self._judge_batches(self.trials.calm)
        if not self.raised and spike.step not in self.odd:
            is_explained = self.odd and self.trials.peak(**self._data_left_out()) <= spike.limit
            if not is_explained:
                self._judge_by_the_last_weights()

    @property
    def rows(self) -> dict[int, list[int]]:
        return {step: odd.rows for step, odd in self.odd.items() if odd.rows}

    def _judge_batches(self, step: int) -> None:
        self.replay.seek(step)
        self.judge, self.odd = step, self._odd_batches()

    def _judge_by_the_last_weights(self) -> None:
        """Earlier weights may get a spoiled example right by chance.

        The spike's own may already be damaged, so their word counts only if they do well on other
        batches, and the spike goes with the examples that they pick.
        """
        earlier = self.judge, self.odd
        self._judge_batches(self.spike.step - 1)
        are_sound = all(one.usual_loss <= self.spike.limit for one in self.odd.values())
        picks = self.odd and self.rows.keys() == self.odd.keys()
        if not (are_sound and picks and self.trials.peak(rows=self.rows) <= self.spike.limit):
            self.judge, self.odd = earlier

    def explanation(self, suffix: str) -> Explanation:
        """The fork that it advises has the run's name with that `suffix`."""
        spike, viewer = self.spike, Viewer(self.replay.program.setup)
        cause = self._cause()
        blamed = {} if cause == "state" else self.odd
        if moved := self.movement:
            self.evidence.append(
                f"{moved.weight} moved first: in step {moved.step}, {moved.times_usual:.3g} times "
                "as far as usual."
            )
        else:
            self.evidence.append("No weight moved much further than usual.")
        rows = [(odd, row) for odd in blamed.values() for row in odd.rows]
        numbered = [(one.batch.examples, row) for one, row in rows]
        examples = list(dict.fromkeys(int(e[row]) for e, row in numbered if e is not None))
        distinct = _distinct(blamed)
        shown = [
            viewer.show(blamed[step].batch, row, _remark(blamed[step].figures[row]), step)
            for step, row in distinct[:_MOST_SHOWN]
        ]
        if rows:
            part = f" (the first {len(shown)} of {len(distinct)})" * (len(distinct) > len(shown))
            caption = (
                f"To blame{part}, as the weights of step {self.judge} see them. An ordinary "
                f"example has {_remark(rows[0][0].usual_figures)}."
            )
        else:
            caption = f"The hardest examples of step {spike.step}, which are not to blame:"
            shown = hardest(viewer, self.course.batches[spike.step], self.figures)
        happened = what_happened(spike, self.replay.journal)
        if np.isinf(spike.peak) and np.isfinite(list(self.course.losses.values())).all():
            happened = "the gradient was not finite"
        if np.isinf(spike.peak):
            self.evidence.append(self._origin_of_nan())
        if is_recording((store := self.replay.store).read_config()):
            advice = "To stop in your own code at that step:"
            command = command_for(store, "rewind", "--step", spike.step, "--pdb")
        else:
            advice, flags = self._remedy(cause, blamed, examples)
            command = command_for(store, "fork", "--output", store.location + suffix, *flags)
        verdict = _UNSETTLED if self._is_unsettled else _CAUSES[cause]
        return Explanation(
            step=spike.step,
            cause=cause,
            examples=examples,
            summary=f"At step {spike.step} {happened}. {verdict}",
            evidence=self.evidence,
            command=command,
            _advice=advice,
            _caption=caption,
            _shown=shown,
        )

    def _origin_of_nan(self) -> str:
        replay, course = self.replay, self.course
        heights = {n: self.trials.height(course.losses[n], course.norms[n]) for n in course.losses}
        step = next((n for n in heights if np.isinf(heights[n])), self.spike.step)
        replay.seek(step - 1)
        batch, program = replay.batch(), replay.program
        replay.diverge()
        return f"In step {step}: " + find_culprit(
            program.model, batch.data, lambda: program.step(batch)
        )

    def _check_that_it_recurs(self) -> None:
        """Otherwise any change at all would seem to cure it."""
        course, spike, fidelity = self.course, self.spike, self.replay.fidelity
        steps = range(spike.step, self.trials.end + 1)
        peak = max(self.trials.height(course.losses[n], course.norms[n]) for n in steps)
        if fidelity.has_parted and peak <= spike.limit:
            changed = self.replay.program.changes()
            raise GlassrunError(
                f"The spike at step {spike.step} does not recur, so its cause cannot be tested. "
                f"{fidelity.difference(changed)} Give it the code and data that it had."
            )

    def _odd_batches(self) -> dict[int, OddBatch]:
        course, margin = self.course, max(self.spike.limit - self.spike.level, 1e-12)
        usual_norm = np.median(list(course.norms.values())[:_ORDINARY_BATCHES])
        doubtful = {
            step: batch
            for step, batch in course.batches.items()
            if not batch.skipped
            if step == self.spike.step
            or not course.losses[step] <= self.spike.level + margin / 2
            or not course.norms[step] <= 3 * usual_norm
        }
        # Early on the loss falls so fast that any older batch looks high.
        before = [step for step in course.batches if step < self.spike.step]
        ordinary = sorted(before, key=doubtful.__contains__)[:_ORDINARY_BATCHES]
        batches = [course.batches[step] for step in ordinary]
        return odd_batches(self.replay.program, batches, doubtful, margin)

    def _cause(self) -> Cause:
        calm, first = self.trials.calm, self.spike.step
        for step, odd in self.odd.items():
            how = "for earlier weights too" if self.judge == calm else "for sound weights"
            self.evidence.append(
                f"The batch of step {step} is bad {how}: those of step {self.judge} give it a loss "
                f"of {odd.loss:.4g}, and other batches {odd.usual_loss:.4g}."
            )
        if not self.odd:
            self.evidence.append(
                f"The earlier weights of step {calm} find the batch of step {first} ordinary, and "
                "those around it too."
            )
        by_data = bool(self.odd) and self._cures(self._without(), **self._data_left_out())
        usual_rates, by_rate = self.course.rates[calm + 1], False
        if self.raised:
            self.evidence.append(
                f"From step {self.raised[0]} the learning rate was up to "
                f"{max(self.times.values()):.3g} times what it had been."
            )
            by_rate = self._cures("With the rate held where it was", rates=usual_rates)
        if by_data or by_rate:
            return "both" if by_data and by_rate else "data" if by_data else "state"
        if self.odd and self.raised:
            if self._cures("With both changes", rates=usual_rates, **self._data_left_out()):
                return "both"
        elif not self.raised:
            held = f"The rate was as usual. With the optimizer's moments held as at step {calm}"
            if not self._cures(held, moments=True, **self._data_left_out()):
                self.evidence.append(
                    "That leaves the weights, or a hook or a loss that acts at this step."
                )
        margin = self.spike.limit - self.spike.level
        is_enough = any(not one.loss - one.usual_loss <= margin for one in self.odd.values())
        self._is_unsettled = bool(self.odd) and not (is_enough or self._was_cured)
        return "both" if is_enough else "state"

    def _without(self) -> str:
        count = len(_distinct(self.odd))
        if count:
            return f"Without {count} of those examples" if count > 1 else "Without one example"
        return "No example stands out alone. Without the whole batch"

    def _data_left_out(self) -> dict[str, Any]:
        return {"rows": self.rows, "steps": self.odd.keys() - self.rows.keys()}

    def _cures(self, change: str, **trial: Any) -> bool:
        peak = self.trials.peak(**trial)
        # A trial has noise of its own, which is no remnant of a far higher spike.
        level, limit = self.spike.level, self.spike.limit
        is_cured = peak <= limit + min(limit - level, _REMNANT * (self.spike.peak - limit))
        reach = f"the loss reaches {peak:.4g}" if peak > -np.inf else "no bad step is left"
        self._was_cured |= is_cured
        self.evidence.append(f"{change}, {reach}: the spike {'is gone' if is_cured else 'stays'}.")
        return is_cured

    def _remedy(
        self, cause: Cause, blamed: dict[int, OddBatch], examples: list[int]
    ) -> tuple[str, list[object]]:
        """Advice, and the flags of a fork. Skips are tried before they are said to help."""
        rows = {step: one.rows for step, one in blamed.items() if one.rows and examples}
        steps = blamed.keys() - rows.keys()
        if cause != "data" and self.raised:
            rates, first = self.replay.journal["rate"], self.raised[0]
            usual = RAISED * rates[self.trials.calm]
            back = np.flatnonzero(rates[self.trials.end :] <= usual)[:1] + self.trials.end
            if self.raised[-1] == self.trials.end and not (len(back) and back[0] < first + 100):
                start = min([first, *blamed]) - 1
                hparams = _rates_changed_since(self.replay, start)
                advice = "The rate stayed high. Go on from before it rose, " + (
                    f"with {hparams} as it was then:"
                    if hparams
                    else "with the settings that it had then. Schedule included, the rate of "
                    f"step {start} was {rates[start - 1]:.3g}:"
                )
                flags = _flags(start, examples, steps)
                return advice, [*flags, "--hparams", hparams] if hparams else flags
            steps |= set(self.raised)
            if self.raised[-1] == self.trials.end:
                steps |= set(range(self.trials.end, back[0] + 1))
        elif cause != "data":
            first = min(self.movement.step, self.spike.step) if self.movement else self.spike.step
            steps |= set(range(first, self.spike.step + 1))
        peak = self.trials.peak(rows=rows, steps=steps)
        advice = (
            "This fork avoids it:"
            if peak <= self.spike.limit
            else f"Skipping is not enough, since the loss still reaches {peak:.4g}. Go on from "
            "before the spike, with a lower rate, with clip_norm, or with the cause mended:"
        )
        if blamed and not self.replay.program.setup.data_resumes:
            advice = (
                "The run kept no place in its data, so a fork starts again and meets the batch at "
                "another step. Mend the data, and go on from before the spike:"
            )
            return advice, _flags(min(steps) - 1, [], steps - blamed.keys())
        return advice, _flags(min([*rows, *steps]) - 1, examples, steps)


def _distinct(batches: dict[int, OddBatch]) -> list[tuple[int, int]]:
    """The step and the row at which each odd example first came."""
    firsts: dict[object, tuple[int, int]] = {}
    for step, odd in batches.items():
        for row in odd.rows:
            examples = odd.batch.examples
            firsts.setdefault((step, row) if examples is None else examples[row], (step, row))
    return [*firsts.values()]


def _rates_changed_since(replay: Replay, step: int) -> str:
    """A registered run's learning rates as they were, where they now differ, for `--hparams`."""
    attempt = replay.history.attempt_of(step)
    then = attempt.settings.get("hparams", {}) if attempt else {}
    now = replay.store.read_config().get("hparams", {})
    changed = (k for k in then if k.endswith("learning_rate") and then[k] != now.get(k))
    return ",".join(f"{name}={then[name]}" for name in changed)


def _flags(start: int, examples: list[int], steps: set[int]) -> list[object]:
    flags: list[object] = ["--step", start]
    flags += ["--skip-examples", spans(examples)] * bool(examples)
    return flags + ["--skip-steps", spans(list(steps))] * bool(steps)
