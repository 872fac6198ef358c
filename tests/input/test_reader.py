import itertools
import os
import random
import sys
import time

import numpy as np
import pytest
import torch
import toys

from glassrun import Feature, GlassrunError, GlassrunWarning, InputReader
from glassrun._data.readers.feeds import feed_for
from glassrun._data.readers.reader import reading_of
from glassrun._torch.devices import CPU
from glassrun._torch.distributed.processes import Processes
from glassrun.records import Records, RecordWriter


def take(batches, count):
    return list(itertools.islice(batches, count))


class Noisy:
    """A dataset that draws on all three global generators."""

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return {"id": index, "x": torch.rand(2) + np.random.rand() + random.random()}


def shift(example, rng):
    return {**example, "x": example["x"] + rng.random()}


def mix(batch, context):
    noise = torch.rand(len(context.examples), 1, generator=context.generator)
    return {**batch, "x": batch["x"].roll(1, 0) + noise + context.epochs[:, None]}


def test_each_epoch_holds_each_example_once_in_a_new_order():
    ids = torch.cat([b["id"] for b in take(InputReader({"id": np.arange(10)}, batch_size=4), 5)])
    assert sorted(ids[:10].tolist()) == sorted(ids[10:].tolist()) == list(range(10))
    assert ids[:10].tolist() != ids[10:].tolist()


def test_any_step_is_reached_at_once_and_in_agreement():
    reader, far = InputReader(Noisy(), batch_size=4, map=shift, transform=mix, workers=0), 10**9
    toys.assert_identical(
        take(reader.batches(start=far), 4)[2:], take(reader.batches(start=far + 2), 2)
    )


def test_workers_do_not_change_the_batches_or_the_global_generators():
    state = torch.get_rng_state(), random.getstate()
    here, there = (
        take(InputReader(Noisy(), batch_size=4, map=shift, workers=n), 6) for n in (0, 2)
    )
    toys.assert_identical(here, there)
    assert torch.equal(state[0], torch.get_rng_state()) and state[1] == random.getstate()
    drawn = torch.cat([batch["x"][:, 0] for batch in here])
    assert len(drawn.unique()) == len(drawn)


@pytest.mark.parametrize("transform", [None, mix])
@pytest.mark.parametrize("size", [2, 3, 7])
def test_processes_share_the_same_global_batches(size, transform):
    reader = InputReader(Noisy(), batch_size=5, transform=transform)
    reading = reading_of(reader)
    streams = [
        reading.batches_from(reading.plan(0), 0, Processes(rank, size), CPU) for rank in range(size)
    ]
    for whole, *parts in take(zip(reader, *streams, strict=True), 4):
        toys.assert_identical(torch.cat([p.data["x"][: p.rows] for p in parts]), whole["x"])


def test_a_slow_source_keeps_its_order_in_threads():
    class Slow:
        def __len__(self):
            return 40

        def batch(self, indices):
            time.sleep(0.002)
            return {"id": indices}

    batches = InputReader(Slow(), batch_size=3).once()
    assert torch.cat([batch["id"] for batch in batches]).tolist() == list(range(40))


def test_a_map_that_works_in_place_does_not_spoil_the_source():
    def double(example, rng):
        example["x"] *= 2
        return example

    batches = take(InputReader({"x": np.ones((2, 3))}, batch_size=2, map=double, workers=0), 3)
    assert all((batch["x"] == 2).all() for batch in batches)


def test_examples_of_any_length_are_padded_and_text_stays_text():
    examples = [{"ids": [1, 2, 3], "name": "a"}, {"ids": [], "name": "b"}]
    (batch,) = InputReader(examples, batch_size=2).once()
    assert batch["ids"].tolist() == [[1, 2, 3], [0, 0, 0]] and batch["ids"].dtype == torch.int64
    assert (batch["ids_length"].tolist(), batch["name"]) == ([3, 0], ["a", "b"])


@pytest.fixture
def sentences(tmp_path):
    features = {"id": Feature("int64"), "tokens": Feature("int64", (None,))}
    lengths = [*np.random.default_rng(0).integers(1, 60, 297), 150, 150, 500]
    with RecordWriter(tmp_path / "sentences", features) as writer:
        for number, length in enumerate(lengths):
            writer.write({"id": number, "tokens": np.ones(length, np.int64)})
    return Records(tmp_path / "sentences", features)


def test_token_batches_fit_their_budget_and_cover_each_epoch(sentences):
    reader = InputReader(sentences, batch_tokens=200, max_length=100)
    with pytest.warns(GlassrunWarning, match="3 of 300 examples are longer"):
        steps = int(reading_of(reader).steps_per_epoch())
        batches, resumed = take(reader, 2 * steps), take(reader.batches(start=steps + 5), 3)
    for epoch in (batches[:steps], batches[steps:]):
        assert sorted(torch.cat([batch["id"] for batch in epoch]).tolist()) == list(range(297))
    assert max(batch["tokens"].numel() for batch in batches) <= 200
    assert torch.cat([batch["tokens"].flatten() for batch in batches]).float().mean() > 0.9
    toys.assert_identical(resumed, batches[steps + 5 : steps + 8])
    assert sorted(torch.cat([batch["id"] for batch in reader.once()]).tolist()) == list(range(300))


def fail(example, rng):
    raise KeyError("no such picture")


def die(example, rng):
    os._exit(3)


@pytest.mark.parametrize(("work", "message"), [(fail, r"(?s)in fail.*picture"), (die, "exited")])
def test_a_failing_worker_is_an_error_and_no_hang(work, message):
    with pytest.raises((KeyError, RuntimeError), match=message):
        take(InputReader(Noisy(), batch_size=2, map=work, workers=1), 1)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ({"x": [1, 2], "y": [1]}, {"batch_size": 1}, "one length"),
        ([], {"batch_size": 1}, "no examples"),
        ([1], {}, "either batch_size or batch_tokens"),
        ([1], {"batch_size": -1}, "'batch_size' cannot be -1"),
        ([{"a": 1}, {"a": 1, "b": 2}], {"batch_size": 2}, "different keys"),
        ([{"ids": [1]}], {"batch_size": 1, "padding_value": {"idz": 1}}, "idz.*ids"),
        ([1], {"batch_size": 1, "padding_value": 1, "collate": list}, "not to `collate`"),
        (iter([1]), {"batch_size": 1}, "length and indexing"),
        ([{"x": np.ones((2, 2))}, {"x": np.ones((2, 3))}], {"batch_size": 2}, r"'x'.*\[2, 3\]"),
    ],
)
def test_mistakes_are_named(source, options, message):
    with pytest.raises(GlassrunError, match=message):
        take(InputReader(source, **options), 1)


@pytest.mark.parametrize("transform", [None, lambda batch, context: batch])
def test_one_process_can_tell_what_each_of_several_was_given(transform):
    rows = [{"tokens": np.arange(1 + n)} for n in range(9)]
    reader = InputReader(rows, batch_size=3, transform=transform)
    alone = feed_for(reader, 0, Processes(), CPU)
    for rank, part in enumerate(alone.per_process(2, alone.batch(2), 4)):
        given = feed_for(reader, 0, Processes(rank, 4), CPU).batch(2)
        assert (part.rows, part.total_rows) == (given.rows, given.total_rows)
        assert part.examples.tolist() == given.examples.tolist()
        torch.testing.assert_close(part.data, given.data)
    assert rank == 3


class Jitter:
    """Draws on a generator of each kind, and on one that it makes when it is first called."""

    def __init__(self):
        self.held = [np.random.default_rng(), np.random.RandomState(), random.Random()]
        self.of_torch = torch.Generator()

    def __call__(self, *given):
        self.late = getattr(self, "late", None) or np.random.default_rng()
        drawn = [one.random() for one in (*self.held, self.late)]
        return torch.tensor([[*drawn, torch.rand((), generator=self.of_torch)]], dtype=float)


class Jittered:
    def __init__(self):
        self.jitter = Jitter()

    def __len__(self):
        return 4


class JitteredRows(Jittered):
    def __getitem__(self, index):
        return self.jitter()


class JitteredBatches(Jittered):
    def batch(self, indices):
        return {"x": self.jitter()}


@pytest.mark.parametrize("place", ["map", "collate", "transform", JitteredRows, JitteredBatches])
def test_generators_of_the_users_own_are_seeded_and_then_put_back(place):
    def read(start, workers=0):
        source, options = (range(4), {place: Jitter()}) if type(place) is str else (place(), {})
        jitter = options.get(place) or source.jitter
        before = jitter.held[2].getstate()
        reader = InputReader(source, batch_size=2, workers=workers, **options)
        batches = take(reader.batches(start=start), 6 - start)
        assert jitter.held[2].getstate() == before
        return torch.stack([one["x"] if isinstance(one, dict) else one for one in batches])

    whole = read(0)
    assert len(whole.unique()) == whole.numel()
    toys.assert_identical(read(3, workers=2 * (sys.platform == "linux")), whole[3:])


@pytest.mark.parametrize("mapped", [None, lambda example, rng: example])
def test_a_batchs_keys_do_not_depend_on_its_rows(mapped):
    rows = [{"ids": [1] * (2 + (n == 40)), "x": np.ones(3)} for n in range(65)]
    batches = list(InputReader(rows, batch_size=16, map=mapped).once())
    assert all(batch.keys() == {"ids", "ids_length", "x"} for batch in batches)
    assert batches[-1]["ids_length"].tolist() == [2]


def test_padding_is_the_value_that_is_asked_for(sentences):
    def first(source, value):
        return next(InputReader(source, batch_size=2, padding_value=value).once())

    pairs = [([1], [2]), ([3, 4], [5, 6])]
    assert [one[0].tolist() for one in first(pairs, {1: -100})] == [[1, 0], [2, -100]]
    assert [one[0].tolist() for one in first(pairs, 7)] == [[1, 7], [2, 7]]
    assert first([{"ids": [1]}], {"ids": 9})["ids_length"].tolist() == [1]
    for source in (sentences, [sentences[0], sentences[1]]):
        tokens = first(source, {"tokens": -1})["tokens"]
        assert (tokens == 1).sum(1).tolist() == sentences.lengths("tokens")[:2].tolist()
        assert tokens.unique().tolist() == [-1, 1]


def test_rows_keep_their_numbers_if_collate_sorts_in_place(tmp_path):
    def collate(examples):
        examples.sort(key=lambda example: example["x"][0])
        return torch.utils.data.default_collate(examples)

    points = toys.points()
    data = InputReader(points, batch_size=16, collate=collate)
    for step in toys.trainer(tmp_path, data=data, steps=3).iterate():
        assert np.array_equal(step.batch["x"], points["x"][step.examples])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_example_fails_its_own_batch_and_no_earlier_one(workers):
    def load(number, rng):
        if number == 2:
            raise OSError("a bad example")
        return {"ids": np.arange(number + 1)}

    reader = InputReader(list(range(9)), batch_size=1, map=load, workers=workers, shuffle=False)
    batches = iter(reader)
    assert [next(batches)["ids_length"].item() for _ in range(2)] == [1, 2]
    with pytest.raises(OSError, match="a bad example"):
        next(batches)
