import re
from pathlib import Path

import pytest
import toys
import troubled
from torch import nn

import glassrun
from glassrun._runs.differences import differences
from glassrun.debug import diff


def compared(folder, **changes):
    first, second = (
        troubled.trainer(folder / "a", steps=12),
        troubled.trainer(folder / "b", steps=12, **changes),
    )
    first.run(), second.run()
    return diff(first, second)


def nudge(step):
    if step.number == 5:
        weight = step.model[2].weight.data
        weight[0, 0] *= 1 + 2e-6  # Any less, and later updates may round it away.


def other_activation():
    return nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 3))


def doubled_later(model, batch):
    return toys.loss(model, batch) * (1 + (glassrun.step_number() >= 9))


def twice(model, batch):
    return toys.loss(model, batch) + toys.loss(model, batch)


def test_equal_runs_have_no_step(tmp_path):
    found = compared(tmp_path, save_every=5)
    assert found.step is None and "No difference" in str(found)


@pytest.mark.parametrize(
    ("changes", "step", "where"),
    [
        ({"spoiled": [100]}, 7, "the batch's x differs in 4 of 64 values.*the examples \\[100\\]"),
        ({"seed": 1}, 1, "the weight 0.weight, as it enters"),
        ({"model": other_activation}, 1, "the output of 1 differs"),
        ({"loss": doubled_later}, 9, "the gradient of 2.bias.*yet the loss"),
        ({"loss": twice}, 1, "the number of calls of 0 is 1 against 2"),
        ({"burst": [4]}, 4, "after the update.*rate is 0.02 against 3"),
        ({"hooks": {"nudge": nudge}}, 5, "2.weight, after the update, differs in 1 of 48"),
        ({"data": glassrun.InputReader(toys.points(), batch_size=16)}, 1, "other examples"),
    ],
)
def test_the_first_difference_is_named(tmp_path, changes, step, where):
    found = compared(tmp_path, **changes)
    assert found.step == step and re.search(where, found.where), found


def test_missing_values_are_no_difference_and_a_further_feature_is(tmp_path):
    def loss(model, batch):
        return toys.loss(model, batch | {"x": batch["x"].nan_to_num() * batch.get("scale", 1)})

    def trained(name, data):
        reader = glassrun.InputReader(data, batch_size=16, shuffle=False)
        (trainer := toys.trainer(tmp_path / name, loss=loss, data=reader, steps=1)).run()
        return trainer

    data = toys.points(16)
    data["x"][:, 0] = float("nan")
    first, edited = trained("a", data), data["x"].copy()
    edited[5, 1] = 99
    where = diff(first, trained("b", data | {"x": edited})).where
    assert where.endswith("in the examples [5]") and "nan" not in where
    where = diff(first, trained("c", data | {"scale": edited[:, 1:2]})).where
    assert where == "the batch's scale is only in the second run"


def test_the_command_takes_scripts_and_does_what_it_can_with_directories(tmp_path, cli):
    (script := tmp_path / "train.py").write_text(
        troubled.SCRIPT.format(tests=str(Path(toys.__file__).parent))
    )
    for name, rate in (("a", 0.02), ("b", 0.03)):
        troubled.trainer(
            tmp_path / name, spoiled=[1000], optimizer=troubled.adam(rate), steps=4
        ).run()
    shown = cli("diff", tmp_path / "a", tmp_path / "b").stdout
    assert "part at step 1" in shown and "optimizer.0.0.lr: 0.02 against 0.03" in shown
    sides = f"{script} --run_dir {tmp_path}/a", f"{script} --run_dir {tmp_path}/b --peak_rate 0.03"
    assert "0.weight, after the update" in cli("diff", *sides).stdout


@pytest.mark.parametrize(
    ("edit", "where"),
    [({"skip_steps": [3]}, "second run skipped"), ({"skip_examples": [40]}, "first run has [40]")],
)
def test_what_a_fork_left_out_is_named(tmp_path, edit, where):
    (parent := troubled.trainer(tmp_path / "a", steps=4)).run()
    (child := glassrun.debug.fork(parent, tmp_path / "b", step=1, **edit)).run()
    found = diff(parent, child)
    assert found.step == 3 and where in found.where


def test_digests_of_more_and_of_fewer_rows_are_no_difference():
    assert not differences({"rows": "920:ab"}, {"rows": "835:cd"})
    assert differences({"rows": "920:ab"}, {"rows": "920:cd"})
