"""The other tests mean something only if the pretend device notices each fault."""

import copy

import pytest
import torch
from torch import nn


def test_it_refuses_mixed_devices_and_float64(pretend, device):
    ones = torch.ones(3, device=device)
    assert (ones * torch.tensor(2.0)).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(3)
    with pytest.raises(TypeError, match="float64"):
        ones.double()


@pytest.mark.parametrize(
    ("action", "waits"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: x.cpu(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: torch.ones(3).to(x.device), 1),
        (lambda x: torch.ones(99_999).to(x.device, non_blocking=True), 1),
        (lambda x: torch.ones(3).to(x.device, non_blocking=True), 0),
        (lambda x: (x @ x).relu(), 0),
    ],
)
def test_it_counts_waits(pretend, device, action, waits):
    ones = torch.ones(3, device=device)
    pretend.waits.clear()
    action(ones)
    assert len(pretend.waits) == waits


def test_it_runs_out_of_memory_and_gets_back_what_is_freed(pretend, device, monkeypatch):
    monkeypatch.setattr(pretend, "limit", pretend.held + 6000)
    first = torch.zeros(1000, device=device)
    with pytest.raises(torch.OutOfMemoryError):
        first.clone()
    with pytest.raises(torch.OutOfMemoryError):
        copy.deepcopy(first)
    del first
    torch.zeros(1000, device=device)


def test_it_refuses_a_tensor_that_another_stream_is_copying(pretend, device):
    with pretend.stream(side := pretend.Stream()):
        sent = torch.ones(3).to(device, non_blocking=True)
    with pytest.raises(RuntimeError, match="wait_event"):
        sent + 1
    pretend.current_stream().wait_event(side.record_event())
    with pytest.raises(RuntimeError, match="record_stream"):
        sent + 1


def test_it_draws_from_a_generator_of_its_own(pretend, device):
    of_host, own = torch.get_rng_state(), pretend.get_rng_state()
    torch.rand(3, device=device)
    assert torch.equal(of_host, torch.get_rng_state())
    assert not torch.equal(own, pretend.get_rng_state())


def test_autocast_to_bfloat16_runs_an_lstm_in_float16(device):
    """This holds of CUDA too. Once it does not, the trainer can leave LSTMs to autocast."""
    lstm = nn.LSTM(4, 4).to(device)
    with torch.autocast(device, torch.bfloat16):
        assert lstm(torch.ones(2, 1, 4, device=device))[0].dtype == torch.float16
