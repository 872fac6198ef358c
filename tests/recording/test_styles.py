"""Loops of many shapes are recorded unchanged, and replayed from a snapshot."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from recording.projects import python, record, weights_in

from glassrun._core.journal import read_journal

pytestmark = pytest.mark.slow
STYLES = "without_loader accumulating_scaler closure adversaries stream compiled compiled_step"
STYLES = [*STYLES.split(), "accelerated"]
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
TORCHRUN += "--nproc-per-node", 2


def test_recording_changes_no_result(scripts):
    with ThreadPoolExecutor() as pool:
        bare = pool.submit(python, scripts, "styles.py", *STYLES, SEED="1")
        done = record(scripts, "run", "styles.py", *STYLES, SEED="1")
    assert weights_in(done) == weights_in(bare.result())
    assert f"Recorded {60 * len(STYLES)} steps" in done.stderr


@pytest.mark.parametrize(
    "style", [*STYLES[:2], *(pytest.param(one, marks=pytest.mark.long) for one in STYLES[2:])]
)
def test_an_unseeded_script_is_replayed_exactly(scripts, answer, cli, style):
    assert "Recorded 60 steps" in record(scripts, "run", "styles.py", style).stderr
    found = answer("rewind", "--run-dir", "run", "--step", 52, "--steps", 9, "styles.py", style)
    assert found["exact"]
    # The generators of workers that outlive their epoch are in no snapshot.
    assert (found["start"] > 1) == (style != "adversaries")
    if style in ("without_loader", "accumulating_scaler", "adversaries"):
        done = cli("explain", "--run-dir", "run", "--step", 20, "styles.py", style)
        assert "Example " in done.stdout and "does not reproduce" not in done.stdout


def test_two_processes_are_recorded_unchanged_replayed_and_explained(scripts, answer):
    recording = "-m", "glassrun", "record", "--run-dir", "run", "together.py"
    done = python(scripts, *TORCHRUN, *recording)
    assert weights_in(done) == weights_in(python(scripts, *TORCHRUN, "together.py"))
    assert done.stderr.count("Recorded 120 steps") == 1
    found = answer("rewind", "--run-dir", "run", "--step", 110, "--steps", 3, "together.py")
    assert found["exact"] and found["start"] == 100
    assert sorted(found["examples"][0]) == list(range(464, 480))
    assert "The loss spiked at step 112" in done.stderr
    found = answer("explain", "--run-dir", "run", "together.py")
    assert (found["step"], found["examples"], found["notes"]) == (112, [501], [])


@pytest.mark.long
def test_sharded_weights_leave_the_journal(scripts, cli):
    recording = "-m", "glassrun", "record", "--run-dir", "run", "together.py", "sharded"
    assert "Only the journal and the curves" in python(scripts, *TORCHRUN, *recording).stderr
    losses = read_journal(scripts / "run")["loss"]
    assert len(losses) == 120 and losses[70:80].mean() < losses[0] / 2
    refusal = cli("rewind", "--run-dir", "run", "--step", 5, "together.py", "sharded", status=1)
    assert "sharded" in refusal.stderr
