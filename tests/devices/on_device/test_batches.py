import numpy as np
import pytest
import torch
import toys
from torch.utils.data import DataLoader, TensorDataset

import glassrun
from glassrun import InputReader
from glassrun._torch.devices import pick_device
from glassrun._torch.nested import to_device


def batches_of(trainer):
    return [{name: one.cpu() for name, one in step.batch.items()} for step in trainer.iterate()]


@pytest.mark.parametrize("options", [{}, {"map": lambda example, rng: example, "workers": 1}])
def test_the_device_gets_the_batches_that_the_cpu_does(tmp_path, device, options):
    reader = InputReader(toys.points(), batch_size=16, **options)
    here, there = (toys.trainer(tmp_path / one, data=reader, device=one) for one in ("cpu", device))
    toys.assert_identical(batches_of(here), batches_of(there))


def test_a_device_without_streams_gets_them_too(tmp_path, pretend, device, monkeypatch):
    monkeypatch.delattr(pretend, "Stream")
    before = pretend.side_copies
    here, there = (toys.trainer(tmp_path / one, device=one) for one in ("cpu", device))
    toys.assert_identical(batches_of(here), batches_of(there))
    assert pretend.side_copies == before


def test_the_next_batch_is_copied_on_a_side_stream_before_its_step(tmp_path, pretend, device):
    before = pretend.side_copies
    toys.trainer(tmp_path, device=device, steps=3).run()
    assert pretend.side_copies - before == 2 * (3 + 1)


def test_a_batch_that_fails_to_load_costs_no_earlier_step(tmp_path, device):
    def failing(example, rng):
        if example["number"] == 8:
            raise OSError("a bad example")
        return example

    rows = toys.points() | {"number": np.arange(101)}
    reader = InputReader(rows, batch_size=4, map=failing, workers=0, shuffle=False)
    with pytest.raises(OSError, match="a bad example"):
        toys.trainer(tmp_path, data=reader, device=device).run()
    assert glassrun.Run(tmp_path).steps == [2]


def test_tensors_of_any_strides_arrive_whole(device):
    images = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    batch = {
        "expanded": torch.arange(3.0).expand(4, 3),
        "overlapping": torch.arange(9).unfold(0, 3, 1),
        "sliced": torch.arange(9)[::2],
        "images": images,
        "empty": torch.zeros(0, 3),
        "single": torch.tensor(2),
    }
    moved = to_device(batch, pick_device(device))
    assert {one.device.type for one in moved.values()} == {device}
    toys.assert_identical({name: one.cpu() for name, one in moved.items()}, batch)
    assert moved["images"].stride() == images.stride()


def test_float64_is_rounded_where_the_device_lacks_it(tmp_path, device):
    rows = toys.points() | {"weight": np.full(101, 0.1)}
    reader = InputReader(rows, batch_size=16)
    (batch,) = batches_of(toys.trainer(tmp_path, data=reader, device=device, steps=1))
    assert batch["weight"].dtype == (torch.float64 if device == "cuda" else torch.float32)
    assert batch["weight"].tolist() == pytest.approx([0.1] * 16)


def test_a_data_loaders_large_batches_add_no_wait(tmp_path, device, waits_in):
    rows = TensorDataset(torch.rand(64, 4), torch.randint(3, (64,)), torch.rand(64, 9999))

    def loss(model, batch):
        return toys.loss(model, {"x": batch[0], "y": batch[1]})

    trainer = toys.trainer(tmp_path, loss=loss, data=DataLoader(rows, 16), device=device)
    assert len(waits := waits_in(trainer, 6)) == 6, waits
