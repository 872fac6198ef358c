import pytest
import torch
from torch.nn import functional

from glassrun._recipes.text.operations import attend, dropout


@pytest.mark.parametrize("lengths", [None, [5, 2]], ids=["causal", "padded"])
def test_attention_in_bfloat16_gives_the_fused_kernels_values_and_gradients(lengths):
    inputs = torch.randn(3, 2, 4, 5, 8, generator=torch.Generator().manual_seed(0))
    mask = lengths and torch.arange(5) < torch.tensor(lengths)[:, None, None, None]
    narrow, wide = inputs.bfloat16().requires_grad_(), inputs.requires_grad_()
    ours = attend(*narrow, mask)
    theirs = functional.scaled_dot_product_attention(*wide, mask, is_causal=mask is None)
    for outputs in (ours, theirs):
        outputs.float().square().sum().backward()
    assert (ours - theirs).norm() < 0.02 * theirs.norm()
    assert (narrow.grad - wide.grad).norm() < 0.03 * wide.grad.norm()


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_in_every_position_of_a_draw_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    values = dropout(torch.ones(400_001), rate)
    shares = values[1:].view(-1, 4).eq(0).double().mean(0)
    assert shares.tolist() == pytest.approx([rate] * 4, abs=0.006)
    assert values.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-3)
    torch.manual_seed(0)
    assert torch.equal(values, dropout(torch.ones(400_001), rate))
