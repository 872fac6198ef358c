"""Replays the steps around a spike: as they were, and with one thing changed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from glassrun._core.batch import Batch
from glassrun._core.journal import Entries
from glassrun._core.program import Program, rates_changed, with_inner
from glassrun._core.spikes import LEVEL_STEPS, NOISE_STEPS, Spike
from glassrun._torch.modules import named_weights
from glassrun._torch.nested import cloned
from glassrun.debug._measure import Figures, row_figures
from glassrun.debug._replay import Replay

RAISED = 1.5
_MOST_STEPS_INTO_A_SPIKE, _CALM_STEPS, _FAR = 20, 4, 3.0


class Movement(NamedTuple):
    weight: str
    step: int
    times_usual: float


@dataclass
class Course:
    """What the run itself did, by step."""

    batches: dict[int, Batch] = field(default_factory=dict)
    losses: dict[int, float] = field(default_factory=dict)
    norms: dict[int, float] = field(default_factory=dict)
    rates: dict[int, list[float]] = field(default_factory=dict)
    moves: dict[int, dict[str, float]] = field(default_factory=dict)

    def times_usual_rate(self) -> dict[int, float]:
        """For the parameter group whose rate has risen most."""
        first = next(iter(self.rates.values()))
        return {
            step: max((b / a for a, b in zip(first, rates, strict=False) if a), default=1.0)
            for step, rates in self.rates.items()
        }

    def first_movement(self) -> Movement | None:
        calm = list(self.moves.values())[:_CALM_STEPS]
        usual = {name: float(np.median([one[name] for one in calm])) for name in calm[0]}
        moved = [
            Movement(name, step, moves[name] / size)
            for step, moves in self.moves.items()
            for name, size in usual.items()
            if size > 0 and moves[name] > _FAR * size
        ]
        # Beside a leap of a hundred times, an earlier one of three is noise.
        least = max((one.times_usual for one in moved), default=1.0) ** 0.5
        far = (one for one in moved if one.times_usual >= least)
        return min(far, key=lambda one: (one.step, -one.times_usual), default=None)


class Trials:
    """Each starts after the step `calm`, and ends with the step `end`."""

    def __init__(self, replay: Replay, spike: Spike, not_before: int) -> None:
        self.replay, self.spike = replay, spike
        self.calm = max(not_before, _last_calm_step(replay.journal, spike.step))
        self.end = min(replay.last, spike.last + 2, spike.step + _MOST_STEPS_INTO_A_SPIKE)
        replay.seek(self.calm)
        replay.mark()

    def as_it_was(self) -> tuple[Course, Figures]:
        """The run's own course, and the figures of each row in the spike's first batch."""
        replay, course = self.replay, Course()
        replay.seek(self.calm)
        for number in range(self.calm + 1, self.end + 1):
            batch = replay.batch()
            course.batches[number] = batch._replace(data=cloned(batch.data))
            if number == self.spike.step:
                figures = row_figures(replay.program, batch)
            before = cloned(named_weights(replay.program.model))
            result = replay.advance()
            course.losses[number], course.norms[number] = (
                float(result.loss),
                float(result.gradient_norm),
            )
            course.rates[number] = list(map(float, result.rates))
            course.moves[number] = {
                name: torch.linalg.vector_norm(weight.detach() - before[name]).item()
                for name, weight in named_weights(replay.program.model).items()
            }
        return course, figures

    def peak(
        self,
        *,
        rows: Mapping[int, list[int]] = {},
        steps: Collection[int] = (),
        rates: list[float] | None = None,
        moments: bool = False,
    ) -> float:
        """The highest loss without those `rows` or `steps`, or with rates or moments held."""
        replay, losses = self.replay, [-np.inf]
        replay.seek(self.calm)
        replay.diverge()
        held = [cloned(own) for own in _moments(replay.program)] if moments else []
        for number in range(self.calm + 1, self.end + 1):
            batch, program = replay.batch(), replay.program
            batch = batch.without(rows[number]) if rows.get(number) else batch
            batch = batch._replace(skipped=True) if number in steps else batch
            for now, then in zip(_moments(program), held, strict=False):
                now.update(cloned(then))
            with rates_changed(program.optimizers, dict(enumerate(rates or ())).get):
                result = replay.update(batch)
            program.between_steps()
            if number >= self.spike.step and not batch.skipped:
                losses.append(self.height(float(result.loss), float(result.gradient_norm)))
        return max(losses)

    def height(self, loss: float, norm: float) -> float:
        """A step's loss, or infinity if it is not finite. An overflow in float16 is no fault."""
        may_overflow = self.replay.program.setup.precision == "float16"
        return loss if np.isfinite(loss) and (may_overflow or np.isfinite(norm)) else np.inf


def _moments(program: Program) -> list[dict[str, Any]]:
    """Each weight's state in each optimizer."""
    optimizers = with_inner(program.optimizers)
    groups = ((one, group) for one in optimizers for group in one.param_groups)
    return [one.state.get(weight, {}) for one, group in groups for weight in group["params"]]


def _last_calm_step(journal: Entries, spike: int) -> int:
    """A raised rate may take a while to tell, so this is before any recent jump in it too."""
    first = max(LEVEL_STEPS, spike - NOISE_STEPS)
    rates = journal["rate"][first - 1 : spike]
    jumps = np.flatnonzero(rates[1:] > RAISED * rates[:-1]) + first
    return max(0, min([spike - 1 - LEVEL_STEPS, *(jumps - _CALM_STEPS).tolist()]))
