"""A mixture in a run: resumed, changed, shared among processes, and looked into."""

import logging

import numpy as np
import pytest
import torch
import toys
import troubled
from ranks import forks, on_processes
from troubled import assert_relived, lived

from glassrun import GlassrunError, GlassrunWarning, InputReader, Mixture, NonFiniteError, debug
from glassrun.summary import read_scalars

SIZES = {"web": 101, "code": 37, "books": 53}
FIRSTS = {"web": 0, "code": 101, "books": 138}
WAYS = {
    "rows": ({}, {"batch_size": 16}),
    "whole": ({"whole_batches": True}, {"batch_size": 16}),
    "tokens": ({}, {"batch_tokens": 64}),
}


def source(name, way="rows"):
    data = toys.points(SIZES[name], seed=SIZES[name])
    if way != "tokens":
        return data
    pairs = enumerate(zip(data["x"], data["y"], strict=True))
    return [{"x": x, "y": y, "ids": [1] * (1 + n % (3 * len(name)))} for n, (x, y) in pairs]


def trainer(run_dir, way="rows", *, steps=30, schedule=None, reading=None, options=None, **weights):
    mixing, batching = WAYS[way]
    sources = {name: source(name, way) for name in weights}
    mixed = Mixture(sources, weights=weights, schedule=schedule, **mixing)
    reader = InputReader(mixed, **batching, **reading or {})
    return toys.trainer(run_dir, data=reader, steps=steps, **options or {})


def examples(seen, steps=None):
    return np.concatenate([seen[number][2] for number in steps or sorted(seen)])


def of(name, numbers):
    return numbers[(numbers >= FIRSTS[name]) & (numbers < FIRSTS[name] + SIZES[name])]


@pytest.mark.parametrize("way", WAYS)
def test_resuming_equals_not_stopping(tmp_path, way):
    mix = {"web": 3, "code": 1, "schedule": {12: {"web": 1, "code": 2}}}
    whole, cut = lived(trainer(tmp_path / "whole", way, **mix)), {}
    for steps in (5, 12, 13, 30):
        lived(trainer(tmp_path / "cut", way, steps=steps, **mix), cut)
    assert examples(cut).tolist() == examples(whole).tolist()
    toys.assert_identical(toys.weights(tmp_path / "cut"), toys.weights(tmp_path / "whole"))


@pytest.mark.parametrize("way", WAYS)
def test_changes_apply_from_the_resume_and_every_earlier_step_can_be_replayed(tmp_path, way):
    first = InputReader(source("web", way), **WAYS[way][1])
    seen = lived(toys.trainer(tmp_path, data=first, steps=5))
    lived(trainer(tmp_path, way, steps=15, web=3, code=1), seen)
    lived(trainer(tmp_path, way, steps=22, web=0, code=1), seen)
    lived(today := trainer(tmp_path, way, steps=40, web=1, code=1, books=2), seen)

    unchanged = lived(trainer(tmp_path / "unchanged", way, steps=150, web=1, code=1, books=1))
    for name in SIZES:
        read = of(name, examples(seen))
        assert len(read) > SIZES[name] / 2
        assert read.tolist() == of(name, examples(unchanged))[: len(read)].tolist()
    assert len(of("code", only := examples(seen, range(16, 23)))) == len(only)
    if way == "rows":
        assert abs(len(of("web", examples(seen, range(6, 16)))) - 120) <= 1
        assert abs(len(of("books", examples(seen, range(23, 41)))) - 144) <= 2
    assert_relived(today, seen, [6, 15, 16, 22, 23, 37])
    assert debug.rewind(today, 3).examples == seen[3][2]
    assert set(debug.rewind(today, 20).sources) == {"code"}


def test_a_replay_crosses_a_change_of_weights_without_a_checkpoint_there(tmp_path, caplog):
    options = {"keep": 1, "earlier_gb": 0}
    seen = lived(trainer(tmp_path, steps=10, web=3, code=1, options=options))
    with caplog.at_level(logging.INFO, "glassrun"):
        lived(today := trainer(tmp_path, web=1, code=3, books=1, options=options), seen)
    assert "Changed mixture.weights.web: 3.0 -> 1.0" in caplog.text
    assert not list(tmp_path.rglob("00000010"))
    assert_relived(today, seen, [4, 11, 25])
    assert "12 from web, 4 from code" in str(debug.rewind(today, 4))


def test_a_fork_goes_on_with_todays_weights_and_diff_finds_where(tmp_path):
    seen = lived(trainer(tmp_path / "a", steps=10, web=3, code=1))
    lived(today := trainer(tmp_path / "a", steps=20, web=1, code=1, books=1), seen)
    same = debug.fork(today, tmp_path / "same", step=13)
    toys.assert_identical(toys.weights(same.run().path), toys.weights(tmp_path / "a"))

    early = debug.fork(today, tmp_path / "early", step=6, skip_examples=range(138, 150))
    forked = lived(early, {number: seen[number] for number in range(1, 7)})
    assert of("books", examples(forked, [7, 8])).min() >= 150
    assert sorted(of("web", examples(forked))[:101]) == list(range(101))
    assert_relived(early, forked, [5, 12])
    found = debug.diff(today, early)
    assert found.step == 7 and "other examples" in found.where


def batches_on(rank, folder):
    found = {}
    for way in WAYS:
        found[way] = lived(trainer(folder / way, way, steps=6, web=3, code=1))
        lived(trainer(folder / way, way, steps=12, web=1, code=1, books=1), found[way])
    return {way: [step[2] for step in seen.values()] for way, seen in found.items()}


@forks
def test_two_processes_share_the_batches_of_one(tmp_path):
    alone = batches_on(0, tmp_path / "one")
    first, second = on_processes(2, batches_on, tmp_path / "two")
    for way in WAYS:
        for whole, *parts in zip(alone[way], first[way], second[way], strict=True):
            assert (parts[0] + parts[1])[: len(whole)] == whole
        torch.testing.assert_close(*(toys.weights(tmp_path / n / way) for n in ("one", "two")))


def test_workers_and_microbatches_change_nothing_and_the_loss_sees_the_source(tmp_path):
    def loss(model, batch):
        each = torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"], reduction="none")
        return (each * (1 + batch["source"])).mean()

    ways = [({}, {}), ({"workers": 1}, {}), ({}, {"microbatches": 3})]
    for number, (reading, options) in enumerate(ways):
        options = {"loss": loss, "optimizer": toys.sgd, **options}
        trainer(tmp_path / str(number), web=1, code=1, reading=reading, options=options).run()
    toys.assert_identical(toys.weights(tmp_path / "0"), toys.weights(tmp_path / "1"))
    torch.testing.assert_close(toys.weights(tmp_path / "0"), toys.weights(tmp_path / "2"))


def test_shares_and_epochs_reach_tensorboard(tmp_path):
    trainer(tmp_path, steps=20, web=3, code=1, schedule={10: {"web": 1, "code": 1}}).run()
    curves = read_scalars(tmp_path)["train"]
    assert curves["mixture_share/code"].values.tolist() == [0.25, 0.5]
    assert curves["mixture_epoch/web"].values.tolist() == pytest.approx([120 / 101, 200 / 101])


def test_a_resume_refuses_sources_that_moved_left_or_changed(tmp_path):
    trainer(tmp_path, steps=3, web=1, code=1).run()
    alone = toys.trainer(tmp_path, data=InputReader(source("web"), batch_size=16))
    for other in (trainer(tmp_path, code=1, web=1), trainer(tmp_path, web=1), alone):
        with pytest.raises(GlassrunError, match="has read the sources web, code"):
            other.run()
    for code, what in [(toys.points(38), "examples of code"), (toys.points(37), "sample of code")]:
        reader = InputReader(Mixture({"web": source("web"), "code": code}), batch_size=16)
        with pytest.raises(GlassrunError, match=what):
            toys.trainer(tmp_path, data=reader).run()
    with pytest.raises(GlassrunError, match="whole_batches"):
        trainer(tmp_path, "whole", web=1, code=1).run()
    with pytest.raises(GlassrunError, match="'code', which this Mixture lacks"):
        debug.rewind(trainer(tmp_path, web=1), 2)


def test_other_rows_in_a_dataset_are_reported_by_name(tmp_path):
    trainer(tmp_path, "tokens", steps=3, web=1, code=1).run()
    changed = trainer(tmp_path, "tokens", steps=4, web=1, code=1)
    changed.data.source[101]["y"] += 1
    with pytest.warns(GlassrunWarning, match="The source 'code' holds other rows"):
        changed.run()


def spoiled(run_dir, code, weights=None, **options):
    mixed = Mixture({"web": toys.points(800), "code": code}, weights=weights)
    reader = InputReader(mixed, batch_size=16, shuffle=False)
    return troubled.trainer(run_dir, data=reader, **options)


def test_explain_names_the_source_of_a_spike_from_before_a_change(tmp_path):
    code = troubled.spoiled_points(800, [500])
    spoiled(tmp_path, code, steps=70).run()
    (today := spoiled(tmp_path, code, {"web": 5, "code": 1})).run()
    found = debug.explain(today)
    assert (found.step, found.cause, found.examples) == (63, "data", [1300])
    assert "Example 1300 (code)" in str(found) and "code, record 500" in str(found)


def test_a_step_that_is_not_finite_names_its_sources(tmp_path):
    code = toys.points(800, seed=1)
    code["x"][9] = np.nan
    with pytest.raises(NonFiniteError, match=r"code: records \[8, 9,"):
        spoiled(tmp_path, code).run()


def test_suspects_name_their_source(tmp_path):
    code = toys.points(200, seed=1)
    code["x"][7], code["y"][7] = [-2, -2, -2, 0], 2
    (made := spoiled(tmp_path, code)).run()
    found = debug.suspects(made)
    assert (found.examples[0], found.sources[0]) == (807, "code") and "(code)" in str(found)


@pytest.mark.parametrize("way", WAYS)
def test_the_check_raises_no_false_alarm(tmp_path, way):
    made = trainer(tmp_path, way, steps=200, web=3, code=1, options={"optimizer": troubled.adam()})
    report = debug.check(made)
    assert report.findings == [] and len(report.passed) > 15
