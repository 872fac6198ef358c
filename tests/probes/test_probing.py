import math
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from glassrun import GlassrunError, InputReader, ProbeSummaries, Trainer, every, probe
from glassrun._probes.probing import describe, run_probes, save_probes
from glassrun._probes.views import heat_map

X = np.random.default_rng(0).random((32, 3), np.float32)


class Recurrent(nn.Module):
    def __init__(self, fault=lambda x, time: x):
        super().__init__()
        self.cell = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.2))
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.fault = fault

    def forward(self, x):
        self.calls += 1
        for time in range(4):
            x = probe("state", self.fault(self.cell(x), time))
        return x * self.calls


def loss(model, batch):
    return model(batch["x"]).square().mean()


def train(run_dir, model=Recurrent, x=X, **options):
    reader = InputReader({"x": x}, batch_size=8, shuffle=False)
    return Trainer(model, loss, reader, run_dir=run_dir, steps=6, **options).run()


def test_the_hook_logs_statistics_histograms_and_heat_maps_and_changes_nothing(tmp_path):
    watched = train(tmp_path / "a", hooks={"probes": every(2, ProbeSummaries("state", "cell.1"))})
    weights = [run.load(Recurrent).state_dict() for run in (watched, train(tmp_path / "b"))]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    events = EventAccumulator(str(tmp_path / "a" / "train")).Reload()
    assert [event.step for event in events.Images("probes/state/heat_map")] == [2, 4, 6]
    assert events.Histograms("probes/state/histogram")[0].histogram_value.num == 4 * 8 * 3
    assert events.Scalars("probes/cell.1/std")[0].value == pytest.approx(1, abs=0.05)


def test_a_heat_map_shows_the_first_example_with_time_across():
    values = [torch.tensor([[1.0, 0], [9, 9]]), torch.tensor([[math.nan, -1], [9, 9]])]
    pixels = np.asarray(heat_map("x", values))
    cells = [[tuple(pixels[y, x]) for x in (50, 78)] for y in (33, 47)]
    assert cells == [[(8, 69, 148), (0, 200, 0)], [(255, 255, 255), (178, 24, 43)]]


def test_awkward_tensors_and_names_are_described_and_saved(tmp_path):
    def awkward(model, batch):
        for size in (1, 2):
            probe("../growing", torch.ones(1, size, dtype=torch.bfloat16))
        probe("file", torch.tensor(True))
        probe("File", torch.tensor([math.nan]))
        probe("empty", torch.zeros(0))
        model(batch)

    found = run_probes(nn.Sequential(nn.GRU(1, 1)), awkward, torch.zeros(2, 1, 1), "*")
    text = "\n".join(describe(name, values) for name, values in found.items())
    assert "../growing: 2 x [1, 1] ... [1, 2] bfloat16" in text
    assert "nonfinite 1" in text
    save_probes(found, tmp_path)
    saved = {path.stem: list(np.load(path)) for path in tmp_path.glob("*.npz")}
    assert saved["growing"] == ["../growing@0", "../growing@1"]
    assert saved.keys() == {"growing", "file", "File_", "empty", "0_0", "0_1"}


@pytest.mark.parametrize("microbatches", [1, 2])
def test_training_reports_the_first_nan_with_its_line_and_iteration(tmp_path, microbatches):
    def fault(x, time):
        return (x - 99).log() if time == 2 else x

    with pytest.raises(GlassrunError) as stop:
        train(tmp_path, lambda: Recurrent(fault), microbatches=microbatches)
    report = str(stop.value)
    assert "In the forward pass, log produced NaN." in report
    assert f"{__file__}:{fault.__code__.co_firstlineno + 1}" in report
    assert "(time = 2)" in report
    assert "update.py" not in report
    assert "examples [0, 1, 2, 3, 4, 5, 6, 7]" in report


def test_training_reports_a_gradient_that_is_not_finite(tmp_path):
    with pytest.raises(GlassrunError, match="backward pass, SqrtBackward0"):
        train(tmp_path, lambda: Recurrent(lambda x, time: x + (x * 0).sqrt()))


def test_training_blames_bad_data_and_saves_the_batch(tmp_path):
    x = X.copy()
    x[19, 1] = math.inf
    with pytest.raises(GlassrunError, match=r"(?s)Step 3.*data itself.*index \[3, 1\]") as stop:
        train(tmp_path, x=x)
    saved = load_file(re.search(r"saved in (.*\.safetensors)", str(stop.value))[1])
    assert any(np.array_equal(tensor, x[16:24]) for tensor in saved.values())
