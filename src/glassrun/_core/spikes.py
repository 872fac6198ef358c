"""Finds the steps at which the loss leapt far above its recent level."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from glassrun._core.journal import Entries

LEVEL_STEPS, NOISE_STEPS = 16, 64
_STRIDE = 4
_LONGEST = 100
# Three quarters of the changes from step to step are smaller than the noise. For a normal loss,
# this many times that is 5.3 standard deviations.
_NOISES = 3.25
# A loss near zero has a long tail, whose blips are many times its noise and yet mean nothing.
_LEAST_SHARE_OF_FIRST_LOSS, _LEAST_RISE = 0.2, 0.5

_FEWEST_FOR_BLIPS, _NEAR_THE_LIMIT, _GAP = 200, 2, 1.75


class Spike(NamedTuple):
    """From `step` to `last` the loss was above `limit`, where `level` had been usual."""

    step: int
    last: int
    peak: float  # Infinite, if a loss or gradient was not finite.
    level: float
    limit: float

    @property
    def rise(self) -> float:
        return self.peak - self.level


def find_spikes(entries: Entries) -> list[Spike]:
    """In order. A step that a fork passed over is no spike, since it did no harm."""
    broken = ~np.isfinite(entries["loss"])
    steps = np.flatnonzero((entries["step"] > 0) & (broken | (entries["applied"] > 0)))
    losses = np.where(broken, np.inf, entries["loss"])[steps]
    if not np.isfinite(losses).any():
        return [Spike(int(step) + 1, int(step) + 1, np.inf, 0.0, 0.0) for step in steps[:1]]
    levels, limits = _levels_and_limits(losses)
    spikes, free = [], 0
    for start in np.flatnonzero((losses > limits) | np.isinf(losses)).tolist():
        if start < free:
            continue
        end = start
        for later in range(start + 1, min(len(losses), start + _LONGEST)):
            if losses[later] > limits[start]:
                end = later
            elif later - end >= 3:
                break
        if np.isinf(losses[end]):  # However long it stays so, that is one event.
            end += int(np.append(np.isinf(losses[end:]), False).argmin()) - 1
        figures = losses[start : end + 1].max(), levels[start], limits[start]
        spikes.append(Spike(int(steps[start]) + 1, int(steps[end]) + 1, *map(float, figures)))
        free = end + 1
    return spikes


def blips_among(spikes: list[Spike], entries: Entries) -> list[Spike]:
    """The brief ones that only continue the run's own noise, as a long run must have some.

    In order of height, each is little above the one before, all the way from the ordinary steps.
    That must hold both in the loss's own unit and in that of the noise at the time.
    """
    losses = entries["loss"][(entries["applied"] > 0) & np.isfinite(entries["loss"])]
    if not spikes or len(losses) < _FEWEST_FOR_BLIPS:
        return []
    levels, limits = _levels_and_limits(losses)
    heights = (losses - levels) / np.maximum(limits - levels, 1e-30)
    # Chance sets a few high steps side by side, and the more there are of those, the more.
    rate = min(0.5, max(np.mean(heights > 1), 1e-9))
    longest = max(2, np.log(0.01 / len(losses)) / np.log(rate))

    def is_brief(spike: Spike) -> bool:
        is_low = ~(entries["loss"][spike.step - 1 : spike.last] > spike.limit)
        return bool(np.bincount(is_low.cumsum(), ~is_low).max() <= longest)

    brief = [one for one in spikes if one.limit > one.level and is_brief(one)]
    by_noise = _adjoining(
        {one: one.rise / (one.limit - one.level) for one in brief}, heights[heights <= 1]
    )
    # Where most examples are learnt, a few hard ones in a batch make a leap that does no harm.
    first = np.median(losses[:3])
    mild = {
        one
        for one in brief
        if one.peak < first and one.rise < 3 * (one.limit - one.level) and one.level < first / 4
    }
    return [
        *mild
        | by_noise & _adjoining({one: one.rise for one in brief}, (losses - levels)[heights <= 1])
    ]


def _adjoining(heights: dict[Spike, float], ordinary: NDArray[np.float64]) -> set[Spike]:
    reached, found = np.sort(ordinary)[-_NEAR_THE_LIMIT], set()
    for spike in sorted(heights, key=heights.__getitem__):
        if heights[spike] > _GAP * reached:
            break
        reached = max(reached, heights[spike])
        found.add(spike)
    return found


def _levels_and_limits(losses: NDArray[np.float32]) -> tuple[NDArray[np.float64], ...]:
    """For each step, from the steps before it. The first few have too short a past for a limit."""
    finite = np.isfinite(losses)
    latest_finite = np.maximum.accumulate(np.where(finite, np.arange(len(losses)), finite.argmax()))
    values = losses[latest_finite].astype(np.float64)
    changes = np.abs(np.diff(values, prepend=values[0]))

    def before_each_stride(series: NDArray[np.float64], count: int) -> NDArray[np.float64]:
        early = [np.resize(series[: max(1, n)], count) for n in range(0, count, _STRIDE)]
        late = sliding_window_view(np.append(series, np.zeros(count)), count)[::_STRIDE]
        return np.concatenate([early, late])[: -(-len(series) // _STRIDE)]

    level = np.median(before_each_stride(values, LEVEL_STEPS), axis=1)
    noise = np.quantile(before_each_stride(changes, NOISE_STEPS), 0.75, axis=1)
    least = min(_LEAST_RISE, _LEAST_SHARE_OF_FIRST_LOSS * abs(np.median(values[:3])))
    limit = level + np.maximum(_NOISES * noise, least)
    limit[: 8 // _STRIDE] = np.finfo(np.float32).max
    return tuple(np.repeat(one, _STRIDE)[: len(losses)] for one in (level, limit))
