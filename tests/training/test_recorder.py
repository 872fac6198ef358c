import json
import sys
import time

import numpy as np
import pytest
import torch
import toys
import troubled

import glassrun
from glassrun._core.journal import read_journal
from glassrun._runs.differences import differences
from glassrun._runs.history import History
from glassrun._runs.retention import Earlier


def test_the_journal_holds_every_step_in_32_bytes(tmp_path):
    trainer = toys.trainer(tmp_path, steps=23, schedule=glassrun.Schedule("linear"))
    seen = [(s.metrics["loss"], s.gradient_norm, s.rates[0]) for s in trainer.iterate()]
    journal = read_journal(tmp_path)
    recorded = np.stack([journal[name] for name in ("loss", "gradient_norm", "rate")], 1)
    assert (recorded == np.float32(seen)).all() and journal["applied"].all()
    assert (tmp_path / "journal.bin").stat().st_size <= 32 * 23


def test_the_journal_has_the_true_gradient_norm(tmp_path):
    norms = []
    for step in toys.trainer(tmp_path, steps=3).iterate():
        norms.append(torch.cat([w.grad.flatten() for w in step.model.parameters()]).norm().item())
    assert read_journal(tmp_path)["gradient_norm"] == pytest.approx(norms)


def test_a_skipped_step_is_marked(tmp_path):
    def loss(model, batch):
        return toys.loss(model, batch) * (np.nan if glassrun.step_number() == 4 else 1)

    with pytest.warns(glassrun.GlassrunWarning, match="not finite"):
        toys.trainer(tmp_path, loss=loss, steps=5, nonfinite="skip").run()
    assert read_journal(tmp_path)["applied"].tolist() == [1, 1, 1, 0, 1]


def test_the_journal_survives_a_kill_and_a_resume(tmp_path, spawn):
    program = "import toys, sys; toys.trainer(sys.argv[1], steps=None, save_every=70).run()"
    process = spawn("-c", program, tmp_path / "killed", cwd=toys.__file__.removesuffix("toys.py"))
    while len(read_journal(tmp_path / "killed")) < 200:
        assert process.poll() is None
        time.sleep(0.02)
    process.kill()
    process.wait()
    steps = len(read_journal(tmp_path / "killed")) + 80
    for name in ("killed", "whole"):
        toys.trainer(tmp_path / name, steps=steps).run()
    assert len(read_journal(tmp_path / "killed")) == steps
    assert (read_journal(tmp_path / "killed") == read_journal(tmp_path / "whole")).all()


def test_a_cut_journal_does_not_stop_a_resume_or_shift_later_steps(tmp_path):
    toys.trainer(tmp_path, steps=10).run()
    (path := tmp_path / "journal.bin").write_bytes(path.read_bytes()[:90])
    toys.trainer(tmp_path, steps=12).run()
    assert read_journal(tmp_path)["step"].tolist() == [1, 2, 3, *[0] * 7, 11, 12]


def test_a_restart_forgets_the_past(tmp_path):
    toys.trainer(tmp_path, steps=20, save_every=2).run()
    toys.trainer(tmp_path, steps=22).run()
    toys.trainer(tmp_path, steps=3, resume="restart").run()
    assert (len(read_journal(tmp_path)), Earlier(tmp_path).steps()) == (3, [0])
    assert [one.after for one in History.read(tmp_path).attempts] == [0]


def test_earlier_checkpoints_thin_with_age_and_one_stays_before_a_spike(tmp_path):
    run = troubled.trainer(tmp_path / "spiky", spoiled=[700], save_every=2, keep=2).run()
    troubled.trainer(tmp_path / "calm", save_every=2, keep=2).run()
    calm = Earlier(tmp_path / "calm").steps()
    assert run.steps == [88, 90]
    assert len(calm) == 7 and calm[0] == 0 and calm[1] - calm[0] > 2 * (calm[-1] - calm[-2])
    spiky = Earlier(run.path).steps()
    assert len(spiky) == 8 and any(44 - 26 <= step < 44 - 16 for step in spiky)


@pytest.mark.parametrize("most", [0, 40_000])
def test_earlier_checkpoints_keep_within_their_cap(tmp_path, most):
    toys.trainer(tmp_path, steps=20, save_every=2, earlier_gb=most / 1e9).run()
    size = sum(path.stat().st_size for path in tmp_path.glob("earlier/*/*"))
    assert most / 2 <= size <= most


def test_what_defines_a_run_is_recorded_and_no_secret_is(tmp_path, monkeypatch, cli):
    (script := tmp_path / "train.py").write_text("# a")
    monkeypatch.setattr(sys, "argv", [str(script), "--api-key", "hush", "--token=hush", "-n", "3"])
    monkeypatch.setenv("SOME_SETTING", "hush")

    def net(activation, rate):
        return torch.nn.Sequential(torch.nn.Linear(4, 3), activation, torch.nn.Dropout(rate))

    run = toys.trainer(tmp_path / "a", net(torch.nn.ReLU(), 0.1)).run()
    script.write_text("# b")
    toys.trainer(tmp_path / "b", net(torch.nn.Tanh(), 0.3), schedule=glassrun.Schedule()).run()
    command = " ".join(run.config["definition"]["command"][1:])
    assert command == "--api-key ***redacted*** --token=***redacted*** -n 3"
    assert "hush" not in json.dumps(run.config) + (run.path / "history.json").read_text()
    lines = cli("compare", tmp_path / "a", tmp_path / "b").stdout.splitlines()
    table = {line.split()[0]: line.split()[1:] for line in lines if line}
    assert (table["model.1.class"], table["model.2.p"]) == (["ReLU", "Tanh"], ["0.1", "0.3"])
    assert table["schedule.decay"] == ["-", "constant"] and "code.script" in table


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_journal_does_not_wait_for_the_device(tmp_path, monkeypatch):
    monkeypatch.setattr("glassrun._core.journal_writer._SECONDS_BETWEEN_WRITES", 0)
    monkeypatch.setattr("glassrun._util.progress.Progress.show", lambda *a, **k: None)
    steps = toys.trainer(
        tmp_path, steps=30, device="cuda", nonfinite="ignore", log_every=99
    ).iterate()
    seen = [next(steps), next(steps)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        seen += [next(steps) for _ in range(20)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
        steps.close()
    assert (read_journal(tmp_path)["loss"] == np.float32([s.metrics["loss"] for s in seen])).all()


def test_row_digests_differ_only_where_they_cover_as_many_rows():
    assert differences({"rows": "9:aa"}, {"rows": "7:bb"}) == {}
    assert differences({"rows": "9:aa"}, {"rows": "9:bb"}) == {"rows": ["9:aa", "9:bb"]}
