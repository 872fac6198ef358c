"""The steps that a resume takes again are held against the journal."""

import shutil
import signal
from pathlib import Path

import pytest
import toys
from troubled import adam

from glassrun import GlassrunWarning
from glassrun._core.journal import read_journal


class Counting:
    """Its count is state that nothing saves."""

    def __init__(self, matters=True):
        self.calls, self.matters = 0, matters

    def __call__(self, model, batch):
        self.calls += 1
        return toys.loss(model, batch) * (1 + self.matters * self.calls / 100)


def killed_at_step_8(run_dir, spawn, matters):
    program = f"""
import os, signal, time, sys, runpy
test = runpy.run_path({__file__!r})
for step in test["trainer"](sys.argv[1], {matters}).iterate():
    time.sleep(1.1 * (step.number == 7))  # The journal is written once a second.
    if step.number == 8:
        os.kill(os.getpid(), signal.SIGKILL)
"""
    folder = Path(toys.__file__).parent
    assert spawn("-c", program, run_dir, cwd=folder).wait() == -signal.SIGKILL
    assert len(read_journal(run_dir)) == 8


def trainer(run_dir, matters, **options):
    options = {"steps": 12, "save_every": 5, "optimizer": adam()} | options
    return toys.trainer(run_dir, loss=Counting(matters), **options)


def test_the_first_step_that_differs_is_named_unless_a_setting_was_changed(tmp_path, spawn):
    killed_at_step_8(tmp_path / "run", spawn, matters=True)
    shutil.copytree(tmp_path / "run", tmp_path / "steered")
    with pytest.warns(GlassrunWarning, match="not exact.*at step 6 the loss was") as caught:
        trainer(tmp_path / "run", True, steps=20).run()
    assert len(caught) == 1
    trainer(tmp_path / "steered", True, clip_norm=0.1).run()


def test_an_exact_resume_says_nothing_and_neither_does_one_at_another_rate(tmp_path, spawn):
    killed_at_step_8(tmp_path / "run", spawn, matters=False)
    shutil.copytree(tmp_path / "run", tmp_path / "faster")
    trainer(tmp_path / "run", False).run()
    trainer(tmp_path / "faster", False, optimizer=adam(0.5)).run()
    same, faster = (read_journal(tmp_path / name)["loss"] for name in ("run", "faster"))
    assert same[5] == faster[5] and same[6] != faster[6]
