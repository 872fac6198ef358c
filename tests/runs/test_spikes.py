import numpy as np
import pytest

from glassrun._core.journal import ENTRY
from glassrun._core.spikes import find_spikes


def journal(losses):
    entries = np.zeros(len(losses), ENTRY)
    entries["step"], entries["loss"], entries["applied"] = np.arange(len(losses)) + 1, losses, 1
    return entries


def falling(count):
    return 2 + 5 * np.exp(-np.arange(count) / 60) + np.random.default_rng(0).normal(0, 0.1, count)


@pytest.mark.parametrize("count", [0, 1, 5, 70, 50_000])
def test_noise_is_no_spike(count):
    assert find_spikes(journal(falling(count))) == []


def test_the_long_tail_of_a_loss_near_zero_is_no_spike():
    tail = np.random.default_rng(0).lognormal(-6, 1.2, 5000)
    assert find_spikes(journal(2.3 * np.exp(-np.arange(5000) / 30) + tail)) == []


def test_each_spike_is_found_once_with_its_extent():
    losses = falling(1000)
    losses[299], losses[599:603], losses[899] = 17.4, [4, 9, 6, 4], np.nan
    found = [(one.step, one.last, one.peak) for one in find_spikes(journal(losses))]
    assert found == [(300, 300, pytest.approx(17.4)), (600, 603, 9), (900, 900, np.inf)]


def test_a_step_that_was_passed_over_is_no_spike():
    entries = journal(falling(200))
    entries["loss"][150], entries["applied"][150] = 50, 0
    assert find_spikes(entries) == []


def test_a_loss_that_stays_nan_is_one_spike():
    losses = [1.0] * 30 + [np.nan] * 300
    assert [one[:2] for one in find_spikes(journal(losses))] == [(31, 330)]
