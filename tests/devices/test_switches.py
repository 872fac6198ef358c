"""PyTorch keeps its switches for CUDA in every build, so these run anywhere."""

import copy
import json
import pickle

import pytest
import torch
import toys
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import glassrun
from glassrun import GlassrunError
from glassrun._torch.kernels import recurrent_layers_outside_autocast


def switches():
    return {
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
        "tf32": torch.backends.cuda.matmul.fp32_precision == "tf32",
    }


def watched(seen):
    """A loss that notes the switches in its forward and its backward pass."""

    def loss(model, batch):
        seen.append(switches())
        value = toys.loss(model, batch)
        if value.requires_grad:
            value.register_hook(lambda _: seen.append(switches()))
        return value

    return loss


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"deterministic": True}, "deterministic"),
        ({"cudnn_benchmark": True}, "cudnn_benchmark"),
        ({"precision": "tf32"}, "tf32"),
    ],
)
def test_a_switch_holds_in_both_passes_is_recorded_and_is_put_back(tmp_path, options, name):
    before, seen = switches(), []
    run = toys.trainer(tmp_path / "on", loss=watched(seen), device="cpu", steps=2, **options).run()
    assert not before[name]
    assert seen == [before | {name: True}] * 4
    assert switches() == before
    assert options.items() <= run.config["trainer"].items()
    toys.trainer(tmp_path / "off", device="cpu", steps=2).run()
    toys.assert_identical(toys.weights(tmp_path / "on"), toys.weights(tmp_path / "off"))


def test_the_programs_own_switches_come_back_after_an_error(tmp_path, monkeypatch):
    def failing(model, batch):
        assert switches() == {"deterministic": True, "cudnn_benchmark": False, "tf32": True}
        assert torch.backends.cuda.matmul.allow_tf32  # The compiler reads this older name.
        raise ZeroDivisionError

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    before = switches()
    with pytest.raises(ZeroDivisionError):
        toys.trainer(tmp_path, loss=failing, deterministic=True, precision="tf32").run()
    assert switches() == before
    assert not torch.backends.cuda.matmul.allow_tf32


def test_a_switch_that_is_not_asked_for_stays_as_the_program_set_it(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    toys.trainer(tmp_path, loss=watched(seen := []), steps=1).run()
    assert [one["cudnn_benchmark"] for one in seen] == [True, True]


def test_an_evaluator_keeps_its_own_precision_within_a_run(tmp_path):
    seen = []
    hooks = {
        name: toys.evaluator(8, loss=watched(seen), precision=name) for name in ("float32", "tf32")
    }
    toys.trainer(tmp_path, hooks=hooks, precision="tf32", steps=1).run()
    assert [one["tf32"] for one in seen] == [False, True]


def test_the_flags_are_kept_for_a_resume_and_cannot_both_be_on(tmp_path, cli):
    cli("datagen", "--problem=linear", "--data-dir", tmp_path)
    train = ["train", "--run-dir", tmp_path / "run", "--eval-every=0"]
    names = ["--problem=linear", "--model=linear", "--data-dir", tmp_path]
    cli(*train, *names, "--train-steps=1", "--deterministic")
    refusal = cli(*train, "--train-steps=2", "--cudnn-benchmark", status=1).stderr
    assert "--cudnn-benchmark picks kernels by timing" in refusal
    changed = cli(*train, "--train-steps=2", "--cudnn-benchmark", "--no-deterministic").stderr
    assert "Changed trainer.deterministic: True -> False" in changed
    assert json.loads((tmp_path / "run/run.json").read_text())["trainer"]["cudnn_benchmark"]
    with pytest.raises(GlassrunError, match="cannot go with `deterministic`"):
        glassrun.train(run_dir=tmp_path / "run", deterministic=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_recurrent_layer_leaves_autocast_and_the_next_layer_does_not(compiled):
    layer, head = nn.GRU(2, 2), nn.Linear(2, 2)

    def types(steps):
        outputs, _ = layer(pack_sequence([steps]), hx=steps[None, :1])
        return outputs.data.dtype, head(outputs.data).dtype

    run = torch.compile(types, backend="eager") if compiled else types
    with recurrent_layers_outside_autocast(layer), torch.autocast("cpu", torch.bfloat16):
        assert run(torch.ones(3, 2, dtype=torch.bfloat16)) == (torch.float32, torch.bfloat16)


def test_a_recurrent_layer_that_is_copied_meanwhile_has_its_own_weights():
    layer, steps = nn.LSTM(2, 2), torch.ones(3, 2)
    with recurrent_layers_outside_autocast(layer):
        copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    before = layer(steps)[0]
    nn.init.zeros_(layer.weight_ih_l0)
    assert all(torch.equal(one(steps)[0], before) for one in copies)
