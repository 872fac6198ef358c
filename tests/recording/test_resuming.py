"""A recorded script is stopped or killed, and resumes by its own means, with a fault or without."""

import json
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from glassrun._recording.record.definition import without_resume
from glassrun._runs.recorded import Recorded
from glassrun.debug import diff

SCRIPTS = Path(__file__).parent / "resumed"
OPTIMIZER, SCHEDULE, ORDER = "the optimizer's state", "the schedule", "the data's order"
GENERATOR, SCALER, UNKNOWN = "a generator", "the scaler", "something"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The scripts run in forks")


@contextmanager
def recorder_of(script, *libraries):
    command = [sys.executable, SCRIPTS / "forking.py", *libraries]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True) as server:

        def record(folder, options):
            print(
                json.dumps([str(folder), [str(SCRIPTS / script), *options.split()]]),
                file=server.stdin,
            )
            server.stdin.flush()
            status, said = int(server.stdout.readline()), (folder / "stderr").read_text()
            assert status == (-signal.SIGKILL if "--kill-at" in options else 0), said
            return said

        yield record


@pytest.fixture(scope="module")
def plain():
    with recorder_of("plain.py") as record:
        yield record


@pytest.fixture(scope="module")
def lightning():
    with recorder_of("with_lightning.py", "lightning") as record:
        yield record


@pytest.fixture(scope="module")
def transformers():
    with recorder_of(
        "with_transformers.py", "transformers.trainer", "transformers.models.gpt2.modeling_gpt2"
    ) as record:
        yield record


def lost_in(folder):
    config = json.loads((folder / "run" / "run.json").read_text())
    assert not (folder / "run-2").exists(), "The resume began another recording"
    return {one["what"] for one in config["recording"]["lost"]}


def interrupt(record, folder, options, save_at, is_killed):
    ending = f"--kill-at {save_at + 3}" if is_killed else f"--steps {save_at}"
    record(folder, f"{options} --save-at {save_at} {ending}")


def resume(record, folder, options, forget=""):
    said = record(folder, f"{options} --forget {forget}")
    assert "recorder failed" not in said, said
    return lost_in(folder)


@pytest.mark.parametrize("is_killed", [True, False], ids=["killed later", "saved last"])
@pytest.mark.parametrize(
    ("options", "save_at", "faults"),
    [
        (
            "",
            16,
            {
                "": set(),
                "optimizer": {OPTIMIZER, SCHEDULE},  # The rate is in the optimizer's state.
                "scheduler": {SCHEDULE},
                "scaler": {SCALER},
                "torch": {GENERATOR},
                "noise": {GENERATOR},
                "position": {ORDER},
            },
        ),
        ("", 12, {"": set(), "skip": {ORDER}}),
        ("--dropout 0", 12, {"torch": set()}),
        ("--dropout 0 --data sequential", 12, {"": set(), "skip": {ORDER}}),
        ("--dropout 0 --data sequential", 8, {"torch position": set()}),
        ("--dropout 0 --data sliced", 12, {"": set(), "skip": {ORDER}}),
        ("--dropout 0 --data global", 8, {"": set(), "torch": {ORDER}}),
        ("--epoch-length 5", 5, {"": set()}),
        ("--seeds each-epoch", 8, {"torch": set()}),
        ("--seeds alike", 16, {"torch": set()}),
        ("--seeds never", 16, {"": set(), "torch": {GENERATOR}}),
        ("--schedule steps", 16, {"scheduler": {SCHEDULE}}),
        ("--schedule exponential", 16, {"scheduler": set()}),
        ("--schedule lambda", 16, {"": set(), "scheduler": {SCHEDULE}}),
        ("--schedule offset", 16, {"scheduler": set()}),
        ("--schedule by-hand", 16, {"": set(), "count": {SCHEDULE}}),
    ],
)
def test_a_plain_loop(plain, tmp_path, options, save_at, faults, is_killed):
    assert outcomes(plain, tmp_path, options, save_at, faults, is_killed) == faults


def outcomes(record, tmp_path, options, save_at, faults, is_killed):
    (start := tmp_path / "start").mkdir()
    interrupt(record, start, options, save_at, is_killed)
    options += f" --save-at {save_at}"
    return {
        forget: resume(record, shutil.copytree(start, tmp_path / str(number)), options, forget)
        for number, forget in enumerate(faults)
    }


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [True, False], ids=["killed later", "saved last"])
@pytest.mark.parametrize(
    ("options", "save_at", "faults"),
    [
        (
            "",
            16,
            {"": set(), "optimizer": {OPTIMIZER}, "scheduler": {SCHEDULE}, "torch": {GENERATOR}},
        ),
        ("--dropout 0 --data shuffled", 16, {"": set()}),
        ("--dropout 0", 12, {"": {ORDER}}),  # Within an epoch, Lightning starts the loader over.
    ],
)
def test_lightning(lightning, tmp_path, options, save_at, faults, is_killed):
    assert outcomes(lightning, tmp_path, options, save_at, faults, is_killed) == faults


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [True, False], ids=["killed later", "saved last"])
@pytest.mark.parametrize(
    ("save_at", "faults"),
    [
        (16, {"": set(), "optimizer": {OPTIMIZER, SCHEDULE}, "torch": {GENERATOR}}),
        (12, {"": set(), "skip": {ORDER}}),
    ],
)
def test_hugging_faces_trainer(transformers, tmp_path, save_at, faults, is_killed):
    assert outcomes(transformers, tmp_path, "", save_at, faults, is_killed) == faults


def test_a_loss_is_said_when_it_is_found_and_again_at_the_end(plain, tmp_path):
    interrupt(plain, tmp_path, "", 16, is_killed=True)
    line = "The resume after step 16 lost the scaler: its scale was 32, and is now 4."
    ended = shutil.copytree(tmp_path, tmp_path / "ended")
    assert " ".join(plain(ended, "--forget scaler").split()).count(line) == 2
    assert plain(tmp_path, "--forget scaler --kill-at 18").count(line) == 1
    assert lost_in(tmp_path) == {SCALER}


def test_a_difference_between_two_runs_is_put_down_to_the_resume(plain, tmp_path):
    (whole := tmp_path / "whole").mkdir()
    interrupt(plain, whole, "", 16, is_killed=True)
    lossy = shutil.copytree(whole, tmp_path / "lossy")
    assert not resume(plain, whole, "") and OPTIMIZER in resume(plain, lossy, "", "optimizer")
    found = diff(whole / "run", lossy / "run")
    assert found.where.startswith("the second run has just resumed") and OPTIMIZER in found.where


def test_a_mended_script_is_not_compared_with_the_faulty_one(plain, tmp_path):
    interrupt(plain, tmp_path, "", 16, is_killed=True)
    assert resume(plain, tmp_path, "", "position torch") == {ORDER, GENERATOR}
    assert resume(plain, tmp_path, "") == set()


@pytest.mark.parametrize("save_at", [14, 16, 20])
def test_a_second_resume_keeps_what_the_first_lost_and_adds_nothing(plain, tmp_path, save_at):
    options = "--data sequential"
    interrupt(plain, tmp_path, options, 12, is_killed=False)
    interrupt(plain, tmp_path, f"{options} --forget scaler", save_at, is_killed=False)
    assert " lost " not in plain(tmp_path, options)
    assert lost_in(tmp_path) == {SCALER}


def test_batches_that_a_resume_skips_are_no_steps_examples(plain, tmp_path):
    interrupt(plain, tmp_path, "--data sequential", 12, is_killed=False)
    plain(tmp_path, "--data sequential")
    recorded = Recorded(tmp_path / "run")
    assert [recorded.examples(step)[0] for step in range(12, 19)] == [24, 32, 40, 48, 56, 0, 8]


def test_a_step_that_differs_for_another_reason_is_reported_as_that(plain, tmp_path):
    interrupt(plain, tmp_path, "", 16, is_killed=True)
    assert resume(plain, tmp_path, "", "memory") == {UNKNOWN}


def test_the_random_numbers_of_workers_count(plain, tmp_path):
    options = "--workers 1 --dropout 0 --data sequential --steps 20"
    interrupt(plain, tmp_path, options, 16, is_killed=True)
    assert resume(plain, tmp_path, options) == set()
    assert resume(plain, tmp_path, options, "torch") == {GENERATOR}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("options", ["", "--seeds never"])
def test_a_fresh_start_leaves_the_earlier_recording_as_it_was(plain, tmp_path, options):
    plain(tmp_path, f"{options} --kill-at 10")
    before = contents(tmp_path / "run")
    assert "Recorded 12 steps in run-2" in plain(tmp_path, f"{options} --steps 12")
    plain(tmp_path, f"{options} --steps 16")
    assert "Recorded steps 17 to 36 in run-3" in plain(tmp_path, options)
    assert contents(tmp_path / "run") == before


def rewind(folder, step, script, options=""):
    before = contents(folder)
    command = [sys.executable, "-m", "glassrun", "rewind", "--run-dir=run", f"--step={step}"]
    done = subprocess.run(
        [*command, "--json", SCRIPTS / script, *options.split()], cwd=folder, capture_output=True
    )
    assert done.stdout, done.stderr
    assert contents(folder) == before
    return json.loads(done.stdout)


@pytest.mark.slow
def test_the_first_step_after_a_resume_replays_unless_something_was_lost(plain, tmp_path):
    interrupt(plain, tmp_path, "", 16, is_killed=True)
    resume(plain, tmp_path, "")
    assert rewind(tmp_path, 17, "plain.py", "--forget")["exact"]
    resume(plain, tmp_path, "", "position")
    first = rewind(tmp_path, 17, "plain.py", "--forget position")
    assert first["exact"] is False
    assert "resumed after step 16, and lost the data's order" in first["notes"][0]
    assert rewind(tmp_path, 18, "plain.py", "--forget position")["exact"]


@pytest.mark.long
def test_lightning_replays_after_it_has_started_an_epoch_over(lightning, tmp_path):
    interrupt(lightning, tmp_path, "", 12, is_killed=True)
    assert ORDER in resume(lightning, tmp_path, "--save-at 12")
    assert rewind(tmp_path, 23, "with_lightning.py", "--save-at 12 --forget")["exact"]


@pytest.mark.long
def test_hugging_faces_trainer_replays_after_a_resume(transformers, tmp_path):
    interrupt(transformers, tmp_path, "", 12, is_killed=True)
    assert resume(transformers, tmp_path, "--save-at 12", "skip") == {ORDER}
    assert rewind(tmp_path, 23, "with_transformers.py", "--save-at 12 --forget skip")["exact"]


@pytest.mark.long
def test_processes_under_torchrun_resume_together(tmp_path):
    def launch(*options):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        torchrun = ["torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
        record = ["glassrun", "record", "--run-dir=run", SCRIPTS / "launched.py", *options]
        return subprocess.run([sys.executable, "-m", *torchrun, "-m", *record], cwd=tmp_path)

    assert launch("--kill-at=19").returncode
    assert not launch().returncode
    assert lost_in(tmp_path) == set()
    assert Recorded(tmp_path / "run").last == Recorded(tmp_path / "run/processes/1").last == 32
    assert not launch("--forget=optimizer").returncode
    assert lost_in(tmp_path) == {OPTIMIZER}
    assert rewind(tmp_path, 25, "launched.py", "--forget=optimizer")["exact"]


@pytest.mark.parametrize(
    ("words", "first", "kept"),
    [
        ("a.py --resume --lr 1", "a.py", "a.py --lr 1"),
        ("a.py --resume_from_checkpoint out/9 --epochs 4", "a.py --epochs 2", "a.py --epochs 4"),
        ("a.py ckpt_path=last.ckpt seed=1", "a.py seed=1", "a.py seed=1"),
        ("resume.py --resume=auto data", "resume.py --resume=auto data", None),
    ],
)
def test_the_suggested_question_does_not_tell_the_script_to_resume(words, first, kept):
    assert without_resume(words.split(), first.split()) == (kept or words).split()
