"""What only CUDA can show. tests/devices/on_device holds what the pretend device shares with it."""

import pytest
import torch
import toys
from torch import nn

import glassrun
from glassrun import InputReader
from glassrun._runs.saver import Saver
from glassrun._runs.tensor_files import read_tree
from glassrun._torch.distributed.processes import ALONE

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


def keep_busy(device):
    """Queue enough work for the host to run far ahead of the device."""
    matrix = torch.ones(4096, 4096, device=device)
    for _ in range(50):
        matrix @ matrix


@pytest.mark.parametrize("device", ["cuda:0", pytest.param("cuda:1", marks=needs_two)])
def test_a_save_holds_the_values_of_its_own_moment_on_a_busy_device(tmp_path, device):
    weight = torch.zeros(1 << 20, device=device)
    trees = {"model.safetensors": {"weight": weight}}
    with torch.cuda.device(0), Saver(ALONE, lambda: None, lambda folder: None) as saver:
        saver.prepare(trees)
        saver.wait()
        keep_busy(device)
        weight.fill_(1)
        saver.save(tmp_path / "00000001", {"step": 1}, trees, {})
        weight.fill_(2)
        saver.finish()
    assert read_tree(tmp_path / "00000001/model.safetensors")["weight"].unique().tolist() == [1]


def test_batches_stay_intact_while_the_host_runs_ahead(tmp_path):
    sums = []

    def loss(model, batch):
        keep_busy("cuda")
        sums.append(batch["wide"].sum())
        return toys.loss(model, batch)

    rows = toys.points(96) | {"wide": torch.arange(96)[:, None].repeat(1, 1 << 16)}
    reader = InputReader(rows, batch_size=16, shuffle=False)
    toys.trainer(tmp_path, loss=loss, data=reader, device="cuda", nonfinite="ignore", steps=6).run()
    assert list(map(int, sums)) == [int(part.sum()) for part in rows["wide"].split(16)]


@needs_two
def test_a_run_on_the_second_device_makes_it_the_current_one_meanwhile(tmp_path):
    for step in toys.trainer(tmp_path, device="cuda:1", steps=2).iterate():
        assert step.batch["x"].device == torch.ones(1, device="cuda").device
    assert torch.cuda.current_device() == 0


def test_tf32_changes_the_products_slightly(tmp_path):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a device with TF32")

    def wide():
        return nn.Sequential(nn.Linear(4, 512), nn.Linear(512, 512), nn.Linear(512, 3))

    for precision in ("float32", "tf32"):
        options = {"device": "cuda", "deterministic": True, "optimizer": toys.sgd, "steps": 1}
        toys.trainer(tmp_path / precision, wide, precision=precision, **options).run()
    exact, rounded = (toys.weights(tmp_path / one)["1.weight"] for one in ("float32", "tf32"))
    assert 0 < (exact - rounded).abs().max() < 1e-3


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 3, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.lstm(x[..., None])[0][:, -1]


@pytest.mark.parametrize(
    "options",
    [{"model": Stacked}, {"model": toys.noisy_net, "compile": True}],
    ids=["lstm", "compiled"],
)
def test_dropout_with_a_generator_of_its_own_resumes_exactly(tmp_path, options):
    for name, attempts in (("whole", [9]), ("resumed", [5, 9])):
        for steps in attempts:
            toys.trainer(
                tmp_path / name, device="cuda", deterministic=True, steps=steps, **options
            ).run()
    toys.assert_identical(toys.weights(tmp_path / "whole"), toys.weights(tmp_path / "resumed"))


@needs_two
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_processes_under_nccl_learn_what_one_does(tmp_path, spawn, cli, parallel):
    cli("datagen", "--problem=linear", "--data-dir", tmp_path)
    train = ["train", "--problem=linear", "--model=mlp", "--data-dir", tmp_path, "--device=cuda"]
    train += ["--hparams=optimizer=sgd,dropout=0,precision=float32", "--train-steps=10"]
    cli(*train, "--run-dir", tmp_path / "one")
    flags = ["--run-dir", tmp_path / "two", "--processes=2", "--parallel", parallel]
    both = spawn("-m", "glassrun", *train, *flags)
    _, errors = both.communicate(timeout=90)
    assert both.returncode == 0, errors
    one, two = (glassrun.Run(tmp_path / name).load().state_dict() for name in ("one", "two"))
    torch.testing.assert_close(one, two)
