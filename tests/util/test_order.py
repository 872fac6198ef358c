import numpy as np
import pytest

from glassrun._util.order import ExampleOrder, derive_seed, permute


@pytest.mark.parametrize("size", [*range(1, 20), 255, 256, 257, 1000, 65537])
def test_a_permutation_is_a_bijection(size):
    assert sorted(permute(size * 7, size, np.arange(size))) == list(range(size))


def test_the_order_never_changes():
    assert derive_seed("step", 0, 1) == 4596918991662588203
    assert permute(1, 10, np.arange(10)).tolist() == [9, 1, 5, 6, 2, 0, 7, 8, 4, 3]
    assert ExampleOrder(50_000, 0).at(np.array([0, 1, 50_000, 10**12]))[0].tolist() == [
        647,
        2870,
        17015,
        2821,
    ]
    assert ExampleOrder(1000, 1, block=64).at(np.array([0, 1, 64, 999]))[0].tolist() == [
        959,
        955,
        787,
        961,
    ]


def test_neighbouring_seeds_and_epochs_are_unrelated():
    def epoch(seed, number):
        return ExampleOrder(500, seed).at(np.arange(500) + 500 * number)[0]

    assert (epoch(0, 1) == epoch(1, 0)).mean() < 0.02
    assert (epoch(0, 0) == epoch(0, 1)).mean() < 0.02


@pytest.mark.parametrize("size", [3, 10, 37])
def test_every_example_is_as_likely_at_every_position(size):
    epochs = 4000
    examples, _ = ExampleOrder(size, 0).at(np.arange(size * epochs))
    counts = np.stack([np.bincount(column) for column in examples.reshape(epochs, size).T])
    expected, freedom = epochs / size, (size - 1) ** 2
    assert ((counts - expected) ** 2 / expected).sum() < 1.5 * freedom + 20


def test_a_block_shuffle_reads_one_block_at_a_time():
    examples, _ = ExampleOrder(1000, 0, block=64).at(np.arange(1000, 2000))
    assert sorted(examples) == list(range(1000))
    assert np.count_nonzero(np.diff(examples // 64)) == 15
    assert (np.diff(examples) == 1).mean() < 0.1
