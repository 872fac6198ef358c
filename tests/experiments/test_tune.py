import errno
import shlex
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import optuna
import pytest
import torch
import toys
from boards import open_board

import glassrun
from glassrun import GlassrunError, Run, every, tune
from glassrun._experiments.tune.ranges import ranges_from_flags
from glassrun._experiments.tune.sweep import Sweep
from glassrun._runs.store import Store
from glassrun._tasks.hparams import HParams
from glassrun._util import locks
from glassrun.summary import compare_runs

pytestmark = pytest.mark.filterwarnings("ignore:TensorBoard will show no graph")
RATES = {"rate": "1e-3..1:log"}


def make(hparams, run_dir, *, hooks={}, **options):  # noqa: B006
    return toys.trainer(
        run_dir,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), hparams.get("rate", 0.1)),
        hooks={"eval": every(4, toys.evaluator()), **hooks},
        **{"steps": 16, **options},
    )


def trials_in(folder, name="sweep"):
    return optuna.load_study(study_name=name, storage=f"sqlite:///{folder / 'sweep.db'}").trials


def outcomes(folder):
    return [trial.user_attrs.get("outcome") for trial in trials_in(folder)]


def test_the_best_is_the_best_evaluation_and_poor_trials_stop_early(tmp_path):
    best = tune(make, RATES, sweep_dir=tmp_path, trials=8)
    runs = compare_runs([tmp_path], ["eval/loss"])
    losses = {path: run.metrics["eval/loss"].best for path, run in runs.items()}
    assert len(runs) == 8 and min(losses, key=losses.get) == str(best.run_dir)
    assert best.value == pytest.approx(min(losses.values()))
    assert runs[str(best.run_dir)].hparams == best.hparams
    trials = trials_in(tmp_path)
    ends = [Run(tmp_path / f"trial-{trial.number:04}").steps[-1] for trial in trials]
    assert [end < 16 for end in ends] == [one == "pruned" for one in outcomes(tmp_path)]
    pruned = [trial.params["rate"] for trial in trials if trial.state.name == "PRUNED"]
    assert pruned and max(pruned) < best.hparams["rate"]
    tune(make, RATES, sweep_dir=tmp_path / "all", trials=8, prune=False)
    assert set(outcomes(tmp_path / "all")) == {"complete"}


def test_no_combination_is_repeated_and_the_sweep_ends_when_none_is_left(tmp_path, caplog):
    ranges = {"rate": [0.001, 0.01, 0.1, 0.3], "unused": "1..3"}
    for trials in (13, 20):
        tune(lambda *given: make(*given, steps=4), ranges, sweep_dir=tmp_path, trials=trials)
    points = [tuple(trial.params.values()) for trial in trials_in(tmp_path)]
    assert len(points) == len(set(points)) == 12
    assert caplog.text.count("All 12 combinations have been tried, so the sweep ends") == 2


def test_workers_in_two_folders_that_choose_at_once_share_no_values(tmp_path, monkeypatch):
    ran, choose = [], Sweep._sampler

    def worker(folder):
        def recording(hparams, run_dir):
            ran.extend([hparams["rate"]] if run_dir.name.startswith("trial") else [])
            return make(hparams, run_dir, steps=4)

        shared = {"storage": f"sqlite:///{tmp_path / 'sweep.db'}", "study": "sweep"}
        tune(recording, {"rate": [0.01, 0.1]}, sweep_dir=tmp_path / folder, trials=5, **shared)

    def overtaken(*arguments):
        """The other worker takes every value between this one's choice and its record of it."""
        sampler = choose(*arguments)
        monkeypatch.setattr(Sweep, "_sampler", choose)
        worker("fast")
        return sampler

    monkeypatch.setattr(Sweep, "_sampler", overtaken)
    worker("slow")
    assert sorted(ran) == [0.01, 0.1]
    assert outcomes(tmp_path) == ["withdrawn", "complete", "complete"]


def test_floats_integers_and_choices_stay_in_their_ranges(tmp_path):
    seen = []

    def recording(hparams, run_dir):
        seen.append(hparams)
        return make(hparams, run_dir, steps=1, monitor="max:loss")

    layers = [torch.nn.Tanh, torch.nn.ReLU]
    ranges = {"rate": "0.1..0.2", "n": "1..1000:log", "sizes": [(1,), (2, 3)], "layer": layers}
    best = tune(recording, ranges, sweep_dir=tmp_path, trials=6)
    assert all(0.1 <= one["rate"] <= 0.2 and type(one["n"]) is int for one in seen)
    assert {one["sizes"] for one in seen} == {(1,), (2, 3)}
    assert len({one["rate"] for one in seen}) == 7 and best.hparams in seen
    assert best.value == max(trial.value for trial in trials_in(tmp_path))


def test_the_sweep_goes_on_past_trials_that_diverge_or_cannot_start(tmp_path):
    def troubled(hparams, run_dir):
        if hparams["fate"] == "refused":
            raise GlassrunError("These do not go together.")
        scale = 1e38 if hparams["fate"] == "diverged" else 1
        return make(
            {}, run_dir, loss=lambda *both: toys.loss(*both).exp().square() * scale, steps=2
        )

    fates = {"fate": ["complete", "diverged", "refused"], "unused": "1..3"}
    assert tune(troubled, fates, sweep_dir=tmp_path, trials=5).hparams["fate"] == "complete"
    found = outcomes(tmp_path)
    assert found == [trial.params["fate"] for trial in trials_in(tmp_path)]
    assert set(found) == set(fates["fate"]) and len(found) - found.count("refused") == 5
    with pytest.raises(GlassrunError, match=r"No trial is complete \(1 diverged\)"):
        tune(troubled, {"fate": ["diverged"]}, sweep_dir=tmp_path / "lost", trials=2)


def test_a_sweep_whose_trials_never_start_gives_up(tmp_path):
    with pytest.raises(GlassrunError, match="10 trials in a row could not start: The model must"):
        tune(lambda *both: make(*both, model=list), RATES, sweep_dir=tmp_path)


WORKER = """
import sys, time, torch, glassrun, toys
from pathlib import Path
from glassrun._util import locks
sweep, gate, storage = map(Path, sys.argv[1:4])

if sys.argv[4] == "another machine":
    import fcntl
    fcntl.flock, locks._machine, locks.RENEWAL_SECONDS = lambda *_: None, lambda: "another", 0.05

def wait(step):
    if step.number == 10 and step.run_dir.name == "trial-0001":
        gate.touch()
        time.sleep(600)

def make(hparams, run_dir):
    return toys.trainer(
        run_dir, steps=16, save_every=4,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), hparams["rate"]),
        hooks={"eval": glassrun.every(4, toys.evaluator()), "wait": wait},
    )

glassrun.tune(
    make, {"rate": "1e-3..1:log"}, sweep_dir=sweep, trials=3, storage=f"sqlite:///{storage}"
)
"""


@pytest.mark.parametrize(
    "where", ["this machine", pytest.param("another machine", marks=pytest.mark.slow)]
)
def test_workers_share_a_storage_and_a_killed_ones_trial_resumes_exactly(
    tmp_path, spawn, caplog, monkeypatch, where
):
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.05)
    sweep, gate, database = tmp_path / "shared", tmp_path / "gate", tmp_path / "sweep.db"
    tests = toys.__file__.removesuffix("toys.py")
    worker = spawn("-c", WORKER, sweep, gate, database, where, cwd=tests)
    while not gate.exists():
        assert worker.poll() is None, worker.stderr.read()
        time.sleep(0.05)
    shared = {"trials": 3, "storage": f"sqlite:///{database}"}

    def states():
        return [trial.state.name for trial in trials_in(tmp_path, "shared")]

    tune(make, RATES, sweep_dir=sweep, **shared)
    assert states() == ["COMPLETE", "RUNNING", "COMPLETE"]
    worker.kill()
    worker.wait()
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.2)
    # A worker with a folder of its own has no checkpoint to go on from, and leaves the trial.
    tune(make, RATES, sweep_dir=tmp_path / "elsewhere", study="shared", **shared)
    assert states() == ["COMPLETE", "RUNNING", "COMPLETE"]
    best = tune(make, RATES, sweep_dir=sweep, **shared)
    assert states() == ["COMPLETE"] * 3 and "trial-0001 from step" in caplog.text
    unbroken = tune(make, RATES, sweep_dir=tmp_path / "unbroken", trials=3)
    assert (best.hparams, best.value) == (unbroken.hparams, unbroken.value)
    toys.assert_identical(
        *(toys.weights(tmp_path / n / "trial-0001") for n in ("shared", "unbroken"))
    )


@pytest.mark.skipif(sys.platform == "win32", reason="imitates POSIX file systems")
def test_a_second_worker_leaves_a_live_trial_alone_without_flock(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def second_worker(step):
        if step.number == 1:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(tune, make, RATES, sweep_dir=tmp_path, trials=2).result()

    monkeypatch.setattr("fcntl.flock", no_locks)
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.05)
    hooks = {"second": second_worker}
    tune(lambda *both: make(*both, hooks=hooks), RATES, sweep_dir=tmp_path, trials=2)
    assert outcomes(tmp_path) == ["complete"] * 2


def test_a_trial_that_another_trainer_holds_is_not_called_refused(tmp_path):
    with pytest.raises(ZeroDivisionError):
        hooks = {"crash": lambda step: 1 / 0}
        tune(lambda *both: make(*both, hooks=hooks), RATES, sweep_dir=tmp_path, trials=1)
    other = Store(tmp_path / "trial-0000", training=True)
    other.claim([])
    with pytest.raises(GlassrunError, match="Another trainer"):
        tune(make, RATES, sweep_dir=tmp_path, trials=1)
    other.release()
    tune(make, RATES, sweep_dir=tmp_path, trials=1)
    assert outcomes(tmp_path) == ["complete"]


def test_a_moved_sweep_takes_more_trials_but_no_other_settings(tmp_path):
    tune(make, RATES, sweep_dir=tmp_path / "a 100%?", trials=1)
    moved = shutil.move(tmp_path / "a 100%?", tmp_path / "b")
    tune(make, RATES, sweep_dir=moved, trials=2)
    assert outcomes(moved) == ["complete"] * 2
    with pytest.raises(GlassrunError, match=r"rate: 0.001..1:log -> 0.1..1"):
        tune(make, {"rate": "0.1..1"}, sweep_dir=moved)
    with pytest.raises(GlassrunError, match="steps: 16 -> 5"):
        tune(lambda *both: make(*both, steps=5), RATES, sweep_dir=moved)
    with pytest.raises(GlassrunError, match="trial of another study"):
        tune(make, RATES, sweep_dir=moved, study="other")
    with pytest.raises(GlassrunError, match="holds a run"):
        tune(make, RATES, sweep_dir=moved / "trial-0000")


def test_mistakes_are_named_before_any_trial(tmp_path):
    for maker, ranges, options, message in [
        (make, {}, {}, "nothing to search"),
        (make, {"rate": (0.1, 1)}, {}, "LOW..HIGH"),
        (make, RATES, {"trials": 0}, "'trials' cannot be 0"),
        (lambda hparams, run_dir: toys.trainer(run_dir), RATES, {}, "would have none"),
        (lambda hparams, run_dir: 0.5, RATES, {}, "must return a Trainer"),
        (make, RATES, {"storage": "user:secret/file"}, "needs a database URL"),
    ]:
        with pytest.raises(GlassrunError, match=message) as caught:
            tune(maker, ranges, sweep_dir=tmp_path, **options)
        assert "secret" not in str(caught.value)
    assert not list(tmp_path.glob("trial-*"))


def test_flags_take_their_types_from_the_hparams():
    flags = ["weight_decay=0..1", "batch_size=8..1e2:log", "clip_norm=none,1", "compile=true"]
    assert ranges_from_flags(flags, HParams()) == {
        "weight_decay": "0.0..1.0",
        "batch_size": "8..100:log",
        "clip_norm": [None, 1.0],
        "compile": [True],
    }


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("learning_rat=0..1", "Did you mean 'learning_rate'"),
        ("learning_rate=0..1:log", "start above 0"),
        ("learning_rate=1..0.1", "must rise"),
        ("learning_rate=1..inf", "finite"),
        ("learning_rate=a..b", "LOW..HIGH"),
        ("learning_rate", "Cannot read"),
        ("learning_rate=0..1,seed=1..2", "one for each hparam"),
        ("batch_size=0.5..4", "'batch_size' cannot be 0.5"),
        ("momentum=0..1", "'momentum' cannot be 1"),
        ("optimizer=adam,lion", "'optimizer' cannot be 'lion'"),
    ],
)
def test_a_bad_range_is_explained(flag, message):
    with pytest.raises(GlassrunError, match=message):
        ranges_from_flags([flag], HParams())


def test_the_command_ends_with_one_that_trains_the_best_and_dashboards_show_trials(cli, tmp_path):
    data, sweep = tmp_path / "my data", tmp_path / "it's a $weep"
    cli("datagen", "--problem=linear", "--data-dir", data)
    command = (
        *("tune", "--problem=linear", "--model=mlp", "--data-dir", data, "--run-dir", sweep),
        *("--range=learning_rate=1e-3..1e-1:log", "--range=hidden_sizes=[4],[8,8]"),
        *("--hparams=batch_size=32", "--train-steps=10", "--eval-every=5", "--trials=3"),
    )
    found, again = cli(*command).stdout.splitlines()
    assert cli(*command).stdout.splitlines() == [found, again]
    program, *arguments = shlex.split(again.replace("\\", "/"))
    assert program == "glassrun"
    assert cli("compare", sweep).stdout.count("trial-000") == 3
    with open_board(sweep, "python") as board:
        rows = board.hparams(until=lambda rows: sum(bool(r["metrics"]) for r in rows.values()) == 3)
    rates = sorted(trial.params["learning_rate"] for trial in trials_in(sweep))
    assert sorted(row["hparams"]["learning_rate"] for row in rows.values()) == rates
    cli(*arguments)
    best = glassrun.Run(found.partition(": ")[2])
    toys.assert_identical(toys.weights(best.path), toys.weights(arguments[-1]))
    assert "both a value and a --range" in cli(*command, "--range=batch_size=1,2", status=1).stderr
    assert "model: mlp -> autoencoder" in cli(*command, "--model=autoencoder", status=1).stderr


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_a_signal_between_trials_asks_for_a_requeue(cli, tmp_path, monkeypatch):
    cli("datagen", "--problem=linear", "--data-dir", tmp_path)
    names = ("--problem=linear", "--model=linear", "--data-dir", tmp_path, "--train-steps=2")
    command = ("tune", *names, "--range=learning_rate=0.01..0.1", "--trials=2")
    with monkeypatch.context() as patch:
        patch.setattr(Sweep, "finish", lambda *_: signal.raise_signal(signal.SIGTERM))
        cli(*command, "--sweep-dir", tmp_path / "sweep", status=75)
    cli("tune", "--sweep-dir", tmp_path / "sweep")
    assert outcomes(tmp_path / "sweep") == ["complete", "complete"]
    cli("tune", "--sweep-dir", tmp_path / "sweep", "--trials=3")
    assert cli("compare", tmp_path / "sweep").stdout.count("complete") == 3
    assert "Give each --range" in cli("tune", "--sweep-dir", tmp_path / "new", status=1).stderr
