import queue
import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import toys
from ranks import forks, on_processes
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset

from glassrun import GlassrunWarning


class Stream:
    """Batches of the given sizes. With `forgets`, its state leaves out what shuffles it."""

    def __init__(self, sizes, seed=0, forgets=False):
        self.sizes, self.seed, self.forgets, self.position, self.read = sizes, seed, forgets, 0, 0

    def __iter__(self):
        while self.position < len(self.sizes):
            self.position, self.read = self.position + 1, self.read + 1
            seed = self.seed + (self.read if self.forgets else self.position)
            yield toys.points(self.sizes[self.position - 1], seed)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_the_epoch_reaches_the_dataset(tmp_path):
    class Rows(IterableDataset):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter([{"x": torch.ones(4), "y": self.epoch}] * 4)

    trainer = toys.trainer(tmp_path, data=DataLoader(Rows(), 2), steps=6)
    assert [step.batch["y"][0] for step in trainer.iterate()] == [0, 0, 1, 1, 2, 2]


class Shuffled(IterableDataset):
    """It has no state, and draws from its own generator and from the global one."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __iter__(self):
        for n in torch.randperm(8, generator=self.generator).tolist():
            yield {"x": n + torch.rand(4), "y": n % 2}


def seen(run_dir, data, steps):
    trainer = toys.trainer(run_dir, data=data, steps=steps)
    return [step.batch["x"].tolist() for step in trainer.iterate()]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_without_a_state_resumes_exactly(tmp_path, workers):
    def rows(name, steps):
        return seen(tmp_path / name, DataLoader(Shuffled(), 2, num_workers=workers), steps)

    assert rows("a", 11) == [row for steps in (1, 4, 5, 7, 11) for row in rows("b", steps)]


class Counting(IterableDataset):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        yield from ({"x": torch.ones(4) * self.epoch + n, "y": n % 2} for n in range(8))


class ShuffledInPlace(IterableDataset):
    def __init__(self):
        self.rows = [*range(8)]

    def __iter__(self):
        random.shuffle(self.rows)
        return ({"x": torch.ones(4) * n, "y": n % 2} for n in self.rows)


@pytest.mark.parametrize(("kind", "workers"), [(Counting, 0), (Counting, 1), (ShuffledInPlace, 0)])
def test_a_stream_that_carries_something_across_epochs_resumes_exactly(tmp_path, kind, workers):
    def rows(name, steps):
        loader = DataLoader(kind(), 2, num_workers=workers, persistent_workers=bool(workers))
        found = seen(tmp_path / name, loader, steps)
        loader._iterator = None  # Left to the garbage collector, a worker takes 5 s to end.
        return found

    assert rows("a", 18) == [row for steps in (4, 5, 8, 11, 18) for row in rows("b", steps)]


def test_a_queue_with_epochs_loses_no_batch(tmp_path):
    class Epochs:
        def __init__(self):
            self.waiting = queue.SimpleQueue()
            for seed in range(20):
                self.waiting.put(toys.points(8, seed))

        def __iter__(self):
            return (self.waiting.get() for _ in range(3))

    whole, first = seen(tmp_path / "a", Epochs(), 12), seen(tmp_path / "b", data := Epochs(), 5)
    with pytest.warns(GlassrunWarning, match="not exact.*begins with another batch"):
        assert first + seen(tmp_path / "b", data, 12) == whole


def test_a_generator_resumes_where_it_was_and_a_queue_loses_no_batch(tmp_path):
    def batches():
        return (toys.points(8, seed) for seed in range(20))

    whole = seen(tmp_path / "a", batches(), 8)
    assert seen(tmp_path / "b", batches(), 3) + seen(tmp_path / "b", batches(), 8) == whole
    first = seen(tmp_path / "c", once := batches(), 3)
    with pytest.warns(GlassrunWarning, match="not exact.*begins with another batch"):
        assert first + seen(tmp_path / "c", once, 8) == whole


def test_a_state_that_does_not_bring_the_data_back_is_told(tmp_path):
    toys.trainer(tmp_path, data=Stream([8] * 5, forgets=True), steps=3).run()
    with pytest.warns(GlassrunWarning, match="not exact.*another batch"):
        toys.trainer(tmp_path, data=Stream([8] * 5, forgets=True)).run()


@pytest.mark.parametrize("save_every", [5, 7])
def test_data_that_ran_out_stays_finished(tmp_path, save_every):
    for _ in range(2):
        data = (toys.points(8) for _ in range(10))
        run = toys.trainer(tmp_path, data=data, steps=None, save_every=save_every).run()
    assert run.steps[-1] == 10


def test_hugging_face_streams_resume_exactly(tmp_path):
    datasets = pytest.importorskip("datasets")
    loader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def rows(name, steps, buffer=0):
        stream = datasets.Dataset.from_dict(toys.points(32)).to_iterable_dataset(4)
        stream = stream.shuffle(seed=0, buffer_size=buffer) if buffer else stream
        trainer = toys.trainer(
            tmp_path / name, data=loader(stream.with_format("torch"), 8), steps=steps
        )
        return [step.batch["x"].tolist() for step in trainer.iterate()]

    assert rows("a", 12) == rows("b", 2) + rows("b", 4) + rows("b", 5) + rows("b", 12)
    shuffled = rows("c", 8, buffer=16)
    assert shuffled[:4] != shuffled[4:]


@pytest.mark.parametrize("seeded", [True, False])
def test_a_shuffling_loader_resumes_exactly_at_any_step(tmp_path, seeded):
    loader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    examples = [{"x": x, "y": y} for x, y in zip(*toys.points(32).values(), strict=True)]

    def rows(name, steps, start=0):
        torch.manual_seed(start)
        generator = torch.Generator().manual_seed(0) if seeded else None
        data = loader(examples, 8, shuffle=True, generator=generator)
        trainer = toys.trainer(tmp_path / str(name), data=data, steps=steps)
        return [step.batch["x"].tolist() for step in trainer.iterate()]

    whole = rows("whole", 14)
    for stop in (1, 3, 4, 5, 7):
        assert rows(stop, stop) + rows(stop, 14, start=stop) == whole, stop


class Noising(Stream):
    def __iter__(self):
        return ({**one, "x": one["x"] + self.rng.random()} for one in super().__iter__())


class Shuffling(Stream):
    def __iter__(self):
        order = self.rng.permutation(3)
        for _ in super().__iter__():
            yield toys.points(8, order[self.position - 1])


@pytest.mark.parametrize("kind", [Noising, Shuffling])
def test_a_generator_that_a_streams_state_leaves_out_is_saved(tmp_path, kind):
    def rows(name, steps):
        (stream := kind([8] * 3)).rng = np.random.default_rng(0)
        trainer = toys.trainer(tmp_path / name, data=stream, steps=steps)
        return [step.batch["x"].tolist() for step in trainer.iterate()]

    assert [one for steps in (2, 3, 4, 5, 9) for one in rows("cut", steps)] == rows("whole", 9)


SIZES = [[9, 3, 20], [1, 14]]


def streams_on_two(rank, folder):
    for parallel in ("ddp", "fsdp"):
        options = {"optimizer": toys.sgd, "steps": 3, "microbatches": 2, "parallel": parallel}
        toys.trainer(folder / parallel, data=Stream(SIZES[rank], 10 * rank), **options).run()
    with pytest.warns(GlassrunWarning, match="identical rows"):
        toys.trainer(folder / "same", data=Stream([8] * 5)).run()
    with warnings.catch_warnings(record=True, action="always") as told:
        toys.trainer(folder / "lists", data=[toys.points(8, rank)]).run()
    assert any("drops all but its part" in str(one.message) for one in told)
    toys.trainer(folder / "gathered", loss=contrastive, optimizer=toys.sgd).run()


def contrastive(model, batch):
    """As in docs/distributed.md."""
    codes, views = model(batch["x"]), model(batch["x"] + 0.1)
    labels = torch.arange(len(codes))
    if dist.is_initialized():
        views = torch.cat(torch.distributed.nn.functional.all_gather(views))
        labels += dist.get_rank() * len(codes)
    return functional.cross_entropy(codes @ views.T, labels)


@forks
def test_rows_are_counted_across_processes_and_none_is_dropped(tmp_path):
    import torch.distributed.nn.functional

    on_processes(2, streams_on_two, tmp_path)
    own = [list(Stream(sizes, 10 * rank)) for rank, sizes in enumerate(SIZES)]
    parts = [[batches[step] for batches in own if step < len(batches)] for step in range(3)]
    joined = [{k: torch.cat([torch.tensor(p[k]) for p in step]) for k in "xy"} for step in parts]
    toys.trainer(tmp_path / "alone", data=joined, optimizer=toys.sgd, steps=3).run()
    for parallel in ("ddp", "fsdp"):
        torch.testing.assert_close(
            toys.weights(tmp_path / parallel), toys.weights(tmp_path / "alone")
        )
    with pytest.warns(GlassrunWarning, match="read by 2 processes and is now read by 1"):
        toys.trainer(tmp_path / "same", data=Stream([8] * 5), steps=11).run()
    toys.trainer(tmp_path / "whole", loss=contrastive, optimizer=toys.sgd).run()
    torch.testing.assert_close(
        toys.weights(tmp_path / "gathered"), toys.weights(tmp_path / "whole")
    )
