import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from glassrun._probes.culprit import find_culprit

CAUSAL = torch.ones(3, 3).tril().bool()


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def report(*functions, x=None):
    """The report on a linear layer followed by `functions`, which are modules 1, 2, ..."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), *map(Apply, functions))
    batch = {"x": torch.randn(3, 3) if x is None else x}
    return find_culprit(model, batch, lambda: model(batch["x"]).sum().backward())


def masked_attention(x):
    return x.masked_fill(~CAUSAL, -math.inf).softmax(-1)


def test_a_forward_fault_is_named_with_its_line_iteration_and_inputs():
    def count_down(x):
        for time in range(6):
            x = (x * 0 + 2.5 - time).sqrt()
        return x

    text = report(torch.tanh, count_down, torch.exp)
    assert text.startswith("In the forward pass, sqrt produced NaN.")
    assert "module:    2 (Apply)" in text
    assert f"{__file__}:{count_down.__code__.co_firstlineno + 2}" in text
    assert "x = (x * 0 + 2.5 - time).sqrt()" in text
    assert "iteration 3 of this line, from 0 (time = 3)" in text
    assert "float32 [3, 3], from -0.5 to -0.5" in text


@pytest.mark.parametrize("recomputed", [False, True])
def test_a_backward_fault_is_traced_to_its_forward_line(recomputed):
    def roots(x):
        for time in range(4):
            x = x + (x - x + abs(time - 2)).sqrt()
        return x

    text = report((lambda x: checkpoint(roots, x, use_reentrant=False)) if recomputed else roots)
    assert text.startswith("In the backward pass, SqrtBackward0")
    assert "module:    1 (Apply)" in text
    assert "abs(time - 2)).sqrt()" in text
    assert "iteration 2 of this line, from 0 (time = 2)" in text


@pytest.mark.parametrize(
    "harmless",
    [
        masked_attention,
        lambda x: (x + CAUSAL.float().log()).softmax(-1),
        lambda x: (x + torch.full((3, 3), -math.inf).triu(1)).softmax(-1),
        lambda x: torch.where(CAUSAL, x, torch.tensor(-math.inf)).softmax(-1),
        lambda x: nn.functional.scaled_dot_product_attention(x, x, x, attn_mask=CAUSAL),
    ],
)
def test_a_deliberate_mask_is_not_the_culprit(harmless):
    text = report(harmless, lambda x: (x - 10).log())
    assert text.startswith("In the forward pass, log produced NaN.\n  module:    2 ")


def test_a_row_that_is_masked_entirely_blames_the_softmax():
    text = report(lambda x: x.masked_fill(CAUSAL, -math.inf).softmax(-1))
    assert text.startswith("In the forward pass, _softmax produced NaN.")
    assert "with 6 -inf" in text


def test_an_overflow_is_blamed_rather_than_the_nan_that_follows():
    text = report(lambda x: (x * 0 + 100).exp_(), masked_attention)
    assert text.startswith("In the forward pass, exp_ produced inf.")
    assert "from 100 to 100" in text


def test_a_constant_that_reaches_the_loss_is_named():
    assert report(lambda x: x * math.nan).startswith("In the forward pass, mul produced NaN.")


def test_bad_data_is_blamed_on_the_data():
    x = torch.zeros(3, 3)
    x[1, 2] = math.nan
    text = report(x=x)
    assert text.startswith("The data itself is not finite: batch[x]")
    assert "with 1 NaN, the first at index [1, 2]" in text


def test_empty_cells_that_the_model_fills_are_no_fault():
    model = nn.Sequential(Apply(lambda x: (x - 1).nan_to_num()), nn.Linear(2, 2), Apply(torch.log))
    nn.init.constant_(model[1].bias, -100)
    x = torch.tensor([[1, math.nan]])
    text = find_culprit(model, x, lambda: model(x).sum().backward())
    assert text.startswith("In the forward pass, log produced NaN.")


def test_a_spoiled_parameter_is_named():
    model, x = nn.Linear(2, 2), torch.ones(2)
    nn.init.constant_(model.bias, math.inf)
    text = find_culprit(model, x, lambda: model(x).sum().backward())
    assert text.startswith("The parameter bias was not finite")


def test_compiled_parts_are_replayed_operation_by_operation():
    text = report(torch.compile(lambda x: (x - 10).log(), backend="aot_eager", fullgraph=True))
    assert text.startswith("In the forward pass, log produced NaN.")
    assert "(x - 10).log()" in text


def test_a_fault_within_a_branch_names_the_branching_line():
    text = report(lambda x: torch.cond(x.sum() < 99, lambda x: (x - 9).log(), torch.sin, (x,)))
    assert text.startswith("In the forward pass, cond produced NaN.")


def test_a_step_that_replays_cleanly_blames_nothing():
    assert report(masked_attention).startswith("The loss and gradients were finite")
