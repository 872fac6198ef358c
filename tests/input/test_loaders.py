import itertools
import os
import random
import sys
from collections import deque
from contextlib import closing

import numpy as np
import pytest
import torch
import toys
from ranks import forks, on_processes
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, default_collate, get_worker_info

from glassrun._data.readers.feeds import batches_once, feed_for
from glassrun._runs.tensor_files import file_chunks, pack, read_tree, write_file
from glassrun._torch.devices import CPU
from glassrun._torch.distributed.processes import ALONE, join_processes

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="spawning workers takes seconds")


class Noisy(data.Dataset):
    """Draws on the three global generators, one of its own, and one that it makes late."""

    def __init__(self):
        self.rng, self.late, self.epoch, self.loaded = np.random.default_rng(), None, 0, []

    def __len__(self):
        return 10

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        self.loaded.append(index)
        if index == 9:
            self.late = self.late or random.Random()
        drawn = [torch.rand(()).item(), np.random.rand(), random.random(), self.rng.random()]
        x = torch.tensor(drawn) + (self.late.random() if index == 9 else 0)
        return {"id": index, "x": x, "y": index % 3, "epoch": self.epoch}


class Carrying:
    """Has no length, and its order, its count and its generator carry across epochs."""

    def __init__(self):
        self.order, self.passes, self.rng = list(range(10)), 0, np.random.RandomState(3)

    def set_epoch(self, epoch):
        random.shuffle(self.order)

    def __iter__(self):
        self.rng.shuffle(self.order)
        for index in self.order[: 7 + self.passes % 3]:
            yield index if random.random() < 0.7 else self.rng.randint(10)
        self.passes += 1


class Continuing:
    """Short epochs from one endless iterator, in a list that it uses again."""

    def __init__(self):
        self.endless, self.recent = None, deque([0], 2)

    def __iter__(self):
        self.endless = self.endless or (random.randrange(10) for _ in itertools.count())
        batch = []
        for _ in range(3):
            batch += [self.recent[0], *itertools.islice(self.endless, 2)]
            self.recent.append(batch[-1])
            yield batch
            batch.clear()


class Endless:
    def __iter__(self):
        return (np.random.choice(10, 3) for _ in itertools.count())


def seeded():
    return torch.Generator().manual_seed(1)


SAMPLING = {
    "shuffled": lambda rows: {"batch_size": 3, "shuffle": True, "drop_last": True},
    "generator": lambda rows: {"batch_size": 3, "shuffle": True, "generator": seeded()},
    "weighted": lambda rows: {
        "batch_size": 3,
        "sampler": data.WeightedRandomSampler(range(1, 11), 8, generator=seeded()),
    },
    "subset": lambda rows: {"batch_size": 2, "sampler": data.SubsetRandomSampler([1, 4, 5, 8, 9])},
    "distributed": lambda rows: {"batch_size": 2, "sampler": DistributedSampler(rows, 2, 1)},
    "carrying": lambda rows: {"batch_size": 3, "sampler": Carrying()},
    "continuing": lambda rows: {"batch_sampler": Continuing()},
    "endless": lambda rows: {"batch_sampler": Endless()},
}


def loader(sampling="shuffled", **options):
    return DataLoader(rows := Noisy(), **SAMPLING[sampling](rows), **options)


def feed(batches, processes=ALONE):
    return closing(feed_for(batches, 5, processes, CPU))


def read(batches, steps, after=None):
    with feed(batches) as one:
        if after:
            one.go_on_after(*after)
        return [one.batch(number).data for number in steps]


def stored(state, folder):
    write_file(folder / "state", file_chunks(pack(state)))
    return read_tree(folder / "state")


@pytest.mark.parametrize("sampling", SAMPLING)
def test_a_loader_resumes_at_any_step_and_loads_nothing_earlier(tmp_path, sampling):
    with feed(first := loader(sampling)) as one:
        states, whole = [one.state_after(0)], []
        for number in range(1, 13):
            whole.append(batch := one.batch(number))
            assert batch.examples.tolist() == batch.data["id"].tolist()
            # A step that fails leaves the one before it to be saved.
            states[-1] = one.state_after(number - 1) if number % 2 else states[-1]
            states.append(one.state_after(number))
    whole = [batch.data for batch in whole]
    assert len((drawn := torch.cat([batch["x"] for batch in whole])).unique()) == drawn.numel()
    for stop, state in enumerate(states[:-1]):
        again, after = loader(sampling), (stop, [stored(state, tmp_path)])
        toys.assert_identical(read(again, [stop + 1], after), [whole[stop]])
        assert set(again.dataset.loaded) == set(whole[stop]["id"].tolist())
        start = max(1, stop)  # A step's hooks may be left to run.
        toys.assert_identical(read(again, range(start, 13), after), whole[start - 1 :])
    assert first.dataset.epoch == 0
    toys.assert_identical(read(first, [11, 2, 7]), [whole[10], whole[1], whole[6]])


@needs_fork
@pytest.mark.parametrize(("sampling", "persistent"), [("carrying", False), ("generator", True)])
def test_workers_change_no_batch_and_resume_from_what_they_had_fetched(sampling, persistent):
    whole = read(loader(sampling), range(1, 10))
    with feed(loader(sampling, num_workers=2, persistent_workers=persistent)) as one:
        toys.assert_identical([one.batch(number).data for number in range(1, 6)], whole[:5])
        after = 5, [one.state_after(5)]
    toys.assert_identical(read(loader(sampling, num_workers=1), range(6, 10), after), whole[5:])


def test_the_order_is_the_loaders_own_and_its_generator_is_left_as_it_was():
    given = loader("generator")
    found = [batch["id"].tolist() for batch in read(given, range(1, 9))]
    assert found == [batch["id"].tolist() for _ in range(2) for batch in given]


def test_a_sampler_that_training_steers_resumes_exactly(tmp_path):
    def rows(name, steps):
        sampler = data.WeightedRandomSampler(torch.ones(10), 9)
        trainer = toys.trainer(tmp_path / name, data=DataLoader(Noisy(), 3, sampler=sampler))
        trainer.steps = steps
        for step in trainer.iterate():
            sampler.weights[step.batch["id"]] /= 50
            yield step.batch["x"]

    toys.assert_identical([*rows("cut", 2), *rows("cut", 6), *rows("cut", 9)], [*rows("whole", 9)])


class InWorkers:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        info = get_worker_info()
        return torch.tensor([self.rng.integers(1 << 60), info.id, info.seed, os.getpid()])


def give_a_generator(worker):
    get_worker_info().dataset.rng = np.random.default_rng(0)


@needs_fork
def test_workers_are_set_up_and_kept_as_the_loader_says():
    options = {"num_workers": 2, "worker_init_fn": give_a_generator, "persistent_workers": True}
    given = DataLoader(InWorkers(), 2, **options)
    whole = torch.stack(read(given, range(1, 7)))
    assert len(whole[..., 0].unique()) == 12 and len(whole[..., 3].unique()) == 2
    toys.assert_identical(torch.stack(read(given, range(2, 7))), whole[1:])


def test_a_dataset_may_load_a_whole_batch():
    class Several(Noisy):
        def __getitems__(self, indices):
            return default_collate([self[index] for index in indices])

    rows = data.TensorDataset(torch.arange(10))
    sampler = data.BatchSampler(data.RandomSampler(rows), 4, False)
    for given, key in [
        (DataLoader(rows, None, sampler=sampler), 0),
        (DataLoader(Several(), 4, True, collate_fn=dict), "id"),
    ]:
        with feed(given) as one:
            assert (batch := one.batch(5)).examples.tolist() == batch.data[key].tolist()


def test_tensors_come_as_the_loader_would_give_them():
    pictures = torch.rand(7, 2, 3, 4).permute(0, 3, 1, 2)
    given = DataLoader(data.TensorDataset(pictures, torch.arange(7)), 3, True, generator=seeded())
    found = read(given, [1, 2, 3])
    torch.testing.assert_close(found, list(given), rtol=0, atol=0, check_stride=True)


def test_a_list_of_batches_resumes_exactly(tmp_path):
    batches = [toys.points(8, seed) for seed in range(4)]
    for name, steps in [("whole", 10), ("cut", 3), ("cut", 10)]:
        toys.trainer(tmp_path / name, data=batches, steps=steps).run()
    toys.assert_identical(toys.weights(tmp_path / "cut"), toys.weights(tmp_path / "whole"))


def test_a_loader_with_an_iteration_of_its_own_keeps_it():
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    assert read(Doubling(range(4), 2), [1, 2])[1].tolist() == [4, 6]


def test_a_position_that_holds_only_the_epoch_goes_on_in_that_epoch():
    whole = read(loader(), range(1, 8))
    toys.assert_identical(read(loader(), [6, 7], (5, [{"epoch": 1, "data": None}])), whole[5:])
    assert read(loader(), [9], (8, [{"epoch": 1, "data": None}]))[0]["epoch"][0] == 1


def test_each_evaluation_is_given_the_same_batches():
    given = loader("generator")
    first, second = (list(batches_once(given, ALONE, CPU)) for _ in range(2))
    toys.assert_identical([one.data for one in first], [one.data for one in second])
    assert sorted(np.concatenate([one.examples for one in first])) == list(range(10))


def of_rank(rank, size):
    return DataLoader(rows := Noisy(), 2, sampler=DistributedSampler(rows, size, rank))


class Uneven(DistributedSampler):
    def __iter__(self):
        return iter(list(super().__iter__())[: 5 - 3 * self.rank])


def read_on_two(rank, folder):
    with feed(of_rank(rank, 2), join_processes(CPU)) as one:
        batches = [(one.batch(number), one.state_after(number)) for number in range(1, 9)]
    torch.save(batches, folder / str(rank))
    for name, steps in [("whole", 8), ("cut", 2), ("cut", 3), ("cut", 8)]:
        uneven = DataLoader(rows := Noisy(), 2, sampler=Uneven(rows))
        toys.trainer(folder / name, data=uneven, steps=steps).run()


@forks
def test_one_process_gives_the_batches_of_each_rank(tmp_path):
    on_processes(2, read_on_two, tmp_path)
    toys.assert_identical(toys.weights(tmp_path / "cut"), toys.weights(tmp_path / "whole"))
    ranks = [torch.load(tmp_path / str(rank), weights_only=False) for rank in range(2)]
    states = [own[3][1] for own in ranks]
    for number in range(5, 9):
        with feed(of_rank(0, 1)) as one:
            one.go_on_after(number - 1, states)
            parts = one.per_process(number, one.batch(number), 2)
            states = [one.state_after(number)]
        for part, own in zip(parts, ranks, strict=True):
            toys.assert_identical(part[:4], own[number - 1][0][:4])
