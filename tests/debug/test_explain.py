import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
import toys
import troubled
from troubled import adam

import glassrun
from glassrun import GlassrunError, GlassrunWarning
from glassrun._core.journal import entries_of, read_journal
from glassrun._core.spikes import find_spikes
from glassrun._runs.store import Store
from glassrun.debug import explain
from glassrun.debug._explain.episodes import spikes_of


def explained(run_dir, step=None, **options):
    (trainer := troubled.trainer(run_dir, **options)).run()
    before = troubled.contents(run_dir)
    found = explain(trainer, step)
    assert troubled.contents(run_dir) == before
    return found


def test_spoiled_examples_are_blamed(tmp_path):
    found = explained(tmp_path, spoiled=[1000, 1003])
    assert (found.step, found.cause, sorted(found.examples)) == (63, "data", [1000, 1003])
    assert "--step 62 --skip-examples 1000,1003" in str(found).splitlines()[-1]
    assert "Example 1003" in found._repr_html_()


def test_a_burst_of_the_rate_is_blamed_on_the_state(tmp_path):
    found = explained(tmp_path, burst=[60, 61])
    assert (found.step, found.cause, found.examples) == (61, "state", [])
    assert "150 times" in str(found) and "moved first: in step 60" in str(found)
    assert "avoids it" in str(found) and "--step 59 --skip-steps 60-61" in found.command


def test_both_are_blamed_when_either_would_do(tmp_path):
    found = explained(tmp_path, spoiled=[1000], burst=[63, 64])
    assert (found.cause, found.examples) == ("both", [1000])


def test_a_rate_that_a_resume_raised_is_found(tmp_path):
    troubled.trainer(tmp_path, steps=60).run()
    found = explained(tmp_path, optimizer=adam(5))
    assert found.cause == "state" and "stayed high" in str(found) and "--step 60" in found.command


def test_spoiled_moments_are_told_from_a_rate(tmp_path):
    def forget(step):
        for state in step.optimizers[0].state.values() if step.number == 60 else ():
            state["exp_avg"] += 1

    found = explained(tmp_path, hooks={"forget": forget})
    assert found.cause == "state"
    assert any("moments held" in line and "is gone" in line for line in found.evidence)


def test_a_calm_run_and_a_calm_step_are_called_calm(tmp_path):
    found = explained(tmp_path / "calm")
    assert (found.step, found.cause, found.examples, found.command) == (None, "none", [], None)
    found = explained(tmp_path / "spiky", 30, spoiled=[1000])
    assert (found.step, found.cause, found.examples, found.spikes) == (30, "none", [], [63])


def test_the_step_that_stopped_a_run_is_explained(tmp_path):
    data = toys.points(1600)
    data["x"][500] = float("nan")
    trainer = troubled.trainer(
        tmp_path, data=glassrun.InputReader(data, batch_size=16, shuffle=False)
    )
    with pytest.raises(GlassrunError, match="not finite"):
        trainer.run()
    found = explain(trainer)
    assert (found.step, found.cause, found.examples) == (32, "data", [500])


def test_without_a_journal_a_step_can_still_be_explained(tmp_path):
    (trainer := troubled.trainer(tmp_path, spoiled=[1000])).run()
    (tmp_path / "journal.bin").write_bytes(b"")
    with pytest.raises(GlassrunError, match="lacks 90 steps.*give it as `step`"):
        explain(trainer)
    with pytest.warns(GlassrunWarning, match="cannot be verified"):
        assert explain(trainer, 63).examples == [1000]


def test_a_scripts_spike_is_explained_and_the_last_line_avoids_it(tmp_path, cli, monkeypatch):
    script, run_dir = tmp_path / "my train.py", tmp_path / "a; b"
    script.write_text(troubled.SCRIPT.format(tests=str(Path(toys.__file__).parent)))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", [str(script), "--run_dir", str(run_dir)])
    runpy.run_path(str(script), run_name="__main__")
    assert "Give the command that script" in cli("explain", "--run-dir", run_dir, status=1).stderr
    command = shlex.split(cli("explain", script, "--run_dir", run_dir).stdout.splitlines()[-1])
    cli(*command[1:])
    journal = read_journal(tmp_path / "a; b-fork")
    assert len(journal) == 90 and find_spikes(read_journal(run_dir)) and not find_spikes(journal)
    shown = cli("probe", "--step", 63, "0", "--", script, "--run_dir", run_dir)
    assert "matches the journal" in shown.stderr and "0: [16, 16]" in shown.stdout


def test_a_spike_that_no_longer_recurs_is_blamed_on_nothing(tmp_path):
    troubled.trainer(tmp_path, spoiled=[1000]).run()
    with pytest.raises(GlassrunError, match="step 63 does not recur.*other rows"):
        explain(troubled.trainer(tmp_path))


def test_a_spike_that_overflowed_in_float16_is_found(tmp_path):
    found = explained(tmp_path, spoiled=[1000], precision="float16", steps=66)
    assert not read_journal(tmp_path)["applied"][62]
    assert (found.step, found.cause, found.examples) == (63, "data", [1000])


@pytest.mark.parametrize("nonfinite", ["stop", "skip"])
def test_a_gradient_that_is_not_finite_is_explained_and_can_be_skipped(tmp_path, nonfinite):
    def loss(model, batch):
        return toys.loss(model, batch) + 1e-3 * (model[0].bias[0] * batch["x"]).abs().sqrt().mean()

    data = toys.points(1600)
    data["x"][500] = 0
    reader = glassrun.InputReader(data, batch_size=16, shuffle=False)
    trainer = troubled.trainer(
        tmp_path / "a", data=reader, loss=loss, nonfinite=nonfinite, steps=36
    )
    with pytest.raises(GlassrunError) if nonfinite == "stop" else pytest.warns(GlassrunWarning):
        trainer.run()
    found = explain(trainer)
    assert (found.step, found.cause, found.examples, found.notes) == (32, "data", [500], [])
    assert "the gradient was not finite" in found.summary
    (child := glassrun.debug.fork(trainer, tmp_path / "b", step=31, skip_steps=[32])).run()
    assert explain(child).cause == "none" and "skipped step 32" in str(explain(child, 32))
    assert "no update" in str(glassrun.debug.rewind(child, 32))


def test_a_leap_before_the_loss_has_come_down_belongs_to_the_first(tmp_path):
    losses = [0.1] * 50 + [3.0] * 14 + [0.1] * 4 + [20.0] + [0.1] * 40 + [5.0, 0.1]
    journal = entries_of([(n, loss, 1, 1, 1, 0, 1) for n, loss in enumerate(losses, 1)])
    assert [one.step for one in find_spikes(journal)] == [51, 69, 110]
    found = spikes_of(Store(tmp_path), journal)
    assert [one[:3] for one in found] == [(51, 69, 20), (110, 110, 5)]


def test_a_loss_that_cannot_take_one_row(tmp_path):
    def squeezing(model, batch):
        return torch.nn.functional.cross_entropy(model(batch["x"]).squeeze().mT.mT, batch["y"])

    def fixed(model, batch):
        return toys.loss(model, batch | {"y": batch["y"].view(16)})

    assert explained(tmp_path / "a", spoiled=[1000], loss=squeezing, steps=64).examples == [1000]
    with pytest.raises(GlassrunError, match="any number of rows"):
        explained(tmp_path / "b", 2, loss=fixed, steps=3)


def test_a_step_of_a_stream_without_a_state_can_be_skipped(tmp_path):
    data = {k: torch.as_tensor(v) for k, v in troubled.spoiled_points(spoiled=[1000]).items()}
    batches = [{k: v[n : n + 16] for k, v in data.items()} for n in range(0, 1600, 16)]
    found = explained(tmp_path, data=dict(enumerate(batches)).values(), steps=64)
    assert found.cause == "data" and "This fork avoids it" in str(found) and "skip" in found.command


@pytest.mark.parametrize("harmless", [0, 40])
def test_an_example_that_earlier_weights_get_right_by_chance_is_blamed(tmp_path, harmless):
    def contrary():
        """It begins with the wrong sign, under which the spoiled point's label is right."""
        model = torch.nn.Linear(1, 2, bias=False)
        model.weight.data = torch.tensor([[0.05], [-0.05]])
        return model

    x = torch.randn(1600, 1, generator=torch.Generator().manual_seed(0))
    y = (x[:, 0] > 0).long()
    x[200], y[200] = 500, 0
    x[5], y[5] = harmless, 1  # Only the earlier weights find this one odd.
    reader = glassrun.InputReader({"x": x, "y": y}, batch_size=16, shuffle=False)
    found = explained(tmp_path, model=contrary, data=reader, steps=40)
    assert (found.step, found.cause, found.examples) == (13, "data", [200])
    assert "those of step 12" in str(found) and "avoids it" in str(found)


def test_the_fork_after_a_raised_hparam_has_the_old_rate_under_its_schedule(tmp_path, cli):
    run, data = tmp_path / "run", tmp_path / "data"
    glassrun.datagen("digits", data)
    hparams = "optimizer=adam,learning_rate=0.005,schedule=linear,hidden_sizes=[32],ema=none"
    flags = "--problem=digits", "--model=mlp", "--data-dir", data, "--train-steps=120", "--no-check"
    cli("train", "--run-dir", run, *flags, "--hparams", hparams)
    high = tmp_path / "high"
    cli("fork", "--run-dir", run, "--output", high, "--step=80", "--hparams=learning_rate=5")
    found = explain(glassrun.Run(high))
    assert found.cause == "state" and "--hparams learning_rate=0.005" in found.command
    cli(*shlex.split(found.command)[1:])
    toys.assert_identical(toys.weights(tmp_path / "high-fork"), toys.weights(run))
