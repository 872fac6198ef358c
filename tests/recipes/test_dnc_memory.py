import math

import pytest
import torch

from glassrun._recipes.dnc import memory as ops


def one(values):
    """A batch of one."""
    return torch.tensor([values], dtype=torch.float64)


def assert_is(found, values):
    torch.testing.assert_close(found, one(values), atol=1e-4, rtol=0)


def softmax(*scores):
    return [math.exp(score) / sum(map(math.exp, scores)) for score in scores]


def test_content_weights_are_a_softmax_of_cosines():
    memory = one([[2, 0], [0, 1], [3, 4]])
    found = ops.content_weights(memory, one([[5, 0], [0, -1]]), one([[2], [1]]))
    assert_is(found, [softmax(2, 0, 1.2), softmax(0, -1, -0.8)])


def test_a_mask_hides_part_of_both_key_and_memory():
    found = ops.content_weights(one([[1, 9], [-1, 2]]), one([[1, 2]]), one([[3]]), one([[1, 0]]))
    assert_is(found, [softmax(3, -3)])


def test_retention_multiplies_over_heads():
    found = ops.retention(one([[1], [0.5]]), one([[0.5, 0.5, 0], [0.2, 0, 0.8]]))
    assert_is(found, [0.5 * 0.9, 0.5, 0.6])


def test_usage_rises_with_writes_but_never_past_one():
    assert_is(ops.usage_after_write(one([0.5, 0, 1]), one([0.5, 0.2, 0.3])), [0.75, 0.2, 1])


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ([0.4, 0.9, 0.2], [0.6 * 0.2, 0.1 * 0.2 * 0.4, 0.8]),
        ([0.5, 0.5, 0.5], [0.5, 0.25, 0.125]),
        ([0, 0, 0], [1, 0, 0]),
        ([1, 1, 1], [0, 0, 0]),
    ],
)
def test_allocation_goes_in_order_of_rising_usage(usage, expected):
    assert_is(ops.allocation(one(usage)), expected)


def test_a_write_erases_and_then_adds():
    found = ops.write(one([[1, 2], [3, 4]]), one([1, 0.5]), one([[1, 0.5]]), one([[10, 20]]))
    assert_is(found, [[10, 21], [6.5, 13]])


def test_links_and_precedence_record_the_order_of_writes():
    links, precedence, written = one([[0, 0.5], [0.2, 0]]), one([0.6, 0.3]), one([0.1, 0.4])
    assert_is(ops.next_links(links, precedence, written), [[0, 0.25 + 0.03], [0.1 + 0.24, 0]])
    assert_is(ops.next_precedence(precedence, written), [0.4, 0.55])


def test_links_lead_back_to_the_earlier_write_and_on_to_the_later():
    written_2_0_1 = one([[0, 0, 1], [1, 0, 0], [0, 0, 0]])
    backward, forward = ops.follow_links(written_2_0_1, one([[1, 0, 0]]))
    assert_is(backward, [[0, 0, 1]])
    assert_is(forward, [[0, 1, 0]])


def test_sharpening_raises_to_a_power_and_renormalises():
    assert_is(ops.sharpen(one([[0.1, 0.2, 0]]), one([[2]])), [[0.2, 0.8, 0]])


def test_a_read_is_a_weighted_sum_of_slots():
    assert_is(ops.read(one([[1, 2], [3, 4]]), one([[1, 0], [0.5, 0.25]])), [[1, 2], [1.25, 2]])


MEMORY, LINKS, SLOTS, READS, KEYS, GATES = (4, 3), (4, 4), (4,), (2, 4), (2, 3), (2, 1)
OPERATIONS = {
    ops.content_weights: [MEMORY, KEYS, GATES, KEYS],
    ops.retention: [GATES, READS],
    ops.usage_after_write: [SLOTS, SLOTS],
    ops.allocation: [SLOTS],
    ops.write: [MEMORY, SLOTS, (1, 3), (1, 3)],
    ops.next_links: [LINKS, SLOTS, SLOTS],
    ops.next_precedence: [SLOTS, SLOTS],
    ops.follow_links: [LINKS, READS],
    ops.sharpen: [READS, GATES],
    ops.read: [MEMORY, READS],
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_gradients_match_finite_differences(operation):
    torch.manual_seed(0)
    inputs = [torch.rand(2, *shape).double().requires_grad_() for shape in OPERATIONS[operation]]
    assert torch.autograd.gradcheck(operation, inputs)


@pytest.mark.parametrize("fill", [0.0, 1.0], ids=["empty", "full"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_gradients_are_finite_with_empty_memory_and_with_full_usage(operation, fill):
    inputs = [torch.full((2, *shape), fill, requires_grad=True) for shape in OPERATIONS[operation]]
    result = operation(*inputs)
    result = torch.stack(result) if isinstance(result, tuple) else result
    gradients = torch.autograd.grad(result, inputs, torch.rand_like(result))
    assert all(tensor.isfinite().all() for tensor in (result, *gradients))
