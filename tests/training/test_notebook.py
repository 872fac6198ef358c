"""What people meet who build trainers of their own, and run the same cell again."""

import signal
import sys
import warnings
from pathlib import Path

import pytest
import torch
import toys
from torch import nn

import glassrun
from glassrun.summary import read_scalars


@pytest.mark.parametrize("evaluates", [False, True])
def test_any_monitored_hook_picks_the_best_checkpoint_and_keeps_it(tmp_path, evaluates):
    def knn(step):
        return (toys.evaluator()(step) if evaluates else {}) | {"hits": -abs(step.number - 4)}

    options = {"hooks": {"knn": glassrun.every(2, knn)}, "monitor": "max:knn/hits"}
    run = toys.trainer(tmp_path, **options, keep=1, save_every=1).run()
    assert run.steps == [4, 10] and run.checkpoint("best").name == "00000004"
    curves = read_scalars(tmp_path)["knn"]
    assert curves["hits"].values.tolist() == [-2, 0, -2, -4, -6] and ("loss" in curves) == evaluates


def test_a_restart_says_that_a_trained_module_keeps_its_weights(tmp_path, caplog):
    trainer = toys.trainer(tmp_path, toys.plain_net(), resume="restart")
    trainer.run()
    assert "weights of step" not in caplog.text
    trainer.run()
    assert "weights of step 10, and the new run starts from those" in caplog.text


def test_each_rerun_warns_of_an_edited_model(tmp_path):
    def net(activation):
        return lambda: nn.Sequential(nn.Linear(4, 8), activation(), nn.Linear(8, 3))

    toys.trainer(tmp_path, net(nn.ReLU)).run()
    with warnings.catch_warnings(record=True, action="default") as shown:
        for steps in (10, 11):
            toys.trainer(tmp_path, net(nn.Tanh), steps=steps).run()
    assert sum("ReLU -> Tanh" in str(one.message) for one in shown) == 2


def test_a_notebook_is_told_python_that_avoids_the_spike_and_can_write_a_report(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(sys, "ps1", "In : ", raising=False)
    data = toys.points(1600)
    data["x"][1000:1003] *= -500
    reader = glassrun.InputReader(data, batch_size=16, shuffle=False)
    (
        trainer := toys.trainer(tmp_path / "run", lambda: nn.Linear(4, 3), data=reader, steps=100)
    ).run()
    found = glassrun.debug.explain(trainer)
    assert "skip_examples=[*range(1000, 1002 + 1)]" in found.command
    assert eval(found.command).steps[-1] == 100
    page = glassrun.debug.report(trainer, tmp_path / "pages/run.html").read_text("utf-8")
    assert "Example 1000" in page and "glassrun.debug.rewind(trainer, step=" in page


def test_the_check_finds_a_batch_that_cannot_be_split(tmp_path):
    def collate(examples):
        rows = torch.stack([torch.as_tensor(one["x"]) for one in examples])
        return {"x": rows, "links": torch.arange(len(rows)).flip(0)[None]}

    def loss(model, batch):
        return (model(batch["x"])[batch["links"][0]] - batch["x"][:, :3]).square().mean()

    reader = glassrun.InputReader(toys.points(), batch_size=16, collate=collate)
    trainer = toys.trainer(tmp_path, loss=loss, data=reader, microbatches=2)
    messages = {one.name: one.message for one in glassrun.debug.check(trainer).findings}
    assert "fails when the batch is split into 2" in messages["split-batch"]


def test_ctrl_c_interrupts_other_code_while_a_loop_is_paused_and_the_loop_can_go_on(tmp_path):
    next(steps := toys.trainer(tmp_path).iterate())
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    assert [step.number for step in steps] == list(range(2, 11))


def test_ctrl_c_in_the_body_of_a_scripts_loop_still_saves_its_step(tmp_path, spawn):
    program = """
import signal, sys, toys
steps = toys.trainer(sys.argv[1]).iterate()
for step in steps:
    step.number == 4 and signal.raise_signal(signal.SIGINT)
"""
    process = spawn("-c", program, tmp_path, cwd=Path(toys.__file__).parent)
    assert "KeyboardInterrupt" in process.communicate()[1]
    assert glassrun.Run(tmp_path).steps == [4]
