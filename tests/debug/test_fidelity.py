"""Rounding is told from a real divergence, and one process replays a run of several."""

import secrets

import pytest
import torch
import toys
from ranks import forks, on_processes
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from troubled import adam, spoiled_points

import glassrun
from glassrun import GlassrunWarning, debug
from glassrun._core.journal import read_journal


def unordered(model, batch):
    """The same rows, summed in another order each time, as a GPU's atomic adds are."""
    order = torch.randperm(16, generator=torch.Generator().manual_seed(secrets.randbits(32)))
    return toys.loss(model, {name: rows[order] for name, rows in batch.items()})


def noisy_run(run_dir, loss=unordered):
    return toys.trainer(run_dir, loss=loss, steps=150, optimizer=adam(0.1))


def test_sums_in_another_order_are_rounding_and_no_failure(tmp_path):
    noisy_run(tmp_path).run()
    moment = debug.rewind(noisy_run(tmp_path), 150)
    assert moment.exact is False and "to within rounding" in str(moment)


def test_a_small_real_change_shows_through_that_noise(tmp_path):
    def changed(model, batch):
        return unordered(model, batch) * (1.002 if glassrun.step_number() >= 20 else 1)

    noisy_run(tmp_path).run()
    with pytest.warns(GlassrunWarning, match="does not reproduce the run: at step 20 the loss"):
        debug.rewind(noisy_run(tmp_path, changed), 30)


def test_randomness_that_no_seed_controls_is_no_rounding(tmp_path):
    def unseeded(model, batch):
        return toys.loss(model, batch) * (1 + secrets.randbelow(10**6) / 10**3)

    noisy_run(tmp_path, unseeded).run()
    with pytest.warns(GlassrunWarning, match="does not reproduce the run"):
        debug.rewind(noisy_run(tmp_path, unseeded), 10)


class Carrying(nn.Module):
    """Each process comes to have its own statistics, dropout and hidden state."""

    def __init__(self):
        super().__init__()
        self.net, self.carried = toys.noisy_net(), torch.zeros(3)

    def forward(self, x):
        output = self.net(x) + 0.1 * self.carried
        self.carried = output.detach().mean(0)
        return output


def forget(step):
    step.model.carried = torch.zeros(3)


def carrying(run_dir):
    return toys.trainer(run_dir, Carrying, hooks={"forget": glassrun.every(4, forget)}, steps=11)


def sampled(run_dir, rank=0, processes=1):
    rows = TensorDataset(*map(torch.tensor, spoiled_points(spoiled=[1000]).values()))
    sampler = DistributedSampler(rows, processes, rank, shuffle=False) if processes > 1 else None
    data = DataLoader(rows, 16 // processes, sampler=sampler, shuffle=not sampler)
    loss = glassrun.supervised(nn.functional.cross_entropy)
    return toys.trainer(run_dir, lambda: nn.Linear(4, 3), loss, data, steps=80, optimizer=adam())


def train(rank, folder):
    carrying(folder / "carrying").run()
    sampled(folder / "sampled", rank, 2).run()


@forks
def test_one_process_replays_explains_and_forks_a_run_of_two_exactly(tmp_path):
    on_processes(2, train, tmp_path)
    assert debug.rewind(carrying(tmp_path / "carrying"), 11).exact
    alone = sampled(tmp_path / "sampled")
    moment = debug.rewind(alone, 63)
    assert moment.exact and sorted(moment.examples) == list(range(992, 1008))
    assert len(moment.batch[0]) == 16 and debug.explain(alone).examples == [1000]

    debug.fork(carrying(tmp_path / "carrying"), tmp_path / "forks/carrying", step=6)
    debug.fork(alone, tmp_path / "forks/sampled", step=33)
    on_processes(2, train, tmp_path / "forks")
    for name in ("carrying", "sampled"):
        assert (read_journal(tmp_path / "forks" / name) == read_journal(tmp_path / name)).all()


@forks
def test_a_run_of_three_differs_only_in_the_order_of_a_sum(tmp_path):
    on_processes(3, lambda rank: bool(carrying(tmp_path).run()))
    moment = debug.rewind(carrying(tmp_path), 11)
    assert moment.loss == pytest.approx(read_journal(tmp_path)["loss"][-1], rel=1e-4)
    assert moment.exact or "to within rounding" in str(moment)
