import itertools
import json
import shutil
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import tiny_models
import torch
import toys
from PIL import Image

import glassrun
from glassrun import GlassrunError, GlassrunWarning
from glassrun._experiments.fit import fitting, plans, scores
from glassrun._training.loop import Loop
from glassrun.records import RecordWriter

pytestmark = pytest.mark.filterwarnings("ignore:TensorBoard will show no graph")
SMALL = "hidden_sizes=[16],members=2,learning_rate=0.02"


def houses(path, count=150, seed=0):
    rng = np.random.default_rng(seed)
    lines = ["HouseId,size,town,sold"]
    for number, size in enumerate(rng.normal(size=count)):
        town = rng.choice(["Oslo", "Rome"])
        sold = size + (town == "Rome") + rng.normal(0, 0.7) > 1
        lines.append(f"{number},{size:.2f},{town},{'yes' if sold else 'no'}")
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(lines))
    return path


def test_a_table_becomes_a_run_that_holds_its_data_and_says_its_scores(cli, tmp_path):
    houses(tmp_path / "in/train.csv"), houses(tmp_path / "in/test.csv", 60, seed=1)
    command = ("fit", tmp_path / "in", "--label=sold", "--hparams", SMALL)
    said = cli(*command, "--run-dir", tmp_path / "first")
    assert "'HouseId' is left out" in said.stderr and "The model is table_net" in said.stderr
    assert f"glassrun serve --run-dir {tmp_path / 'first'}" in said.stdout
    assert cli(*command, "--run-dir", tmp_path / "first").stdout == said.stdout

    shutil.rmtree(tmp_path / "in")
    run = glassrun.Run((tmp_path / "first").rename(tmp_path / "moved"))
    assert run.data.sizes == {"train": 123, "eval": 27, "test": 60}
    results = json.loads(cli("eval", "--run-dir", run.path, "--split=test", "--json").stdout)
    assert run.checkpoint() == run.checkpoint("all-rows") and results["auc"] > 0.8
    labels = run.records("test").batch(range(60))["sold"]
    accuracy = said.stdout.partition("test (60")[2].splitlines()[1].split()
    assert accuracy == ["accuracy", f"{results['accuracy']:.4g}", f"{np.mean(labels == 0):.4g}"]


def test_an_interrupted_fit_resumes_to_the_same_weights(tmp_path, monkeypatch):
    options = {"label": "sold", "hparams": f"{SMALL},train_steps=60"}
    whole = glassrun.fit(houses(tmp_path / "a.csv"), run_dir=tmp_path / "whole", **options)
    step = Loop.take_step

    def stopping(loop):
        if glassrun.step_number() == 30:
            raise KeyboardInterrupt
        return step(loop)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "take_step", stopping)
        glassrun.fit(tmp_path / "a.csv", run_dir=tmp_path / "run", **options)
    run = glassrun.fit(tmp_path / "a.csv", run_dir=tmp_path / "run", **options)
    for which in ("latest", None):
        ours, theirs = (one.load(step=which).state_dict() for one in (run, whole))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    with pytest.raises(GlassrunError, match="fitted with label 'sold', not 'town'"):
        glassrun.fit(tmp_path / "a.csv", run_dir=tmp_path / "run", label="town")


def test_seconds_take_the_place_of_a_number_of_steps(tmp_path, monkeypatch):
    clock = itertools.count(step=40)  # Making the data takes 40 seconds.
    monkeypatch.setattr(fitting, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    options = {"label": "sold", "hparams": SMALL, "seconds": 600}
    options["eval_source"] = houses(tmp_path / "b.csv", 60, seed=1)
    config = glassrun.fit(houses(tmp_path / "a.csv"), run_dir=tmp_path / "run", **options).config
    assert config["trainer"]["seconds"] == 560 and config["trainer"]["steps"] is None


def test_arrays_records_and_pictures_each_get_a_model_that_suits_them(tmp_path):
    x = np.random.default_rng(0).normal(size=(80, 3)).astype("float32")
    np.savez(tmp_path / "a.npz", x=x, y=x[:, :2] * 3)
    np.savez(tmp_path / "b.npz", x=x[:, None], y=(x > 0).astype(int))
    for split, rows in (("train", x[:60]), ("val", x[60:])):
        with RecordWriter(tmp_path / f"records/{split}.tfrecord") as writer:
            for row in rows:
                writer.write({"x": row, "label": int(row[0] > 0)})
    for n in range(24):
        (tmp_path / f"pictures/{n % 2}").mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(n).integers(0, 90, (8, 8)) + 150 * (n % 2)
        Image.fromarray(pixels.astype("uint8")).save(tmp_path / f"pictures/{n % 2}/{n}.png")
    found = {}
    for name in ("a.npz", "b.npz", "records", "pictures"):
        run = glassrun.fit(
            tmp_path / name, run_dir=tmp_path / "runs" / name, hparams="train_steps=25"
        )
        assert run.records("train").paths[0].startswith(str(run.path))
        found[name] = (run.config["model"], type(run.data.kind).__name__)
    assert found == {
        "a.npz": ("table_net", "Regression"),
        "b.npz": ("mlp", "MultiLabel"),
        "records": ("table_net", "Classification"),
        "pictures": ("convnet", "Classification"),
    }


def test_text_is_tuned_only_where_validation_can_judge_it(cli, tmp_path, monkeypatch):
    source, model = (
        tiny_models.reviews(tmp_path / "a.csv"),
        tiny_models.text_encoder(tmp_path / "m"),
    )

    def fit(name, pretrained):
        flags = ("--pretrained", pretrained, "--ignore=stars", "--hparams=train_steps=20")
        cli("fit", source, "--run-dir", tmp_path / name, *flags)
        run = glassrun.Run(tmp_path / name)
        assert next(glassrun.predict(run, ["it was great", "it was awful"]))["class"].tolist() == [
            "yes",
            "no",
        ]
        return run.config["model"], run.config["hparams"].get("tuning")

    assert fit("scratch", "none") == ("table_net", None)
    (tmp_path / "new.txt").write_text("well, it was great\nawful, really\n")
    printed = cli("predict", "--run-dir", tmp_path / "scratch", "--input", tmp_path / "new.txt")
    assert [line.split(",")[1] for line in printed.stdout.splitlines()] == ["class", "yes", "no"]
    assert fit("few", model) == ("pretrained", "frozen")
    monkeypatch.setattr(plans, "_FEWEST_TO_JUDGE_TUNING", 10)
    assert fit("many", model) == ("pretrained", "lora")
    assert glassrun.Run(tmp_path / "many").steps == [1]  # Frozen, it already makes no mistake.
    monkeypatch.setattr(fitting, "_FEWEST_MISTAKES", 0)
    fit("further", model)
    assert glassrun.Run(tmp_path / "further").steps[-1] == 20


def test_a_download_that_fit_chose_itself_may_fail(tmp_path, monkeypatch):
    def refuse(name, **options):
        raise GlassrunError("There is no network.")

    monkeypatch.setattr(plans, "download_pretrained", refuse)
    options = {"ignore": "stars", "hparams": "train_steps=20"}
    with pytest.warns(GlassrunWarning, match="from scratch, though .*MiniLM.* no network"):
        run = glassrun.fit(
            tiny_models.reviews(tmp_path / "a.csv"), run_dir=tmp_path / "a", **options
        )
    assert run.config["model"] == "table_net"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.csv"], "name what to predict with --label: size, town, sold"),
        (["b.csv"], "b.csv does not exist"),
        (["memory://bucket/a.csv"], "Only TFRecords are read from a URL"),
        (["a.csv", "a.csv"], "Give one source"),
        (["a.csv", "--label=sold", "--ignor=size"], "Did you mean '--ignore'"),
        (["a.csv", "--label=sold", "--pretrained=some/model"], "has nothing to read"),
        (["a.csv", "--label=sold", "--seconds=0"], "'seconds' cannot be 0"),
    ],
)
def test_mistakes_are_named(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(houses(tmp_path / "a.csv").parent)
    assert message in cli("fit", *arguments, "--run-dir=run", status=1).stderr


def test_a_run_that_ran_out_of_time_says_so_and_goes_on_after_moving(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(houses(tmp_path / "old/a.csv").parent)
    command = ("fit", "a.csv", "--label=sold", "--run-dir=run", "--hparams", SMALL)
    assert "the time ran out, so raise --seconds" in cli(*command, "--seconds=1e-6").stdout
    assert "Give it more seconds" in cli(*command, "--seconds=1e-6").stderr
    monkeypatch.chdir(shutil.copytree(tmp_path / "old", tmp_path / "copy"))
    houses(tmp_path / "copy/a.csv", 30)
    assert "has changed since" in cli(*command, status=1).stderr
    shutil.copy(tmp_path / "old/a.csv", "a.csv")
    assert "Give it more seconds" in cli(*command, "--seconds=1e-6").stderr
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    said = cli(*command, "--seconds=600")
    assert "seems to have moved" in said.stderr and "from step 1." in said.stderr
    assert "ran out" not in said.stdout and "--run-dir run\n" in said.stdout
    assert "Give it more patience" in cli(*command).stderr


@pytest.mark.filterwarnings("ignore:The model is no better")
def test_a_fit_starts_afresh_when_told_to_but_not_under_a_trainer(tmp_path):
    options = {"run_dir": tmp_path / "run", "hparams": f"{SMALL},train_steps=2"}
    options["test_source"] = houses(tmp_path / "b.csv", 20)
    options["eval_source"] = houses(tmp_path / "c.csv", 30, seed=1)
    run = glassrun.fit(source := houses(tmp_path / "a.csv"), label="sold", **options)
    houses(tmp_path / "b.csv", 25)
    with closing(run.trainer(train_steps=9, check=False).iterate()) as steps:
        next(steps)
        with pytest.raises(GlassrunError, match="Another trainer"):
            glassrun.fit(source, label="town", resume="restart", **options)
    assert "sold" not in run.data.kind.input_names and len(run.records()) == 30
    run = glassrun.fit(source, label="town", resume="restart", **options)
    assert run.data.kind.class_names == ("Oslo", "Rome") and run.steps[-1] == 2
    (scored,) = (run.path / "eval_test").glob("*.json")
    assert json.loads(scored.read_text())["examples"] == 25


def test_a_fit_writes_no_data_under_a_trainer_that_has_yet_to_save(tmp_path):
    with closing(toys.trainer(tmp_path / "run", save_every=1000).iterate()) as steps:
        next(steps)
        before = set((tmp_path / "run").iterdir())
        with pytest.raises(GlassrunError, match="Another trainer"):
            glassrun.fit(houses(tmp_path / "a.csv"), label="sold", run_dir=tmp_path / "run")
        assert set((tmp_path / "run").iterdir()) == before


def test_scores_that_are_not_finite_are_no_better_than_a_guess():
    results, guess = {"loss": None, "rmse/a": None, "examples": 9}, {"loss": 1.0, "rmse/a": 1.0}
    assert not scores._is_better(results, guess)
    assert len(scores._table("validation", results, guess)) == 1


def test_what_is_no_file_or_model_is_named(tmp_path):
    with pytest.raises(GlassrunError, match="was given a ndarray. Save it"):
        glassrun.fit(np.zeros((9, 2)), run_dir=tmp_path)
    with pytest.raises(GlassrunError, match="is no folder, and no name such as"):
        glassrun.download_pretrained(tmp_path / "absent")
