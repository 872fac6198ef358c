import json
from pathlib import Path

import pytest

import glassrun
from glassrun._experiments.assembly import trainer_by_name

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPT = """
import sys, torch, glassrun
from torch import nn
print("arguments:", sys.argv[1:])
x = torch.randn(64, 4)
last = nn.Softmax(1) if "--with_softmax" in sys.argv else nn.Identity()
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4), last)
data = glassrun.InputReader({"x": x, "y": x.argmax(1)}, batch_size=16)
loss = glassrun.supervised(nn.CrossEntropyLoss())
try:
    run = glassrun.Trainer(model, loss, data, run_dir="run", steps=20, check=True).run()
except Exception:
    print("swallowed")
finally:
    print(run)
"""


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SCRIPT)


def test_a_script_is_checked_at_its_trainer_and_never_trains(cli):
    assert "No findings." in cli("check", "train.py").stdout and not Path("run").exists()


def test_the_script_gets_its_arguments_as_typed_and_an_error_fails_the_command(spawn):
    command = spawn(
        "-m", "glassrun", "check", "--json", "train.py", "--with_softmax", "--json", "-h"
    )
    printed, said = command.communicate()
    assert "arguments: ['--with_softmax', '--json', '-h']" in said and "swallowed" not in said
    assert command.returncode == 1
    (finding,) = json.loads(printed)["findings"]
    assert (finding["name"], finding["level"]) == ("loss-input", "error")


def test_a_finding_is_waived_by_name(cli):
    printed = cli("check", "--waive", "loss-input", "train.py", "--with_softmax").stdout
    assert "waived [loss-input]" in printed and "No findings." in printed


def test_what_cannot_be_checked_is_told_so(cli):
    Path("plain.py").write_text("raise SystemExit(0)")
    assert "without training" in cli("check", "plain.py", status=1).stderr
    assert "There is no script" in cli("check", "missing.py", status=1).stderr
    assert "Give either a training script" in cli("check", status=1).stderr
    assert "Unknown check" in cli("check", "--waive=nothing", "train.py", status=1).stderr


def test_the_command_line_checks_a_fresh_run_and_can_check_it_again(cli):
    cli("datagen", "--problem=digits", "--data-dir=data")
    train = "train", "--problem=digits", "--model=mlp", "--data-dir=data", "--train-steps=20"
    told = cli(*train, "--run-dir=run", "--hparams=learning_rate=1e-9").stderr
    assert "[low-rate]" in told and "Finished at step 20" in told
    assert "Checked" not in cli(*train, "--run-dir=other", "--no-check").stderr
    files = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert "[low-rate]" in cli("check", "--run-dir=run", status=1).stdout
    assert "No findings" in cli("check", "--run-dir=run", "--hparams=learning_rate=0.001").stdout
    assert glassrun.debug.check(glassrun.Run("run")).findings[0].name == "low-rate"
    assert files == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def test_the_examples_have_no_finding(cli):
    assert "No findings." in cli("check", EXAMPLES / "autoencoder.py").stdout


SMALL = "batch_size=256,train_steps=16"


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        ("digits", {"model": "linear"}),
        ("digits", {"model": "autoencoder"}),
        ("digits", {"hparams_set": "convnet_digits"}),
        ("linear", {"model": "mlp"}),
        ("copy", {"hparams_set": "dnc_copy", "hparams": "train_steps=4"}),
        ("algorithmic_copy", {"hparams_set": "transformer_tiny", "hparams": SMALL}),
        ("text", {"hparams_set": "attention_lm_quick", "hparams": f"{SMALL},max_length=32"}),
        ("text", {"model": "lstm_lm", "hparams": SMALL}),
    ],
)
@pytest.mark.slow
def test_the_shipped_recipes_have_no_finding(problem, options, cli):
    flags = {
        "copy": ["--train-examples=200", "--eval-examples=20", "--max-length=4"],
        "algorithmic_copy": ["--train-examples=500"],
        "text": ["--source", EXAMPLES.parent / "docs/training.md", "--vocab-size=400"],
    }
    cli("datagen", "--problem", problem, "--data-dir=data", *flags.get(problem, ()))
    report = glassrun.debug.check(
        trainer_by_name("run", problem=problem, data_dir="data", **options)
    )
    assert report.findings == [] and "row-leak" in report.passed
    assert ("future-leak" in report.passed) == (problem in ("text", "algorithmic_copy"))
