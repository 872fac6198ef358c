"""Real processes on loopback. Each launch does several runs, since starting one is slow."""

import json
import os
import subprocess
import sys

import ordeal
import pytest
import torch
import toys

from glassrun import Run
from glassrun.summary import read_scalars

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
QUIET = {"noisy": False}


def start(folder, count, *attempts):
    meeting = folder / f"meeting{len(list(folder.glob('meeting*.used')))}"
    meeting.with_suffix(".used").touch()
    shared = {"GLASSRUN_RENDEZVOUS": meeting.as_uri(), "GLOO_SOCKET_IFNAME": "lo"}
    return [
        subprocess.Popen(
            [sys.executable, ordeal.__file__, folder, *map(json.dumps, attempts)],
            env={**os.environ, **shared, "WORLD_SIZE": str(count), "RANK": str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(count)
    ]


def finish(processes):
    try:
        return [(process.communicate(timeout=400)[0], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed")
    ordeal.trainer(folder / "alone", **QUIET).run()
    ordeal.trainer(folder / "1-fsdp2-ddp3", steps=6, **QUIET).run()
    both = [{"parallel": "ddp"}, {"parallel": "fsdp"}]
    two = [
        *({"name": f"{p['parallel']}2", "microbatches": 2, **p, **QUIET} for p in both),
        {"name": "1-fsdp2-ddp3", "steps": 13, "parallel": "fsdp", **QUIET},
        {"name": "ddp2-fsdp3", "steps": 9, **QUIET},
        {"name": "fsdp2-1", "steps": 9, "parallel": "fsdp", **QUIET},
        {"name": "signalled", "signal_at": [8, 1, "SIGUSR1"]},
        *(
            {"name": f"{p['parallel']}-skips", "nonfinite": "skip", "spoil_at": 3, **p}
            for p in both
        ),
        *({"name": f"{p['parallel']}-stops", "spoil_at": 3, **p} for p in both),
    ]
    three = [
        *({"name": f"{p['parallel']}3", **p, **QUIET} for p in both),
        {"name": "1-fsdp2-ddp3", **QUIET},
        {"name": "ddp2-fsdp3", "parallel": "fsdp", **QUIET},
        *({"name": f"{p['parallel']}-whole", **p} for p in both),
        *({"name": f"{p['parallel']}-resumed", "steps": n, **p} for p in both for n in (12, 20)),
    ]
    for count, attempts in ((2, two), (3, three)):
        for rank, (output, status) in enumerate(finish(start(folder, count, *attempts))):
            assert status == 0, output
            (folder / f"output-{count}-{rank}").write_text(output)
    ordeal.trainer(folder / "fsdp2-1", **QUIET).run()
    return folder


@pytest.mark.slow
class TestSeveralProcesses:
    @pytest.mark.parametrize(
        "name", ["ddp2", "fsdp2", "ddp3", "fsdp3", "1-fsdp2-ddp3", "ddp2-fsdp3", "fsdp2-1"]
    )
    def test_they_match_one_process_to_rounding(self, runs, name):
        for file in ("model", "average", "optimizer"):
            pair = [toys.weights(runs / run, file=file) for run in (name, "alone")]
            torch.testing.assert_close(*pair, atol=2e-5, rtol=1e-4)
        ours, alone = (read_scalars(runs / run) for run in (name, "alone"))
        for tag in ("loss", "gradient_norm"):
            assert ours["train"][tag].values == pytest.approx(alone["train"][tag].values, rel=1e-4)
        results = json.loads((runs / name / "eval/00000020.json").read_text())
        assert results["examples"] == 101
        assert results["loss"] == pytest.approx(alone["eval"]["loss"].values[-1], rel=1e-4)

    @pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
    def test_a_resume_is_bit_identical(self, runs, parallel):
        pair = [toys.weights(runs / f"{parallel}-{run}") for run in ("whole", "resumed")]
        toys.assert_identical(*pair)

    def test_a_signal_to_one_stops_all_at_the_same_step(self, runs):
        assert Run(runs / "signalled").steps[-1] == 8
        assert all("interrupted" in path.read_text() for path in runs.glob("output-2-*"))

    @pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
    def test_all_meet_a_nan_that_only_one_has(self, runs, parallel):
        assert read_scalars(runs / f"{parallel}-skips")["train"]["skipped_steps"].values[-1] == 1
        assert all(w.isfinite().all() for w in toys.weights(runs / f"{parallel}-skips").values())
        assert Run(runs / f"{parallel}-stops").steps == [2]
        assert (runs / "output-2-0").read_text().count("Process 1: ") == 2


def test_when_one_process_dies_the_first_saves_and_exits(tmp_path):
    results = finish(start(tmp_path, 2, {"name": "run", "signal_at": [8, 1, "SIGKILL"]}))
    assert [status for _, status in results] == [1, -9]
    assert Run(tmp_path / "run").steps[-1] == 8
