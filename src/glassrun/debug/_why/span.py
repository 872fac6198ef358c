"""Chooses the steps that `why` covers, and says what that will cost."""

import itertools
import statistics
import time
from typing import NamedTuple

from glassrun._runs.past import all_checkpoints
from glassrun.debug._errors.held_out import answering_step
from glassrun.debug._replay import Subject, replaying

_USUAL_SECONDS, _TIMED_STEPS = 600, 5
_COST = 8  # In trainings: going back, and up to three proofs


class Span(NamedTuple):
    after: int
    last: int
    seconds: float

    @property
    def notice(self) -> str:
        minutes = round(self.seconds / 60)
        cost = f"about {minutes} minutes" if minutes > 1 else "a minute or less"
        return (
            f"Going back through steps {self.after + 1:,} to {self.last:,}, and then taking them "
            f"again without some examples. That is up to {_COST} times their training, here {cost}."
        )


def span_of(run: Subject, steps: int | None) -> Span:
    """The last `steps` of them, or else those that take about ten minutes."""
    with replaying(run, quietly=True) as replay:
        last = replay.check_step(answering_step(replay.store, replay.last))
        starts = sorted({0, *(one for one in all_checkpoints(replay.store) if one < last)})
        replay.seek(starts[-1])
        times = [time.perf_counter()]
        for _ in range(min(_TIMED_STEPS, last - replay.number)):
            replay.advance()
            times.append(time.perf_counter())
    # The first warms up, and a script may have to start its loader's workers again.
    each = _COST * statistics.median_low(b - a for a, b in itertools.pairwise(times))
    after = max(0, last - (steps or max(1, int(_USUAL_SECONDS / each))))
    if not steps:  # From a checkpoint, the same question covers the same steps on another day.
        after = next((one for one in starts if after <= one <= (after + last) / 2), after)
    return Span(after, last, each * (last - after))
