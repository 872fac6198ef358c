"""Whatever a command deletes or replaces, and however it ends, the user's files stay whole."""

import importlib.metadata
import importlib.util
import json
import os
import shutil
import stat
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
import toys

import glassrun
from glassrun import GlassrunError, Run, every
from glassrun._experiments.fit import own_data
from glassrun._training.reporting import Reporter
from glassrun.summary import read_scalars

pytestmark = pytest.mark.filterwarnings("ignore:The model is no better")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links, pipes and file modes")
HIDDEN = (".env", ".git/HEAD", ".draft.partial", ".old.partial/a.txt", ".b.replaced/a.txt")
VISIBLE = ("notes.txt", "20240131.json", "00000002.png", "20240131/a.txt", "mine/model.safetensors")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.delenv("GLASSRUN_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def table(name, rows=60):
    lines = (f"{n * 37 % 100},{n % 7},{['no', 'yes'][n * 37 % 100 > 50]}" for n in range(rows))
    Path(name).write_text("\n".join(["size,day,y", *lines]) + "\n")
    return name


def contents(folder="."):
    files = (one for one in Path(folder).rglob("*") if one.is_file() and ".lock" not in one.name)
    return {one: one.read_bytes() for one in files if one.parent.name != ".glassrun"}


class Planted:
    def __init__(self):
        self.files, self.folders = set(), set()

    def plant(self):
        """In every folder that glassrun has made so far."""
        for folder in {one for one in Path().rglob("*") if one.is_dir()} - self.folders:
            holds_shards = any(folder.glob("*.tfrecord"))  # There datagen refuses visible ones.
            for path in (folder / name for name in HIDDEN + (() if holds_shards else VISIBLE)):
                path.parent.mkdir(exist_ok=True)
                path.write_text(json.dumps({str(path): 1}))
                self.files.add(path)
                self.folders.add(path.parent)

    def check(self):
        assert [one for one in self.files if not one.exists()] == []
        assert all(one.read_text() == json.dumps({str(one): 1}) for one in self.files)


def test_no_command_harms_files_that_it_did_not_write(cli):
    planted = Planted()

    def run(*command, refused=None):
        planted.plant()
        before = contents()
        said = cli(*command, status=1 if refused else 0).stderr
        planted.check()
        if refused:
            assert refused in said
            assert contents() == before

    old, new = table("old.csv"), table("new.csv", 70)
    datagen = ("datagen", "--problem=table", "--data-dir=data", "--source")
    run(*datagen, old)
    run(*datagen, new)
    run(*datagen, new, "--force")
    run(*datagen, old, "--force", "--label=nothing", refused="nothing")

    train = ("train", "--problem=table", "--model=linear", "--data-dir=data", "--run-dir=run")
    train += ("--save-every=1", "--eval-every=2", "--keep=2", "--no-check")
    run(*train, "--train-steps=3")
    run("average", "--run-dir=run")
    run("average", "--run-dir=run", "--last=1")
    run("average", "--run-dir=run", "--name=mine", refused="not an average")
    run("eval", "--run-dir=run")
    run(*train, "--train-steps=12")
    assert len(Run("run").steps) <= 3 and len([*Path("run/earlier").glob("*/state.json")]) <= 7
    Path("run/checkpoints/00000012/model.safetensors").write_text("damaged")
    run(*train, "--train-steps=13")
    assert Path("run/checkpoints/00000012.damaged/state.json").exists()
    run("fork", "--run-dir=run", "--step=12", "--output=fork")
    run("fork", "--run-dir=run", "--step=11", "--output=fork", refused="not empty")
    for _ in range(2):
        run("probe", "--run-dir=run", "*", "--output=out")
        run("predict", "--run-dir=run", "--input", old, "--output=out/results.csv")
        run("export", "--run-dir=run", "--output=out/model.safetensors")
    run("suspects", "--run-dir=run", "--output=out/suspects.csv")
    run("report", "--run-dir=run", "--quick", "--output=run/report.html")
    run("predict", "--run-dir=run", "--input=no.csv", "--output=out/notes.txt", refused="no.csv")
    run(*train, "--resume=restart", "--hparams=droput=1", refused="droput")
    run(*train, "--resume=restart", "--train-steps=1")
    assert Run("run").steps == [1]
    assert {one.parent.name for one in Path("run").rglob("state.json")} == {"00000000", "00000001"}
    assert [one.name for one in Path("run/eval").glob("0*.json")] == ["00000001.json"]

    fit = ("fit", "--run-dir=fitted", "--resume=restart", "--hparams=train_steps=2")
    run(*fit, old)
    run(*fit, new, "--hparams=droput=1", refused="droput")
    run(*fit, new, "--label=nothing", refused="nothing")
    run(*fit, new, "--device=tpu9", refused="tpu9")
    with closing(Run("fitted").trainer(train_steps=5, check=False).iterate()) as steps:
        next(steps)
        assert "Another trainer" in cli(*fit, new, status=1).stderr
    assert sum(Run("fitted").data.sizes.values()) == 60 and Run("fitted").records()
    run(*fit, new)
    assert sum(Run("fitted").data.sizes.values()) == 70

    tune = ("tune", *train[1:4], "--sweep-dir=sweep", "--train-steps=2")
    run(*tune, "--range=learning_rate=0.1,0.01", "--trials=1")
    run(*tune, "--range=learning_rate=0.1,0.01", "--trials=2")
    ours = {one for one in Path().rglob("*.partial") if one not in planted.files | planted.folders}
    assert not ours


def fail(*arguments):
    raise ZeroDivisionError


def chart(step):
    step.writer.add_scalars("pair", {"a": 1.0}, step.number)


@pytest.mark.parametrize("in_bucket", [False, True])
def test_a_restart_that_fails_at_once_leaves_the_old_run(in_bucket):
    place = Path("run").absolute().as_uri() if in_bucket else "run"
    hooks = {"eval": every(5, toys.evaluator()), "chart": chart}
    toys.trainer(place, hooks=hooks, save_every=2, keep=1).run()
    shutil.copytree("run/train", "run/train/kept")
    for name in ("checkpoints/00000010/notes.txt", "checkpoints/notes.txt"):
        Path("run", name).write_text("mine")
    before = {k: v for k, v in contents("run").items() if k.name != ".lease"}
    for mistake in ({"loss": fail}, {"hooks": {"a": chart, "b": fail}}, {"data": []}):
        with pytest.raises((ZeroDivisionError, GlassrunError)):
            toys.trainer(place, toys.noisy_net, resume="restart", **mistake).run()
        assert {k: v for k, v in contents("run").items() if k.name != ".lease"} == before
    assert toys.trainer(place, steps=3, resume="restart").run().steps == [3]
    assert read_scalars("run").keys() == {"train", "train/kept", "train/kept/pair_a"}
    assert len([*Path("run/checkpoints").rglob("notes.txt")]) == 2


def test_a_new_run_does_not_replace_a_file_whose_name_it_needs():
    Path("history.json").write_text("mine")
    with pytest.raises(GlassrunError, match="history.json"):
        toys.trainer(".").run()
    assert Path("history.json").read_text() == "mine"


class Numbers(glassrun.Problem):
    features = {"x": glassrun.Feature("float32")}

    def __init__(self, name="a", count=3, asset="words.txt"):
        self.name, self.count, self.asset = name, count, asset

    def prepare(self, assets):
        (assets / self.asset).write_text("ours")

    def generate(self, split):
        return ({"x": 1.0} for _ in range(self.count))


def test_of_several_problems_none_is_replaced_if_one_is_refused():
    glassrun.datagen([Numbers("a"), Numbers("b")], "data")
    Path("data/b/assets/notes.txt").write_text("mine")
    before = contents()
    for second in (Numbers("b", count=0), Numbers("b", asset="notes.txt")):
        with pytest.raises(GlassrunError, match=r"no examples|did not write .*notes.txt"):
            glassrun.datagen([Numbers("a", count=4), second], "data", force=True)
        assert contents() == before


@pytest.mark.parametrize("added", [[], ["notes.txt"]])
def test_data_that_does_not_list_its_assets_loses_only_those_it_was_made_with(added):
    glassrun.datagen(Numbers(), "data")
    manifest = json.loads(Path("data/a/dataset.json").read_text())
    del manifest["asset_files"]
    Path("data/a/dataset.json").write_text(json.dumps(manifest))
    for name in added:
        Path("data/a/assets", name).write_text("mine")
    glassrun.datagen(Numbers(asset="words.txt" if added else "new.txt"), "data", force=True)
    names = sorted(one.name for one in Path("data/a/assets").iterdir())
    assert names == (["notes.txt", "words.txt"] if added else ["new.txt"])


@pytest.mark.parametrize("in_bucket", [False, True])
def test_a_fit_that_is_killed_or_fails_as_it_restarts_keeps_its_data(in_bucket, monkeypatch):
    options = {"run_dir": Path("run").absolute().as_uri() if in_bucket else "run"}
    glassrun.fit(table("old.csv"), hparams="train_steps=2", **options)
    before = contents("run/data")
    for is_killed in (False, True):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(Reporter, "log_hparams", fail)
            if is_killed:
                patch.setattr(own_data, "_settle", lambda *arguments: None)
            glassrun.fit(table("new.csv", 70), hparams="train_steps=2", resume="restart", **options)
        assert (contents("run/data") == before) != is_killed
    assert glassrun.fit("old.csv", hparams="train_steps=3", **options).steps[-1] == 3
    assert contents("run/data") == before


@pytest.fixture
def predict(cli):
    glassrun.datagen("table", "data", source=table("source.csv"))
    options = {"problem": "table", "model": "linear", "train_steps": 2, "check": False}
    glassrun.train(data_dir="data", run_dir="run", **options)
    return ("predict", "--run-dir=run", "--input", table("new.csv", 3), "--output")


@posix
def test_an_output_never_replaces_what_the_command_or_the_run_needs(cli, predict):
    shutil.copytree("run", "other")
    needed = [Path("new.csv"), Path("source.csv"), *contents("run"), *contents("data")]
    needed += [Path("other/run.json"), Run("other").checkpoint(2) / "model.safetensors"]
    before = contents()
    for path in needed:
        Path("link").symlink_to(path)
        for spelling in (path, "link", f"absent/../{os.path.relpath(path)}"):
            said = cli(*predict, spelling, status=1).stderr
            assert "would replace" in said or "is among the run" in said
        Path("link").unlink()
    for write in (glassrun.debug.report, lambda *given: glassrun.export(*given, format="pt2")):
        with pytest.raises(GlassrunError, match="the run's source"):
            write(Run("run"), "source.csv")
    cli("probe", "--run-dir=run", "*", "--output=run/assets", status=1)
    assert contents() == before


def test_an_output_never_replaces_the_files_of_a_trials_sweep():
    trial = toys.trainer("sweep/trial-0000", steps=1).run()
    for name in ("sweep/sweep.db", "sweep/sweep.json", "sweep/trial-0000/trial.json"):
        Path(name).write_text("{}")
        with pytest.raises(glassrun.GlassrunError, match="Write it elsewhere"):
            glassrun.debug.report(trial, name, quick=True)
        assert Path(name).read_text() == "{}"


def test_an_import_makes_no_source_of_the_files_beside_a_script(monkeypatch, caplog):
    class Importing(glassrun.Problem):
        features = {"x": glassrun.Feature("int64")}

        def generate(self, split):
            importlib.invalidate_caches()
            importlib.util.find_spec("an_optional_library")
            list(importlib.metadata.distributions(name="an-optional-library"))
            yield {"x": len(Path("source.csv").read_text())}

    monkeypatch.syspath_prepend(Path.cwd())
    table("source.csv")
    glassrun.datagen(Importing(), "data")
    before = contents("data")
    table("results.csv")
    glassrun.datagen(Importing(), "data")
    assert "is up to date" in caplog.text and contents("data") == before


@posix
def test_an_output_keeps_its_link_and_its_permissions(cli, predict):
    export = ("export", "--run-dir=run", "--format=safetensors", "--output")
    Path("latest").symlink_to(target := Path("monday"))
    for command in (predict, export):
        target.write_text("old")
        target.chmod(0o640)
        cli("predict", "--run-dir=run", "--input=run/run.json", "--output=latest", status=1)
        assert target.read_bytes() == b"old"
        cli(*command, "latest")
        assert Path("latest").is_symlink() and target.read_bytes() != b"old"
        assert stat.S_IMODE(target.stat().st_mode) == 0o640


@posix
def test_an_output_may_be_a_pipe_or_an_open_file(cli, predict):
    expected, received = cli(*predict[:-1]).stdout, []
    os.mkfifo(pipe := Path("pipe"))
    reader = threading.Thread(target=lambda: received.append(pipe.read_text()), daemon=True)
    reader.start()
    cli(*predict, pipe)
    reader.join()
    with Path("log").open("a") as log:
        print("first", file=log, flush=True)
        cli(*predict, f"/dev/fd/{log.fileno()}")
    assert received == [expected] and Path("log").read_text() == f"first\n{expected}"
