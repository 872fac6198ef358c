import json
import sys

import pytest
import toys

from glassrun import GlassrunError, every
from glassrun.summary import read_scalars


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "CACHE_", "CONFIG_", "DATA_")},
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def train_twice(tracker):
    hooks = {
        "eval": every(10, toys.evaluator()),
        "own": every(10, lambda step: step.writer.add_scalar("mine (ms)", step.number)),
    }
    for steps in (10, 20):
        toys.trainer("run", steps=steps, hooks=hooks, hparams={"width": 8}, tracker=tracker).run()
    return read_scalars("run")


def test_mlflow_gets_one_run_across_a_resume():
    client = pytest.importorskip("mlflow").MlflowClient
    curves, client = train_twice("mlflow"), client()
    (run,) = client.search_runs([client.get_experiment_by_name("glassrun").experiment_id])
    assert (run.data.params["hparams.width"], run.data.tags["trainer.steps"]) == ("8", "20")
    assert run.info.status == "FINISHED" and run.data.metrics["train/mine _ms_"] == 20
    for folder in ("train", "eval"):
        points = client.get_metric_history(run.info.run_id, f"{folder}/loss")
        assert [point.step for point in points] == [10, 20]
        assert [point.value for point in points] == pytest.approx(curves[folder]["loss"].values)


def test_wandb_gets_one_run_across_a_resume(tmp_path):
    wandb = pytest.importorskip("wandb")
    curves = train_twice("wandb")
    wandb.teardown()
    identity = json.loads((tmp_path / "run/tracking.json").read_text())["wandb"]
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert files and {file.name for file in files} == {f"run-{identity}.wandb"}
    written = b"".join(file.read_bytes() for file in files)
    assert b"hparams.width" in written and b"eval/loss" in written
    assert all(f"{loss:.8f}"[:6].encode() in written for loss in curves["train"]["loss"].values)


def test_a_tracker_that_fails_never_stops_training(tmp_path, monkeypatch, capsys):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://store")
    assert toys.trainer("run", tracker="mlflow").run().steps == [10]
    assert capsys.readouterr().err.count("mlflow failed, and training goes on") == 1


def test_a_tracker_that_is_not_installed_is_named_before_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(GlassrunError, match=r"\[wandb\]"):
        toys.trainer("run", tracker="wandb")
