"""Both ways to sum gradients, on two real processes, against the sum that one process takes."""

from unittest import mock

import pytest
import torch
import toys
from ranks import forks, on_processes
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import glassrun
from glassrun._torch.distributed.gradient_sums import DDPGradientSums, GradientSums
from glassrun._torch.distributed.processes import join_processes

pytestmark = forks


def some_weights():
    torch.manual_seed(0)
    weights = [nn.Parameter(torch.randn(3, 3)) for _ in range(3)]
    return [*weights, torch.randn(3, requires_grad=True), torch.randn(3, dtype=torch.cfloat)]


def plain(w, x, rank):
    return (x @ w[0] @ w[1] @ w[2] * w[3]).abs().sum()


def first_only(w, x, rank):
    return (x @ w[0]).sum()


def branching(w, x, rank):
    return (x @ w[rank]).sum()


def earlier_microbatch(w, x, rank):
    branching(w, x, rank).backward()
    return plain(w, x, rank)


def earlier_only(w, x, rank):
    (x @ w[1 + rank]).sum().backward()
    return first_only(w, x, rank)


def after_a_hooks_backward(w, x, rank):
    plain(w, x, rank).backward()
    for weight in w:
        weight.grad = None
    return first_only(w, x, rank)


def frozen(w, x, rank):
    w[1].requires_grad = False
    return plain(w, x, rank)


def converted_and_back(w, x, rank):
    for dtype in (torch.float64, torch.float32) if rank else ():
        w[0].data = w[0].data.to(dtype)
    return plain(w, x, rank)


def sparse(w, x, rank):
    rows = functional.embedding(torch.tensor([rank]), w[1], sparse=True)
    return (rows @ w[0] @ w[2] * w[3] * x).abs().sum()


def sparse_earlier(w, x, rank):
    sparse(w, x, rank).backward()
    return plain(w, x, rank)


def reentrant_on_one(w, x, rank):
    hidden = checkpoint(lambda h: h @ w[1], x @ w[0], use_reentrant=True) if rank else x
    return plain(w, hidden, rank)


def no_weight_on_one(w, x, rank):
    return x.requires_grad_().sum() if rank else plain(w, x, rank)


def complex_weight(w, x, rank):
    return plain(w, x * w[4].requires_grad_().sin().real, rank)


def failing(w, x, rank):
    hidden = x @ w[0]
    hidden.register_hook(lambda _: 1 / 0)
    return plain(w, hidden, rank)


BY_DDP = [earlier_microbatch, plain, converted_and_back, frozen]
WITH_UNUSED = [branching, earlier_only, after_a_hooks_backward, no_weight_on_one]
BY_OUR_OWN = [*WITH_UNUSED, sparse, sparse_earlier, reentrant_on_one, complex_weight]
PASSES = [*BY_DDP, plain, *BY_OUR_OWN, plain]


def loss_of(case, weights, rank):
    for weight in weights:
        weight.grad, weight.requires_grad = None, not weight.is_complex()
    x = torch.randn(2, 3, generator=torch.Generator().manual_seed(rank))
    return case(weights, x, rank)


def watching_ddp():
    forward = DistributedDataParallel.forward
    return mock.patch.object(DistributedDataParallel, "forward", autospec=True, side_effect=forward)


def take_passes(rank, kind):
    sums, weights, results = kind(join_processes(torch.device("cpu"))), some_weights(), []
    with pytest.raises(ZeroDivisionError) as kept:  # Its traceback must not keep DDP's hooks alive.
        sums.backward(loss_of(failing, weights, rank), weights)
    for case in PASSES:
        with watching_ddp() as ddp:
            sums.backward(loss_of(case, weights, rank), weights)
        results.append(([weight.grad for weight in weights], ddp.called))
    del kept
    return results


@pytest.mark.parametrize("kind", [GradientSums, DDPGradientSums])
def test_every_process_gets_the_exact_sum_or_none(kind, capfd, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # Older tokenizers print at a fork.
    for results in on_processes(2, take_passes, kind, seconds=120):
        for case, (gradients, by_ddp) in zip(PASSES, results, strict=True):
            assert by_ddp == (kind is DDPGradientSums and case not in BY_OUR_OWN), case
            replicas = [some_weights(), some_weights()]
            for rank, weights in enumerate(replicas):
                loss_of(case, weights, rank).backward()
            for found, *pair in zip(gradients, *replicas, strict=True):
                parts = [weight.grad for weight in pair if weight.grad is not None]
                assert (found is None) == (not parts), case
                if parts:
                    assert found.layout == parts[0].layout, case
                    assert torch.equal(found.to_dense(), sum(p.to_dense() for p in parts)), case
    assert not capfd.readouterr().err


def train_both_ways(rank, folder):
    def rule(update):
        update.backward()
        update.apply()

    calls = []
    for name, update in (("default", None), ("rule", rule)):
        with watching_ddp() as ddp:
            glassrun.Trainer(
                lambda: nn.Linear(3, 1),
                lambda model, batch: model(batch["x"]).square().mean(),
                glassrun.InputReader({"x": torch.arange(48.0).view(16, 3)}, batch_size=8),
                run_dir=folder / name,
                steps=3,
                microbatches=2,
                update=update,
                device="cpu",
            ).run()
        calls.append(ddp.call_count)
    return calls


def test_the_default_rule_uses_ddp_and_gets_the_weights_that_a_custom_rule_does(tmp_path):
    assert on_processes(2, train_both_ways, tmp_path) == [[3, 0]] * 2
    toys.assert_identical(toys.weights(tmp_path / "default"), toys.weights(tmp_path / "rule"))
