import json

import numpy as np
import pytest
import torch
from PIL import Image

from glassrun import Run, capture
from glassrun._cli.main import main
from glassrun.summary import read_scalars


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A DNC that has learnt to copy up to two vectors."""
    folder = tmp_path_factory.mktemp("dnc")
    data = ["--problem", "copy", "--data-dir", str(folder / "data")]
    sizes = ["--max-length", "2", "--train-examples", "1000", "--eval-examples", "40"]
    settings = ["--hparams-set", "dnc_copy", "--hparams", "slots=3,eval_batch_size=16"]
    watching = ["--train-steps", "200", "--eval-every", "100", "--probe", "*_gate", "--no-check"]
    for arguments in (["datagen", *sizes], ["train", "--run-dir", folder, *settings, *watching]):
        with pytest.raises(SystemExit, match="^0$"):
            main([*map(str, arguments), *data])
    return folder


def test_the_dnc_learns_to_copy(cli, run):
    results = json.loads(cli("eval", "--run-dir", run, "--json").stdout)
    assert results["exact_match"] >= 0.9
    assert results["bit_errors"] <= 0.2


def test_train_sends_probes_to_tensorboard(run):
    assert list(read_scalars(run)["train"]["probes/write_gate/mean"].steps) == [1, 100, 200]


@pytest.mark.parametrize("problem", ["copy_series", "repeat_copy", "associative_recall"])
def test_each_other_problem_trains_with_its_own_set(cli, tmp_path, problem):
    data = ["--problem", problem, "--data-dir", tmp_path / "data"]
    short = {"copy_series": "--copies=2", "repeat_copy": "--max-repeats=1"}.get(
        problem, "--item-length=1"
    )
    sizes = ["--train-examples=16", "--eval-examples=4", "--min-length=2", "--max-length=2", short]
    cli("datagen", *data, *sizes)
    settings = ["--hparams-set", f"dnc_{problem}", "--hparams", "compile_cell=false,train_steps=2"]
    said = cli("train", *data, *settings, "--no-check", "--run-dir", tmp_path / "run")
    assert "exact_match" in said.stderr


def test_with_no_pattern_it_lists_what_can_be_probed(cli, run):
    listed = dict(
        line.split(None, 1) for line in cli("probe", "--run-dir", run).stdout.splitlines()
    )
    assert listed["memory"] == "5 x [1, 3, 16]"
    assert listed["output"] == "[1, 5, 5]"


def test_it_prints_and_saves_the_values_of_the_chosen_example(cli, run, tmp_path):
    model, records = Run(run).load(), Run(run).records()
    with capture(model, "usage") as seen:
        model(torch.from_numpy(records.batch(list(range(16, 32)))["inputs"][4:5]))
    arguments = ["probe", "--run-dir", run, "usage", "--example", 20]
    printed = cli(*arguments, "--time", 2).stdout
    assert printed.startswith("usage: [1, 3] float32\nmin ")
    assert " ".join(f"{value:6.3f}" for value in seen["usage"][2][0]) in printed
    cli(*arguments, "--output", tmp_path)
    np.testing.assert_allclose(np.load(tmp_path / "usage.npz")["usage"], seen.stack("usage"), 1e-5)
    assert Image.open(tmp_path / "usage.png").width > 100


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["memroy"], "Did you mean 'memory'"),
        (["memory", "--time", 5], "only the times 0 to 4"),
        (["memory", "--example", 40], "must be below 40"),
        (["--output", "somewhere"], "need a pattern"),
    ],
)
def test_mistakes_are_explained(cli, run, arguments, message):
    assert message in cli("probe", "--run-dir", run, *arguments, status=1).stderr
