"""`--processes`, when one of them fails or hangs."""

import os
import signal

import pytest
from ranks import forks

import glassrun

RECIPE = """
import os, time, glassrun
from torch import nn

@glassrun.register_model("troubled")
class Troubled(glassrun.Recipe):
    def build(self):
        return nn.Sequential(nn.Linear(self.data.input_shape[0], 1), nn.Flatten(0))

    def loss(self, model, batch):
        if (glassrun.step_number(), os.environ["RANK"]) == (4, "1"):
            {trouble}
        return model(batch[self.data.kind.input_key].float()).square().mean()
"""


@pytest.fixture
def launch(spawn, tmp_path):
    def start(trouble, **variables):
        glassrun.datagen("linear", tmp_path)
        (tmp_path / "recipe.py").write_text(RECIPE.format(trouble=trouble))
        (tmp_path / "my files").mkdir()
        flags = ["--problem=linear", "--model=troubled", "--processes=2", "--eval-every=0"]
        flags.append("--no-check")
        places = [
            "--import",
            tmp_path / "recipe.py",
            "--data-dir",
            tmp_path,
            "--run-dir",
            tmp_path / "run",
        ]
        environment = {**os.environ, "TMPDIR": str(tmp_path / "my files"), **variables}
        return spawn("-m", "glassrun", "train", *flags, *places, env=environment)

    return start


@forks
@pytest.mark.slow
def test_a_failure_ends_the_command_with_the_last_good_step_saved(launch, tmp_path):
    command = launch("raise KeyError('planted')")
    assert "KeyError: 'planted'" in command.communicate(timeout=120)[1]
    assert command.returncode == 1 and glassrun.Run(tmp_path / "run").steps == [3]


@forks
@pytest.mark.slow
def test_a_hang_is_reported_with_its_stack_and_a_signal_ends_it(launch):
    command, told = launch("time.sleep(1000)", GLASSRUN_STALL_SECONDS="3"), ""
    while "time.sleep(1000)" not in told:
        line = command.stderr.readline()
        assert line, told
        told += line
    assert "Process 1 has made no progress" in told
    command.send_signal(signal.SIGTERM)
    assert "ends on the signal" in command.communicate(timeout=120)[1]
    assert command.returncode not in (0, 75)
