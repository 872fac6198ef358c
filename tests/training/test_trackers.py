import contextlib
import json
import signal
import sys
import threading
from pathlib import Path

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


@pytest.fixture(scope="module")
def mlflow_store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def client(mlflow_store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_store)
    return pytest.importorskip("mlflow").MlflowClient()


def identity_of(run_dir, tracker="mlflow"):
    return json.loads(Path(run_dir, "tracking.json").read_text())[tracker]


def train_twice(tracker):
    hooks = {
        "eval": every(10, toys.evaluator()),
        "own": every(10, lambda step: step.writer.add_scalar("mine (ms)", step.number)),
    }
    for steps in (10, 20):
        toys.trainer("run", steps=steps, hooks=hooks, hparams={"width": 8}, tracker=tracker).run()
    return read_scalars("run")


def test_mlflow_gets_one_run_across_a_resume(client, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "resumed")
    curves = train_twice("mlflow")
    (run,) = client.search_runs([client.get_experiment_by_name("resumed").experiment_id])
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
    identity = identity_of("run", "wandb")
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert files and {file.name for file in files} == {f"run-{identity}.wandb"}
    written = b"".join(file.read_bytes() for file in files)
    assert b"hparams.width" in written and b"eval/loss" in written
    assert all(f"{loss:.8f}"[:6].encode() in written for loss in curves["train"]["loss"].values)


def test_wandb_is_sent_no_secret(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setattr(sys, "argv", ["train.py", "--api-key", "hushhush", "--width", "wide"])
    toys.trainer("run", hparams={"password": "hushhush"}, tracker="wandb").run()
    wandb.teardown()
    written = b"".join(one.read_bytes() for one in tmp_path.rglob("*") if one.is_file())
    assert b"hushhush" not in written
    assert b"wide" in next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()


ENDINGS = {
    "stop": (lambda step: step.stop(), "FINISHED", 0),
    "error": (lambda step: 1 / 0, "FAILED", 1),
    "signal": (lambda step: signal.raise_signal(signal.SIGTERM), "KILLED", 255),
    "leaving": (lambda step: None, "KILLED", 255),
}


def train_until(ending, tracker):
    trainer = toys.trainer("run", hooks={"end": every(3, ENDINGS[ending][0])}, tracker=tracker)
    with (
        contextlib.suppress(ZeroDivisionError, KeyboardInterrupt),
        contextlib.closing(trainer.iterate()) as steps,
    ):
        for step in steps:
            if step.number == 5:
                break


@pytest.mark.parametrize("ending", ENDINGS)
def test_mlflow_is_told_how_training_ended(client, ending):
    train_until(ending, "mlflow")
    run = client.get_run(identity_of("run")).info
    assert run.status == ENDINGS[ending][1]
    assert client.get_experiment(run.experiment_id).name == "glassrun"


@pytest.mark.parametrize("ending", ["stop", "error", "signal"])
def test_wandb_is_told_how_training_ended(tmp_path, ending):
    wandb = pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    train_until(ending, "wandb")
    wandb.teardown()
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    # A LevelDB log, after a header of 7 bytes: each record has a checksum, a length and a type.
    log, records = file.read_bytes()[7:], []
    while length := int.from_bytes(log[4:6], "little"):
        records.append(Record.FromString(log[7 : 7 + length]))
        log = log[7 + length :]
    assert [one.exit.exit_code for one in records if one.HasField("exit")] == [ENDINGS[ending][2]]


def test_mlflow_is_given_the_run_and_the_experiment_that_its_variables_name(client, monkeypatch):
    experiment = client.create_experiment("launched")
    launched = client.create_run(experiment).info.run_id
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment)
    monkeypatch.setenv("MLFLOW_RUN_ID", launched)
    for run_dir in ("first", "second"):
        toys.trainer(run_dir, tracker="mlflow").run()
    assert (
        identity_of("first") == launched and "train/loss" in client.get_run(launched).data.metrics
    )
    runs = {run.info.run_id for run in client.search_runs([experiment])}
    assert len(runs) == 2 and runs == {launched, identity_of("second")}


def steps_sent(client, curve):
    return sorted(point.step for point in client.get_metric_history(identity_of("run"), curve))


def test_what_a_tracker_rejects_holds_back_nothing_else(client, monkeypatch, capsys):
    log_batch = type(client).log_batch

    def choosy(self, run_id, metrics=(), params=(), **rest):
        if params or any(one.key == "train/loss" and one.step in (2, 7) for one in metrics):
            raise ValueError("not this")
        return log_batch(self, run_id, metrics, **rest)

    monkeypatch.setattr(type(client), "log_batch", choosy)
    toys.trainer("run", log_every=1, tracker="mlflow").run()
    assert steps_sent(client, "train/loss") == [1, 3, 4, 5, 6, 8, 9, 10]
    assert steps_sent(client, "train/learning_rate") == [*range(1, 11)]
    said = capsys.readouterr().err
    assert said.count("rejected a point of train/loss") == said.count("the run's settings") == 1


def test_no_point_is_lost_in_an_outage(client, monkeypatch):
    log_batch, failures, has_failed = type(client).log_batch, [], threading.Event()

    def unreliable(self, run_id, metrics=(), **rest):
        if (metrics or failures) and len(failures) < 2:
            failures.append(metrics)
            has_failed.set()
            raise ConnectionError
        return log_batch(self, run_id, metrics, **rest)

    monkeypatch.setattr(type(client), "log_batch", unreliable)
    monkeypatch.setattr("glassrun._training.trackers._SECONDS_BETWEEN_SENDS", 0.01)
    hooks = {"wait": every(5, lambda step: has_failed.wait(60) and None)}
    toys.trainer("run", log_every=1, hooks=hooks, tracker="mlflow").run()
    assert len(failures) == 2 and steps_sent(client, "train/loss") == [*range(1, 11)]


def test_a_tracker_that_fails_never_stops_training(tmp_path, monkeypatch, capsys):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://store")
    assert toys.trainer("run", tracker="mlflow").run().steps == [10]
    assert capsys.readouterr().err.count("mlflow failed, and training goes on") == 1


def test_a_tracker_that_is_not_installed_is_named_before_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(GlassrunError, match=r"\[wandb\]"):
        toys.trainer("run", tracker="wandb")
