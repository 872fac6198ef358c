"""The memory operations of Graves et al. (2016), as functions without weights.

Shapes: memory `[batch, slots, width]`, links `[batch, slots, slots]`, read weightings
`[batch, heads, slots]`; usage, precedence and the write weighting `[batch, slots]`. Products are
written as multiply and sum, which the compiler fuses, where `@` would call out for each.
"""

import torch
from torch import Tensor

EPSILON = 1e-6


def content_weights(
    memory: Tensor,
    keys: Tensor,
    strengths: Tensor,
    masks: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """A softmax over slots of strength times cosine similarity: `[batch, heads, slots]`.

    `keys` and `masks` are `[batch, heads, width]`, and `strengths` is `[batch, heads, 1]`.
    `bias` is added before the softmax.
    """
    rows, keys = memory[:, None], keys[:, :, None]
    if masks is not None:
        rows, keys = rows * masks[:, :, None], keys * masks[:, :, None]
    squares = ((rows * rows).sum(-1) + EPSILON) * ((keys * keys).sum(-1) + EPSILON)
    scores = strengths * (rows * keys).sum(-1) * squares.rsqrt()
    return (scores if bias is None else scores + bias).softmax(-1)


def retention(free_gates: Tensor, read_weights: Tensor) -> Tensor:
    """How much of each slot no head frees. `free_gates` is `[batch, heads, 1]`."""
    kept, *others = (1 - free_gates * read_weights).unbind(1)
    for other in others:  # the backward pass of `prod` divides, and must search for zeros
        kept = kept * other
    return kept


def usage_after_write(usage: Tensor, write_weights: Tensor) -> Tensor:
    return usage + write_weights - usage * write_weights


def allocation(usage: Tensor) -> Tensor:
    """Each slot's freedom, times the usage of every slot that is freer. Ties go to the first.

    Comparing all pairs costs no more than the links do and, unlike a sort, compiles well.
    """
    slot = _slot_numbers(usage)
    own, other = usage[:, :, None], usage[:, None, :]
    freer = torch.where(slot < slot[:, None], other <= own, other < own)
    log_usage = (EPSILON + (1 - EPSILON) * other).log()
    return (1 - usage) * (freer * log_usage).sum(-1).exp()


def oldest(ages: Tensor) -> Tensor:
    """1 at the slot that was written longest ago. Ties go to the first."""
    return (_slot_numbers(ages) == ages.argmax(-1, keepdim=True)).to(ages.dtype)


def age_bias(ages: Tensor, read_weights: Tensor, recency: Tensor, direction: Tensor) -> Tensor:
    """Each head's liking for young slots, and for those older than what it read last.

    `recency` and `direction` are `[batch, heads, 1]`, and may be negative.
    """
    ages = ages[:, None]
    older = ages - (read_weights * ages).sum(-1, keepdim=True)
    return direction * older / (1 + older.abs()) - recency * ages


def write(memory: Tensor, weights: Tensor, erase: Tensor, vector: Tensor) -> Tensor:
    """`erase` and `vector` are `[batch, 1, width]`."""
    return memory + weights[:, :, None] * (vector - memory * erase)


def next_links(links: Tensor, precedence: Tensor, write_weights: Tensor) -> Tensor:
    """Entry `[i, j]` is the degree to which slot i was written just after slot j."""
    rows, columns = write_weights[:, :, None], write_weights[:, None, :]
    slot = _slot_numbers(precedence)
    off_diagonal = slot != slot[:, None]
    return ((1 - rows - columns) * links + rows * precedence[:, None, :]) * off_diagonal


def next_precedence(precedence: Tensor, write_weights: Tensor) -> Tensor:
    return (1 - write_weights.sum(-1, keepdim=True)) * precedence + write_weights


def follow_links(links: Tensor, read_weights: Tensor) -> tuple[Tensor, Tensor]:
    """The slots written just before, and just after, those that each head read."""
    links = links[:, None]
    return (links * read_weights[..., None]).sum(-2), (links * read_weights[:, :, None]).sum(-1)


def sharpen(weights: Tensor, exponents: Tensor) -> Tensor:
    """Raise to a power and renormalise. `exponents` is `[batch, heads, 1]`."""
    return (exponents * (weights.clamp(min=0) + EPSILON).log()).softmax(-1)


def read(memory: Tensor, weights: Tensor) -> Tensor:
    """One vector for each head: `[batch, heads, width]`."""
    return (weights[..., None] * memory[:, None]).sum(-2)


def _slot_numbers(weights: Tensor) -> Tensor:
    """As floats, since compiled code compares those several times as fast as it does int64."""
    return torch.arange(weights.shape[-1], dtype=torch.float32, device=weights.device)
