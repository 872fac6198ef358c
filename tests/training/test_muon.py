import pytest
import torch
from torch import nn

from glassrun import GlassrunError, Muon

SHARDED = """
import sys, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from glassrun._torch.muon import Muon

dist.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
weights = []
for shard in (False, True):
    torch.manual_seed(0)
    model = torch.nn.Conv2d(3, 5, 3, bias=False)
    if shard:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = Muon(model.parameters(), lr=0.1, weight_decay=0.1)
    for _ in range(3):
        model(torch.randn(4, 3, 6, 6)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    weights.append(model.weight)
torch.testing.assert_close(weights[1].full_tensor(), weights[0])
dist.destroy_process_group()
"""


def after_steps(optimizer_class, shape, steps=3, **options):
    generator = torch.Generator().manual_seed(0)
    weight = nn.Parameter(torch.zeros(shape))
    optimizer = optimizer_class([weight], lr=1.0, **options)
    for _ in range(steps):
        weight.grad = torch.randn(weight.numel(), generator=generator).view(shape)
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_matrices_move_as_under_torchs_own_muon(shape):
    options = {"momentum": 0.8, "weight_decay": 0.2}
    ours, theirs = (after_steps(one, shape, **options) for one in (Muon, torch.optim.Muon))
    assert (ours - theirs).norm() < 0.04 * theirs.norm()  # Theirs rounds to bfloat16.


def test_a_filter_moves_as_the_matrix_of_its_rows_by_a_nearly_orthogonal_step():
    update = after_steps(Muon, (8, 4, 3, 3), steps=1).flatten(1)
    assert torch.equal(update, after_steps(Muon, (8, 36), steps=1))
    assert (torch.linalg.svdvals(update) - 1).abs().max() < 0.35


def test_a_zero_or_missing_gradient_moves_nothing():
    zero, missing = nn.Parameter(torch.ones(3, 3)), nn.Parameter(torch.ones(3, 3))
    zero.grad = torch.zeros(3, 3)
    Muon([zero, missing]).step()
    assert zero.eq(1).all() and missing.eq(1).all()


def test_vectors_and_settings_out_of_range_are_refused():
    with pytest.raises(GlassrunError, match=r"shape \[4\]"):
        Muon(nn.Linear(3, 4).parameters())
    with pytest.raises(GlassrunError, match="momentum < 1"):
        Muon([nn.Linear(3, 4).weight], momentum=1)


@pytest.mark.slow
def test_uneven_fsdp_shards_move_as_the_whole_filter(spawn, tmp_path):
    for process in [spawn("-c", SHARDED, (tmp_path / "store").as_uri(), rank) for rank in (0, 1)]:
        _, errors = process.communicate(timeout=120)
        assert process.returncode == 0, errors


def test_matrices_of_one_shape_move_together_as_each_does_alone():
    gradients = torch.randn(3, 6, 10, generator=torch.Generator().manual_seed(0))
    weights = [nn.Parameter(torch.zeros(6, 10)) for _ in range(6)]
    for weight, gradient, scale in zip(weights, [*gradients] * 2, (1, 100, 0.01) * 2, strict=True):
        weight.grad = gradient * scale
    for group in (weights[:3], *([one] for one in weights[3:])):
        Muon(group, lr=1.0).step()
    together, alone = torch.stack(weights).chunk(2)
    assert (together - alone).norm() < 0.03 * alone.norm()
