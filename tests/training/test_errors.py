"""No progress is lost, and damage is named with its remedy."""

import json
import shutil
import signal

import pytest
import torch
import toys
from ranks import forks, on_processes

import glassrun
from glassrun import GlassrunError, GlassrunWarning, InputReader, Run, every
from glassrun._runs import average
from glassrun._util.folders import staging_of
from glassrun.summary import read_scalars


class PlantedError(Exception):
    pass


def failing_at(place, number=6, on_rank=True):
    """A trainer with a hook that steers, and an error in one place."""

    def fail(where, now):
        if (where, now) == (place, number) and on_rank:
            raise PlantedError

    def loss(model, batch):
        value = toys.loss(model, batch)
        fail("loss" if model.training else "evaluation", glassrun.step_number())
        return value

    def transform(batch, context):
        fail("data", glassrun.step_number() + 1)
        return batch

    def steer(step):
        if step.number < 10:
            step.model[0].weight.data *= 1 + step.metrics["loss"] * step.batch["x"].size(0) / 1e3

    hooks = {
        "first": lambda step: fail("hook", step.number),
        "steer": steer,
        "eval": every(6, toys.evaluator(loss=loss)),
    }
    data = InputReader(toys.points(), batch_size=16, transform=transform)
    return lambda run_dir: toys.trainer(run_dir, toys.noisy_net, loss, data, hooks=hooks, ema=0.9)


def outcome(run_dir):
    results = [json.loads(path.read_text()) for path in sorted(run_dir.glob("eval/*.json"))]
    return toys.weights(run_dir), toys.weights(run_dir, file="average"), results


@pytest.mark.parametrize(
    ("place", "number", "saved"),
    [("hook", 6, 6), ("loss", 6, 5), ("data", 6, 5), ("evaluation", 6, 6), ("evaluation", 10, 10)],
)
def test_an_error_saves_the_last_good_step_and_what_was_owed_is_done(
    tmp_path, place, number, saved
):
    with pytest.raises(PlantedError):
        failing_at(place, number)(tmp_path / "broken").run()
    assert Run(tmp_path / "broken").steps[-1] == saved
    for name in ("broken", "whole"):
        failing_at(None)(tmp_path / name).run()
    toys.assert_identical(outcome(tmp_path / "broken"), outcome(tmp_path / "whole"))
    assert len(outcome(tmp_path / "broken")[2]) == 2


def fail_on_one(rank, run_dir, place, culprit):
    with pytest.raises(PlantedError if rank == culprit else RuntimeError):
        failing_at(place, on_rank=rank == culprit)(run_dir).run()


def finish(rank, *run_dirs):
    with pytest.warns(GlassrunWarning, match="saved step 5 alone"):
        for run_dir in run_dirs:
            failing_at(None)(run_dir).run()


@forks
def test_an_error_on_one_process_saves_too(tmp_path):
    broken = [tmp_path / str(culprit) for culprit in (0, 1)]
    for culprit, run_dir in enumerate(broken):
        on_processes(2, fail_on_one, run_dir, "loss", culprit)
        assert Run(run_dir).steps == [5]
    on_processes(2, finish, tmp_path / "whole", *broken)
    for run_dir in broken:
        toys.assert_identical(outcome(run_dir), outcome(tmp_path / "whole"))


def test_an_update_that_was_cut_short_is_not_saved(tmp_path):
    def optimizers(model):
        second = toys.sgd(model[2])
        second.register_step_pre_hook(lambda *_: None if glassrun.step_number() < 6 else 1 / 0)
        return toys.sgd(model[0]), second

    with pytest.raises(ZeroDivisionError):
        toys.trainer(tmp_path, optimizer=optimizers, save_every=4).run()
    assert Run(tmp_path).steps == [4]


@pytest.mark.skipif(not hasattr(signal, "SIGUSR2"), reason="sends POSIX signals")
def test_a_signal_cuts_an_evaluation_short_and_the_resume_does_it(tmp_path):
    batches = []

    def loss(model, batch):
        batches.append(batch)
        if len(batches) == 1:
            signal.raise_signal(signal.SIGUSR2)
        return toys.loss(model, batch)

    hooks = {"eval": every(5, toys.evaluator(batch_size=1, loss=loss))}
    with pytest.raises(KeyboardInterrupt):
        toys.trainer(tmp_path, hooks=hooks).run()
    assert (len(batches), Run(tmp_path).steps) == (1, [5])
    toys.trainer(tmp_path, hooks=hooks).run()
    assert read_scalars(tmp_path)["eval"]["loss"].steps.tolist() == [5, 10]


@pytest.mark.filterwarnings("ignore::glassrun.GlassrunWarning")
@pytest.mark.parametrize("blocked", [False, True])
def test_trouble_with_summaries_never_stops_a_checkpoint(tmp_path, blocked):
    hooks = {"own": lambda step: (step.writer.add_scalar("mine", 1), step.writer.flush())}
    for step in toys.trainer(tmp_path, save_every=4, steps=20, hooks=hooks).iterate():
        if step.number == 3:
            shutil.rmtree(tmp_path / "train")
            if blocked:
                (tmp_path / "train").write_text("in the way")
    assert Run(tmp_path).steps == [12, 16, 20]
    if not blocked:
        assert read_scalars(tmp_path)["train"]["loss"].steps.tolist() == [10, 20]


def overflowing(run_dir, **options):
    rate = {"optimizer": toys.sgd, "schedule": lambda step: torch.inf if step == 7 else 1}
    return toys.trainer(run_dir, save_every=4, keep=1, **rate, **options)


@pytest.mark.parametrize("options", [{"steps": 8}, {"steps": 20}, {"nonfinite": "skip"}])
def test_weights_that_are_not_finite_are_not_saved(tmp_path, options):
    with pytest.raises(glassrun.NonFiniteError, match="After step 8 these weights"):
        overflowing(tmp_path, **options).run()
    assert Run(tmp_path).steps == [4]


def test_when_they_are_tolerated_they_are_marked_and_the_last_good_ones_kept(tmp_path):
    run = overflowing(tmp_path, steps=16, nonfinite="ignore").run()
    assert run.steps == [4, 16]
    with pytest.warns(GlassrunWarning, match="not finite"):
        run.load(toys.plain_net)


def test_float16_passes_over_an_overflow_even_when_told_to_ignore(tmp_path):
    def steep(model, batch):
        return 1000 * toys.loss(model, batch)

    toys.trainer(tmp_path, toys.noisy_net, steep, precision="float16", nonfinite="ignore").run()
    assert all(one.isfinite().all() for one in toys.weights(tmp_path).values())


def test_an_average_stays_until_the_new_one_is_whole(tmp_path, monkeypatch):
    run = toys.trainer(tmp_path, save_every=5).run()
    glassrun.average_checkpoints(run)
    before = toys.weights(tmp_path, "average")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(average, "file_chunks", lambda _: (1 / 0 for _ in "x"))
        glassrun.average_checkpoints(run, [10])
    toys.assert_identical(toys.weights(tmp_path, "average"), before)
    glassrun.average_checkpoints(run, [10])
    toys.assert_identical(toys.weights(tmp_path, "average"), toys.weights(tmp_path, 10))


def test_what_a_kill_leaves_is_cleared_or_put_back_by_the_next_run(tmp_path):
    hooks = {"eval": every(5, toys.evaluator())}
    folder = toys.trainer(tmp_path, hooks=hooks).run().checkpoint()
    staging_of(folder).mkdir()
    folder.rename(folder.with_name(f".{folder.name}.replaced"))
    for name in (".run.json", "eval/.00000005.json", "nonfinite/.00000003.safetensors"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.1-1.partial").touch()
    assert toys.trainer(tmp_path, hooks=hooks).run().steps[-1] == 10
    assert {path.name for path in tmp_path.rglob(".*")} == {".lock", ".lock.lease"}


DAMAGE = ["", '{"format": 2, "tra', "[]", "{}", '{"format": 1}']


@pytest.mark.parametrize("text", DAMAGE)
def test_a_damaged_run_json_names_its_copy(tmp_path, text):
    copy = toys.trainer(tmp_path).run().checkpoint() / "run.json"
    (tmp_path / "run.json").write_text(text)
    for use in (lambda: Run(tmp_path), toys.trainer(tmp_path).run):
        with pytest.raises(GlassrunError, match=r"run.json is damaged.*Copy .*00000010.run.json"):
            use()
    shutil.copy(copy, tmp_path)
    assert toys.trainer(tmp_path, steps=11).run().steps == [10, 11]


@pytest.mark.parametrize("text", DAMAGE)
def test_a_damaged_dataset_json_is_replaced_by_force(cli, tmp_path, text):
    datagen = ("datagen", "--problem=linear", "--data-dir", tmp_path)
    cli(*datagen)
    (tmp_path / "linear/dataset.json").write_text(text)
    train = (
        "train",
        *datagen[1:],
        "--model=linear",
        "--train-steps=1",
        "--run-dir",
        tmp_path / "r",
    )
    for command in (datagen, train):
        assert "run datagen with --force" in cli(*command, status=1).stderr
    with pytest.raises(GlassrunError, match="force=True"):
        glassrun.datagen("linear", tmp_path)
    cli(*datagen, "--force")
    cli(*train)


@pytest.mark.parametrize("text", ["{", '{"loss": "low"}'])
def test_a_damaged_result_costs_no_checkpoint(tmp_path, text):
    options = {"hooks": {"eval": every(5, toys.evaluator())}, "save_every": 5}
    run = toys.trainer(tmp_path, **options).run()
    (tmp_path / "eval/00000005.json").write_text(text)
    with pytest.raises(GlassrunError, match="00000005.json is damaged.*delete"):
        run.checkpoint("best")
    with pytest.warns(GlassrunWarning, match="may be the best"):
        assert 5 in toys.trainer(tmp_path, steps=20, keep=1, **options).run().steps
