import combinations
import pytest
from ranks import forks, on_processes

ALONE, TOGETHER = range(40), range(100, 116)


@pytest.mark.parametrize("seed", ALONE)
def test_stopping_and_resuming_equals_not_stopping_and_replays_exactly(tmp_path, seed):
    combinations.check(seed, tmp_path)
    combinations.check_replay(seed, tmp_path)


@forks
@pytest.mark.slow
def test_it_does_on_two_processes_too(tmp_path):
    on_processes(2, combinations.check_all, TOGETHER, tmp_path)
    for seed in TOGETHER:
        combinations.check_replay(seed, tmp_path, processes=2)


@pytest.mark.parametrize("seeds", [ALONE, TOGETHER])
def test_every_choice_is_drawn(seeds):
    cases = [combinations.draw(seed) for seed in seeds]
    for name, values in combinations.CHOICES.items():
        assert {case[name] for case in cases} == set(values)
