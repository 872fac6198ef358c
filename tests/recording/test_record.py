"""`record` runs a script as `python` would, and leaves a run that opens."""

import signal
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from recording.projects import contents, python, record

import glassrun
from glassrun._core.journal import read_journal
from glassrun._recording.kept_batches import RecentBatches
from glassrun._recording.loaders import Fetch
from glassrun.summary import read_scalars

SHOWS_ITSELF = """
import os, random, sys
random.seed(1)
import __main__
print(__name__, __file__, __spec__ and __spec__.name, sys.argv, sys.path, sorted(globals()))
print(__main__.__dict__ is globals(), input(), sorted(os.environ), sys.flags.optimize)
print("to the side", file=sys.stderr)
sys.exit(3)
"""


@pytest.mark.parametrize("words", [["shows.py"], ["-m", "shows"]])
def test_a_script_sees_what_python_would_show_it(tmp_path, words):
    (tmp_path / "shows.py").write_text(SHOWS_ITSELF)
    words = [*words, "--run-dir", "its own", "--a_b=1", "--help", "--", "-m"]
    plain = python(tmp_path, *words, status=3, input="typed\n")
    recorded = record(tmp_path, "run", *words, status=3, input="typed\n")
    assert recorded.stdout == plain.stdout
    said = "glassrun: The script never imported PyTorch, so nothing was recorded.\n"
    assert recorded.stderr == plain.stderr + said
    assert not (tmp_path / "run").exists()


def test_a_script_without_an_optimizer_is_told_so(tmp_path):
    (tmp_path / "by_hand.py").write_text(
        "import random\nrandom.seed(1)\nimport torch\n"
        "torch.ones(1, requires_grad=True).backward()\nprint(random.random())\n"
    )
    done = record(tmp_path, "run", "by_hand.py")
    assert "took no step with a torch.optim optimizer" in done.stderr
    assert done.stdout == "0.13436424411240122\n"


def test_a_crash_has_its_own_traceback_and_a_second_start_takes_another_folder(scripts):
    done = record(scripts, "run", "troubled.py", "fail", status=1)
    trace = done.stderr[done.stderr.index("Traceback") : done.stderr.index("glassrun: ")]
    assert trace.count("File ") == 1 and trace.endswith("ValueError: of its own\n")
    assert "Recorded 60 steps in run." in done.stderr and "Then the script failed" in done.stderr
    before = contents(scripts / "run")
    assert "Recorded 80 steps in run-2" in record(scripts, "run", "troubled.py").stderr
    assert contents(scripts / "run") == before
    losses = read_journal(scripts / "run-2")["loss"]
    assert np.array_equal(losses[:60], read_journal(scripts / "run")["loss"])
    assert read_scalars("run-2", "loss")["train"]["loss"].steps[-1] == 80
    weights = torch.nn.ModuleDict(
        {"first": torch.nn.Linear(12, 32), "last": torch.nn.Linear(32, 4)}
    )
    drawn = weights["first"].weight.clone()
    assert not glassrun.Run("run-2").load(weights)["first"].weight.equal(drawn)
    assert glassrun.Run("run-2").config["definition"]["command"] == ["troubled.py"]


def test_a_kill_loses_no_step(scripts, answer):
    record(scripts, "run", "troubled.py", "kill", status=-signal.SIGKILL)
    assert len(read_journal(scripts / "run")) == 60
    found = answer("rewind", "--run-dir", "run", "--step", 58, "--steps", 2, "troubled.py")
    assert found["exact"] and found["examples"][1] == list(range(464, 472))


def test_a_signal_reaches_the_scripts_own_handler(scripts, spawn):
    process = spawn("-m", "glassrun", "record", "--run-dir", "run", "troubled.py", "wait")
    assert process.stdout.readline() == "waiting\n"
    process.terminate()
    assert "Recorded 60 steps" in process.communicate()[1] and process.returncode == 7


def test_a_fault_of_the_recorder_does_not_stop_the_training(scripts):
    # The run's folder turns into a file after the start, and before the first step.
    (scripts / "spoils.py").write_text("open('runs', 'w').close()\nimport troubled\n")
    done = record(scripts, "runs/a", "spoils.py")
    assert done.stdout == "finished\n" and "Nothing was recorded" in done.stderr


def test_snapshots_stay_within_their_room(scripts, answer):
    done = record(scripts, "run", "--earlier-gb", 1e-6, "troubled.py")
    assert "does not fit in --earlier-gb" in done.stderr
    assert not list((scripts / "run").rglob("*.safetensors"))
    found = answer("rewind", "--run-dir", "run", "--step", 70, "troubled.py")
    assert found["exact"] and found["start"] == 0


@pytest.mark.parametrize(("width", "steps"), [(8, range(40)), (2**16, range(27, 31))])
def test_large_batches_are_copied_only_when_a_loss_is_high(width, steps):
    recent, run = RecentBatches(), SimpleNamespace(number=1)
    for step in range(40):
        recent.add(Fetch(run, step, None, [torch.full((2, width), step)]), step)
        recent.note_loss(9.0 if step == 30 else 1.0)
    kept = recent.since(0)
    assert list(kept) == [(1, step) for step in steps]
    assert kept[1, 30][0].equal(torch.full((2, width), 30))


def test_what_is_no_script_is_refused(scripts, cli):
    for words, cause in [
        (["python", "plain.py"], "Leave out the interpreter"),
        (["--lr", "1", "plain.py"], "go after its name"),
    ]:
        assert cause in cli("record", "--run-dir", "run", *words, status=1).stderr
