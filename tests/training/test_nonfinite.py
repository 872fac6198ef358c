import pytest
import torch
import toys

import glassrun
from glassrun import GlassrunWarning, InputReader, Run
from glassrun.summary import read_scalars


def spoiled_at(example):
    data = toys.points()
    data["x"][example, 0] = torch.inf
    return InputReader(data, batch_size=16, shuffle=False)


def test_a_nonfinite_step_is_neither_applied_nor_saved(tmp_path):
    model = toys.noisy_net()
    with pytest.raises(glassrun.NonFiniteError, match=r"(?s)Step 3 .*data itself.*40, 41"):
        toys.trainer(tmp_path, model, data=spoiled_at(40)).run()
    assert Run(tmp_path).steps == [2]
    toys.assert_identical(toys.weights(tmp_path), dict(model.state_dict()))
    assert model[1].running_mean.isfinite().all()
    assert (tmp_path / "nonfinite/00000003.safetensors").is_file()
    with pytest.warns(GlassrunWarning, match="stopped after step 2"):
        Run(tmp_path).load(model)


def test_weights_that_an_update_spoiled_do_not_replace_a_good_checkpoint(tmp_path):
    toys.trainer(tmp_path, steps=2, optimizer=toys.sgd).run()
    with pytest.raises(glassrun.NonFiniteError, match="not finite before the step"):
        toys.trainer(tmp_path, optimizer=toys.sgd, schedule=lambda _: torch.inf, keep=1).run()
    assert Run(tmp_path).steps == [2]


@pytest.mark.parametrize("clip_norm", [None, 1.0])
def test_nonfinite_steps_can_be_skipped_and_are_counted(tmp_path, clip_norm):
    options = {"nonfinite": "skip", "save_every": 1, "keep": None, "clip_norm": clip_norm}
    with pytest.warns(GlassrunWarning, match="not finite"):
        toys.trainer(tmp_path, toys.noisy_net, data=spoiled_at(40), **options).run()
    toys.assert_identical(toys.weights(tmp_path, 2), toys.weights(tmp_path, 3))
    assert read_scalars(tmp_path)["train"]["skipped_steps"].values[-1] == 2


def test_nonfinite_steps_can_be_ignored(tmp_path):
    toys.trainer(tmp_path, toys.noisy_net, data=spoiled_at(40), nonfinite="ignore").run()
    assert toys.weights(tmp_path)["0.weight"].isnan().any()
