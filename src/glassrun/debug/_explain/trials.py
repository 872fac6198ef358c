"""Replays the steps around a spike: as they were, and with one thing changed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from glassrun._core.batch import Batch
from glassrun._core.journal import Entries
from glassrun._core.spikes import LEVEL_STEPS, NOISE_STEPS, Spike
from glassrun._torch.modules import named_weights
from glassrun._torch.nested import cloned
from glassrun.debug._measure import Figures, row_figures
from glassrun.debug._replay.replay import Replay

RAISED = 1.5
_MOST_STEPS_INTO_A_SPIKE, _CALM_STEPS, _FAR = 20, 4, 3.0


class Movement(NamedTuple):
    weight: str
    step: int
    times_usual: float


@dataclass
class Course:
    """What the run itself did, by step."""

    shares: dict[int, Batch] = field(default_factory=dict)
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
            share = replay.batch()
            course.shares[number] = share._replace(data=cloned(share.data))
            if number == self.spike.step:
                figures = row_figures(replay.program, share)
            before = cloned(named_weights(replay.program.state.model))
            step = replay.advance()
            course.losses[number], course.norms[number] = step.metrics["loss"], step.gradient_norm
            course.rates[number] = step.rates
            course.moves[number] = {
                name: torch.linalg.vector_norm(weight.detach() - before[name]).item()
                for name, weight in named_weights(replay.program.state.model).items()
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
        replay.stray()
        held = cloned(replay.program.state.optimizers.state_dict()["state"]) if moments else None
        for number in range(self.calm + 1, self.end + 1):
            share, optimizers = replay.batch(), replay.program.state.optimizers
            share = share.without(rows[number]) if rows.get(number) else share
            share = share._replace(skipped=True) if number in steps else share
            if held is not None:
                optimizers.load_state_dict(optimizers.state_dict() | {"state": cloned(held)}, False)
            if rates is not None:
                optimizers.schedule = None
                for group, rate in zip(optimizers.groups(), rates, strict=False):
                    group["lr"] = _like(group.get("lr"), rate)
            step = replay.advance(share)
            if number >= self.spike.step and not share.skipped:
                losses.append(self.height(step.metrics["loss"], step.gradient_norm))
        return max(losses)

    def height(self, loss: float, norm: float) -> float:
        """A step's loss, or infinity if it is not finite. An overflow in float16 is no fault."""
        may_overflow = self.replay.program.state.scale is not None
        return loss if np.isfinite(loss) and (may_overflow or np.isfinite(norm)) else np.inf


def _like(present: Any, rate: float) -> Any:
    return present.new_tensor(rate) if torch.is_tensor(present) else rate


def _last_calm_step(journal: Entries, spike: int) -> int:
    """A raised rate may take a while to tell, so this is before any recent jump in it too."""
    first = max(LEVEL_STEPS, spike - NOISE_STEPS)
    rates = journal["rate"][first - 1 : spike]
    jumps = np.flatnonzero(rates[1:] > RAISED * rates[:-1]) + first
    return max(0, min([spike - 1 - LEVEL_STEPS, *(jumps - _CALM_STEPS).tolist()]))
