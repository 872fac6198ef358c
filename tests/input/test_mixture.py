import hashlib
import itertools
import pickle
import re

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from glassrun import Feature, GlassrunError, GlassrunWarning, InputReader, Mixture
from glassrun._data.readers import joining
from glassrun._data.readers.interleaving import Interleaving
from glassrun.records import Records, RecordWriter


def numbered(*sizes, **options):
    """Each example holds its own number in the mixture."""
    firsts = np.cumsum([0, *sizes])
    sources = {f"s{k}": {"n": np.arange(firsts[k], firsts[k + 1])} for k in range(len(sizes))}
    return Mixture(sources, **options)


def by_name(weights):
    return {f"s{k}": float(weight) for k, weight in enumerate(weights)}


def taken(reader, steps, start=0):
    return list(itertools.islice(reader.batches(start=start), steps))


def column(batches, name):
    return torch.cat([batch[name] for batch in batches]).numpy()


def random_weights(rng, count):
    """Even, lopsided, one giant among dwarfs, or with some left out."""
    weights = [
        np.ones(count),
        np.exp(rng.normal(size=count) * 3),
        np.array([count - 0.5, *[1] * (count - 1)]),
        rng.random(count) * (rng.random(count) < 0.5),
    ][rng.integers(4)]
    return weights if weights.any() else np.ones(count)


def worst_stretch(sources, shares):
    """The most that any source's count is off, over any stretch. `shares` is [rows, sources]."""
    off = np.cumsum((sources[:, None] == np.arange(shares.shape[1])) - shares, axis=0)
    return (np.maximum(off.max(0), 0) - np.minimum(off.min(0), 0)).max()


def assert_whole_epochs(numbers, first, size):
    for start in range(0, len(numbers), size):
        epoch = numbers[start : start + size]
        assert len(set(epoch)) == len(epoch) and first <= epoch.min() <= epoch.max() < first + size


@pytest.mark.parametrize("seed", range(12))
def test_shares_are_exact_over_any_stretch_and_sources_go_through_whole_epochs(seed):
    rng = np.random.default_rng(seed)
    count, rows = (1, 2, 3, 7, 30, 100)[seed % 6], int(rng.integers(20, 90))
    sizes, weights = rng.integers(1, 400, count), random_weights(rng, count)
    mixed = numbered(*sizes, weights=by_name(weights))
    start = int(rng.integers(10**9)) * (seed % 4 == 3)
    batches = taken(InputReader(mixed, batch_size=rows, seed=seed), 150, start)
    sources, numbers = column(batches, "source"), column(batches, "n")
    assert worst_stretch(sources, (weights / weights.sum())[None]) < 3.4
    assert not np.isin(sources, np.flatnonzero(weights == 0)).any()
    assert [mixed.origin(n)[0] for n in numbers[:99]] == [mixed.names[k] for k in sources[:99]]
    for k in range(0 if start else count):
        assert_whole_epochs(numbers[sources == k], sum(sizes[:k]), sizes[k])


@pytest.mark.parametrize("seed", range(6))
def test_a_schedule_is_followed_and_its_rounding_does_not_pile_up(seed):
    rng = np.random.default_rng(seed)
    count, steps = (2, 5, 40)[seed % 3], 900
    changes = [0, *sorted(rng.choice(range(1, steps), (3, 600)[seed % 2], replace=False))]
    stages = {int(step): random_weights(rng, count) for step in changes}
    schedule = {step: by_name(weights) for step, weights in stages.items()}
    mixed = numbered(*[23] * count, weights=schedule.pop(0), schedule=schedule)
    batches = taken(InputReader(mixed, batch_size=7), steps)
    shares = np.repeat([w / w.sum() for w in stages.values()], 7 * np.diff([*changes, steps]), 0)
    sources = column(batches, "source")
    assert worst_stretch(sources, shares) < 5
    assert shares[np.arange(len(sources)), sources].all()
    for k in range(count):
        assert_whole_epochs(column(batches, "n")[sources == k], 23 * k, 23)
    later = taken(InputReader(mixed, batch_size=7), 20, start=613)
    assert (column(later, "n") == column(batches[613:633], "n")).all()


def test_the_order_never_changes_since_stored_runs_resume_by_it():
    mixed = numbered(5, 9, 4, weights=by_name([3, 1, 2]), schedule={2: by_name([0, 1, 0.3])})
    reader = InputReader(mixed, batch_size=5, seed=1)
    expected = [4, 14, 2, 11, 0, 17, 3, 15, 1, 9, 16, 13, 5, 8, 6, 17, 10, 12, 7, 16]
    assert column(taken(reader, 4), "n").tolist() == expected
    far = column(taken(reader, 50, start=10**9), "n")
    assert hashlib.sha256(far.tobytes()).hexdigest()[:12] == "1cac1564bcfb"


def test_counting_agrees_with_dealing():
    rng = np.random.default_rng(0)
    shares = [random_weights(rng, 9) for _ in range(4)]
    turns = Interleaving([(n * 37, (w / w.sum()).tolist()) for n, w in enumerate(shares)])
    for first in (0, 36, 37, 100, 10**12):
        counts = turns.counts(first)
        for source, places, before in turns.between(first, first + 90):
            assert before == counts[source]
            counts[source] += len(places)
        assert (counts == turns.counts(first + 90)).all() and counts.sum() == first + 90


def test_each_epoch_and_each_source_has_an_order_of_its_own():
    batches = taken(InputReader(numbered(50, 50), batch_size=100), 2)
    orders = [b["n"][b["source"] == k].remainder(50).tolist() for b in batches for k in (0, 1)]
    assert len({*map(tuple, orders), tuple(range(50))}) == 5


@pytest.mark.parametrize(
    ("temperature", "expected"), [(None, [900, 100]), (2, [750, 250]), (1e9, [500, 500])]
)
def test_without_weights_shares_follow_size(temperature, expected):
    (batch,) = taken(InputReader(numbered(90, 10, temperature=temperature), batch_size=1000), 1)
    assert batch["source"].bincount().tolist() == expected


def stored(path, count, longest, first=0):
    rng = np.random.default_rng(count)
    features = {"ids": Feature("int64", (None,)), "n": Feature("int64"), "word": Feature("string")}
    with RecordWriter(path, features) as writer:
        for n in range(first, first + count):
            writer.write({"ids": [n + 1] * rng.integers(1, longest), "n": n, "word": f"w{n}"})
    return Records(path, features)


@pytest.fixture
def texts(tmp_path):
    return {"short": stored(tmp_path / "a", 90, 8), "long": stored(tmp_path / "b", 60, 40, 90)}


def test_rows_of_any_length_are_joined_alike_however_they_are_read(texts):
    mixed, both = Mixture(texts), Records([*texts["short"].paths, *texts["long"].paths])
    ways = [{}, {"workers": 1}, {"map": lambda example, rng: example, "workers": 0}]
    ahead, *others = (taken(InputReader(mixed, batch_size=6, **way), 30) for way in ways)
    for batch, *same in zip(ahead, *others, strict=True):
        assert batch["word"] == [f"w{n}" for n in batch["n"]] == same[0]["word"] == same[1]["word"]
        expected = both.batch(batch["n"].numpy())
        for one in (batch, *same):
            assert one["source"].tolist() == (batch["n"] >= 90).tolist()
            assert one["ids"].is_contiguous() and np.array_equal(one["ids"], expected["ids"])
    assert pickle.loads(pickle.dumps(mixed)).locate(93) == (f"long: {texts['long'].paths[0]}", 3)


def test_with_batch_tokens_weights_are_still_shares_of_the_examples(texts):
    reader = InputReader(Mixture(texts, weights={"short": 1, "long": 2}), batch_tokens=80)
    batches = taken(reader, 1500)
    assert all(b["ids"].numel() <= 80 and len(b["source"].unique()) == 1 for b in batches)
    sources, numbers = column(batches, "source"), column(batches, "n")
    assert sources.mean() == pytest.approx(2 / 3, abs=0.01)
    assert_whole_epochs(numbers[sources == 0], 0, 90)
    assert_whole_epochs(numbers[sources == 1], 90, 60)
    assert sorted(column(list(reader.once()), "n")) == list(range(150))
    with pytest.warns(GlassrunWarning, match="examples in 'long' are longer"):
        taken(InputReader(Mixture(texts), batch_tokens=80, max_length=20), 1)


def test_whole_batches_let_features_differ():
    sources = {"a": {"x": np.arange(10)}, "b": {"y": np.ones((7, 3)), "x": np.arange(7)}}
    mixed = Mixture(sources, weights={"a": 3, "b": 1}, whole_batches=True)
    batches = taken(reader := InputReader(mixed, batch_size=4), 200)
    sources = np.array([batch["source"].unique().item() for batch in batches])
    assert worst_stretch(sources, np.array([[0.75, 0.25]])) <= 1
    assert ["y" in batch for batch in batches] == sources.tolist()
    assert_whole_epochs(column([b for b in batches if "y" in b], "x"), 0, 7)
    assert [len(batch["x"]) for batch in reader.once()] == [4, 4, 2, 4, 3]


def test_anything_that_a_reader_reads_can_be_mixed(texts):
    pairs = TensorDataset(torch.ones(5, 2), torch.zeros(5).long())
    listed = [(np.zeros(2, "float32"), 1)] * 5
    mixed = Mixture({"dataset": pairs, "list": listed})
    inputs, labels = next(iter(InputReader(mixed, batch_size=10)))
    assert (inputs[:, 0] + labels).tolist() == [1] * 10
    as_dicts = InputReader(mixed, batch_size=10, map=lambda pair, rng: {"y": pair[1]}, workers=0)
    assert (batch := next(iter(as_dicts)))["source"].tolist() == batch["y"].tolist()
    rows = [{"ids": [7], "n": -1, "word": "listed"}]
    batch = next(iter(InputReader(Mixture({**texts, "rows": rows}), batch_size=151)))
    assert sorted(batch["n"].tolist()) == list(range(-1, 150))
    halves = {name: {"x": torch.full((4,), n).bfloat16()} for n, name in enumerate("ab")}
    batch = next(iter(InputReader(Mixture(halves, key="from"), batch_size=8)))
    assert batch["x"].dtype == torch.bfloat16 and batch["x"].tolist() == batch["from"].tolist()


X = {"x": np.zeros((4, 2), "float32")}


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        ({"x": np.zeros((0, 2))}, {}, "The source 'b' holds no examples"),
        (iter([]), {}, "The source 'b' needs a length and indexing"),
        ("data/b", {}, "The source 'b' needs a length and indexing"),
        ({"x": [1], "y": [1, 2]}, {}, "The source 'b': The arrays must have one length"),
        (Mixture({"c": X}), {}, "'b' is itself a Mixture"),
        (X, {"weights": {"a": 1, "b": -1}}, "weight of the source 'b' cannot be -1"),
        (X, {"weights": {"a": 1, "b": np.nan}}, "weight of the source 'b' cannot be nan"),
        (X, {"weights": {"a": 1, "bb": 1}}, "Unknown source in the weights: 'bb'. Did you mean"),
        (X, {"weights": {"a": 1}}, "The source 'b' has no weight"),
        (X, {"weights": {"a": 0, "b": 0}}, "add up to 0"),
        (X, {"weights": [1, 2]}, "Give the weights by name"),
        (X, {"weights": {"a": 1, "b": 1}, "temperature": 2}, "not both"),
        (X, {"temperature": 0}, "'temperature' cannot be 0"),
        (X, {"schedule": {-5: {"a": 1, "b": 1}}}, "'schedule' cannot be -5"),
        (X, {"schedule": {9: {"a": 1, "b": -2}}}, "weight after step 9 of the source 'b'"),
        (X, {"key": "x"}, "The source 'a' has a feature 'x'"),
        ({"y": X["x"]}, {}, "'x' is float32 of shape [2] in 'a', and missing in 'b'"),
        ({"x": np.zeros((4, 3), "float32")}, {}, "and float32 of shape [3] in 'b'"),
        ({"x": np.zeros((4, 2))}, {}, "and float64 of shape [2] in 'b'"),
        ([{"x": "text"}], {}, "'x' is numbers of shape [any] in 'a', and text in 'b'"),
    ],
)
def test_bad_input_is_named_before_any_batch(other, options, message):
    with pytest.raises(GlassrunError, match=re.escape(message)):
        InputReader(Mixture({"a": X, "b": other}, **options), batch_size=2)


def written(path, features, examples, read_as=None):
    with RecordWriter(path, features) as writer:
        for example in examples:
            writer.write(example)
    return Records(path, read_as or features)


@pytest.mark.parametrize("whole_batches", [False, True])
@pytest.mark.parametrize("kind", ["arrays", "strided", "records", "stored apart"])
def test_sources_read_as_one_give_the_same_batches(tmp_path, monkeypatch, kind, whole_batches):
    rng, sources = np.random.default_rng(0), {}
    features = {"x": Feature("uint8", (2, 3)), "ids": Feature("int64", (None,))}
    for name, size in by_name([9, 30, 4]).items():
        x = rng.integers(256, size=(int(size), 2, 3), dtype="u1")
        examples = [{"x": one, "ids": one.ravel()[: one[0, 0] % 7]} for one in x]
        if kind in ("arrays", "strided"):
            sources[name] = {"x": x, "y": x[:, 0, 0] if kind == "strided" else x.sum((1, 2)) / 2}
        else:
            other = {"x": Feature("int64", (2, 3))} if kind != "records" and size == 4 else {}
            sources[name] = written(tmp_path / name, features | other, examples, features)

    def read():
        mixture = Mixture(sources, whole_batches=whole_batches)
        batches = taken(InputReader(mixture, batch_size=5, padding_value=3), 40)
        batches += InputReader(pickle.loads(pickle.dumps(mixture)), batch_size=5).once()
        with pytest.raises(IndexError):
            mixture.batch([0, -1])
        return batches

    is_one = joining.as_one(Mixture(sources)._sources) is not None
    assert is_one == (kind in ("arrays", "records"))
    found = read()
    monkeypatch.setattr(joining, "as_one", lambda sources: None)
    torch.testing.assert_close(found, read(), rtol=0, atol=0)


def test_damage_in_a_mixture_names_its_own_file_and_record(tmp_path):
    sources = {name: written(tmp_path / name, None, [{"n": 1}] * 3) for name in "ab"}
    with (tmp_path / "b").open("r+b") as file:
        file.truncate(file.seek(0, 2) - 1)
    with pytest.raises(GlassrunError) as alone:
        sources["b"].batch([0, 2])
    with pytest.raises(GlassrunError, match=re.escape(str(alone.value))):
        Mixture(sources).batch([1, 3, 5])
