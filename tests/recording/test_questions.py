"""The commands that question a recording, on real scripts in real processes."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
from recording.projects import contents, copy_scripts, python, record, weights_in
from recording.scripts.pictures import SPOILT

from glassrun._core.journal import read_journal

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "script",
    [
        "plain.py",
        *(pytest.param(f"with_{k}.py", marks=slow) for k in ("lightning", "transformers")),
    ],
)
def test_each_style_is_unchanged_replayed_and_explained_and_its_folder_is_left_alone(
    script, scripts, tmp_path, answer
):
    with ThreadPoolExecutor() as pool:
        bare = pool.submit(python, copy_scripts(tmp_path / "bare"), script)
        done = record(scripts, "run", script)
    assert weights_in(done) == weights_in(bare.result())
    assert done.stderr.endswith(f"Next: glassrun explain --run-dir run {script}\n")
    assert "error" not in done.stderr and "warning" not in done.stderr
    before, journal = contents(scripts), read_journal(scripts / "run")

    words = "rewind", "--run-dir", "run", "--step", 118, "--steps", 5, "--pdb", "--json", script
    done = python(scripts, "-m", "glassrun", *words, input="c\n")
    assert re.search(r"^> .*\)(main|training_step)\(\)$", done.stderr, re.M)
    found = json.loads(done.stdout)
    assert found["exact"] and found["start"] > 1
    assert found["losses"] == pytest.approx(journal["loss"][117:122])
    assert [len(one) for one in found["examples"]] == [16] * 5

    found = answer("explain", "--run-dir", "run", script)
    assert found["cause"] == "data" and found["examples"]
    batch = answer("rewind", "--run-dir", "run", "--step", found["step"])["examples"][0]
    assert set(found["examples"]) == set(SPOILT) & set(batch)
    assert not any("does not reproduce" in note for note in found["notes"])

    assert set(answer("suspects", "--run-dir", "run", script)["examples"][:2]) == set(SPOILT)

    found = answer("why", "--run-dir", "run", "--example", 3, "--steps", 50, script)
    assert (found["method"], found["steps"], found["notes"][1:]) == (
        "differentiated",
        [111, 160],
        [],
    )
    assert found["loss_without"] < found["loss"]
    assert contents(scripts) == before


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = copy_scripts(tmp_path_factory.mktemp("recorded") / "project")
    with ThreadPoolExecutor(2) as pool:
        names = ("usual", "nan", "data", "rate", "tanh", "weights")
        list(pool.map(lambda name: record(folder, name, "troubled.py", name), names))
    return folder


@pytest.fixture
def runs(recorded, monkeypatch):
    monkeypatch.chdir(recorded)
    return recorded


def line_of(remark, folder):
    lines = (folder / "troubled.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if remark in line)


def test_a_print_that_was_added_since_runs_in_the_asked_steps_alone(runs, tmp_path):
    later = copy_scripts(tmp_path / "later")
    text = (later / "troubled.py").read_text()
    (later / "troubled.py").write_text(
        text.replace("    optimizer.step()\n", "    optimizer.step()\n    print('at', step)\n")
    )
    words = "rewind", "--run-dir", runs / "usual", "--step", 70, "--steps", 2, "troubled.py"
    lines = python(later, "-m", "glassrun", *words).stdout.splitlines()
    assert lines[:2] == ["at 70", "at 71"] and lines[2].startswith("Step 70: loss")
    assert lines[-1].startswith("The replay is exact")


@pytest.mark.parametrize("step", [1, 70])
def test_the_debugger_stops_in_the_users_frame_as_the_step_begins(runs, step):
    words = "rewind", "--run-dir", "usual", "--step", step, "--pdb", "troubled.py"
    typed = "p 'turn', step, bool((x == points.x[8 * step - 8 : 8 * step]).all())\nc\n"
    shown = python(runs, "-m", "glassrun", *words, input=typed).stdout
    assert f"troubled.py({line_of('A step begins above', runs) - 2})<module>()" in shown
    assert f"('turn', {step}, True)" in shown and "The replay is exact" in shown


def test_a_snapshot_serves_a_loop_that_takes_its_batches_from_generators(scripts, answer):
    record(scripts, "run", "cycling.py")
    found = answer("rewind", "--run-dir", "run", "--step", 35, "--steps", 5, "cycling.py")
    assert found["exact"] and found["start"] == 25


def test_a_replay_of_changed_code_is_not_called_exact(runs, answer):
    found = answer("rewind", "--run-dir", "usual", "--step", 35, "troubled.py", "rate")
    assert found["exact"] is False and "does not reproduce the run" in found["notes"][0]


def test_the_first_nan_is_traced_to_its_line_and_its_example(runs, answer):
    found = answer("explain", "--run-dir", "nan", "troubled.py", "nan")
    assert (found["step"], found["cause"], found["examples"]) == (76, "data", [600])
    assert f"troubled.py:{line_of('NaN arises here', runs)}" in " ".join(found["evidence"])


@pytest.mark.parametrize(
    ("other", "step", "cause"),
    [
        ("data", 41, "the data differs: the same examples have other values"),
        ("weights", 1, "the initial weights differ"),
        ("rate", 30, "the learning rate is 0.01 against 0.02"),
        ("tanh", 1, "the arithmetic differs"),
        ("usual", None, "No difference"),
    ],
)
def test_two_recordings_are_compared_without_their_scripts(runs, answer, other, step, cause):
    found = answer("diff", "usual", other)
    assert found["step"] == step and cause in found["where"]


def test_with_both_scripts_the_module_is_named(runs, cli):
    advice = cli("diff", "usual", "tanh").stdout.splitlines()[-1]
    assert "the output of bend differs" in cli(*shlex.split(advice)[1:]).stdout


TERSE = """
import torch, pictures
from torch.utils.data import DataLoader, Subset
data, model = Subset(pictures.Points(spoilt=[77]), range(50, 640)), pictures.network()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
def step(batch):
    loss = torch.nn.functional.cross_entropy(model(batch["x"] + torch.rand(1)), batch["labels"])
    optimizer.zero_grad(); loss.backward(); optimizer.step()
for batch in DataLoader(data, 8): step(batch)
"""


def test_a_loop_on_one_line_has_suspects_with_their_rows_before_the_split(scripts, cli):
    (scripts / "terse.py").write_text(TERSE)
    record(scripts, "run", "terse.py")
    lines = cli("suspects", "--run-dir", "run", "terse.py").stdout.splitlines()
    assert lines[2].startswith("Example 27:") and "before its split, row 77" in lines[3]


AUGMENTING = """
import copy, sys
import torch
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
x = torch.randn(300, 4)
y = (x[:, 0] > 0).long()
x[[5, 50, 150]], y[[5, 50, 150]] = x[207].clone(), 1 - y[207]
train, val = (DataLoader(TensorDataset(x[k], y[k]), 50) for k in (slice(200), slice(200, None)))
model = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
optimizer = torch.optim.Adam(model.parameters(), 0.03)
for epoch in range(15):
    for inputs, labels in train:
        if model.training or "always" in sys.argv: inputs = inputs + 0.05 * torch.randn_like(inputs)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    if epoch == 12: best = copy.deepcopy(model.state_dict())
model.load_state_dict(best)
print(torch.nn.functional.cross_entropy(model(x[207:208]), y[207:208]).item())
print((model(x[200:]).argmax(1) == y[200:]).float().mean().item())
"""


def test_held_out_examples_are_scored_as_the_script_does_or_not_at_all(scripts, answer, cli):
    (scripts / "a.py").write_text(AUGMENTING)
    loss, accuracy = map(float, record(scripts, "run", "a.py").stdout.split())
    found = answer("why", "--run-dir", "run", "--example", 7, "--top", 3, "a.py")
    assert sorted(found["examples"]) == [5, 50, 150] and (found["notes"], found["steps"]) == (
        [],
        [1, 52],
    )
    assert found["loss"] == pytest.approx(loss, 1e-5) and found["loss_without"] < loss / 10
    assert answer("eval", "--run-dir", "run", "a.py")["accuracy"] == pytest.approx(accuracy)
    refusal = cli("eval", "--run-dir", "run", "a.py", "always", status=1).stderr
    assert "under `if model.training:`" in refusal


def test_a_probe_has_the_steps_own_batch(runs, cli):
    shown = cli("probe", "--run-dir", "usual", "--step", 70, "bend", "--", "troubled.py").stdout
    assert "bend" in shown and "[8, 32]" in shown


def test_a_report_has_the_spike_and_the_suspects(runs, cli, tmp_path):
    cli("report", "--run-dir", "usual", "--output", page := tmp_path / "a.html", "troubled.py")
    text = page.read_text()
    assert all(f"Example {number}<" in text for number in (5, 50, 500))
    assert text.count("Left out") == text.count("has no held-out data") == 1


def test_a_run_directory_alone_starts_no_script_and_gives_the_command(runs, cli, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    for words in (["explain"], ["rewind", "--step", 3]):
        last = cli(*words, "--run-dir", "nan").stdout.splitlines()[-1]
        assert last.startswith(f"  glassrun {words[0]} ") and last.endswith(" troubled.py nan")
    assert "troubled.py nan" in cli("suspects", "--run-dir", "nan", status=1).stderr


@pytest.mark.parametrize(
    "words",
    [
        ["fork", "--step", 3, "--output", "other"],
        ["fork", "--step", 3, "--output", "other", "troubled.py"],
        ["eval"],
        ["serve"],
        ["export", "--output", "other.pt2"],
        ["predict", "--input", "troubled.py"],
        ["train"],
        ["check"],
    ],
)
def test_a_command_that_cannot_serve_a_recording_says_why(runs, cli, words):
    before = contents(runs)
    assert "recording" in cli(words[0], "--run-dir", "usual", *words[1:], status=1).stderr
    assert contents(runs) == before
