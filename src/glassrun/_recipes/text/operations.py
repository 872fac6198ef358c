"""Attention and dropout, in the forms that train quickest on a CPU."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from glassrun import probe

_LONGEST_UNFUSED = 512
_LEVELS = 1 << 16


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """Over `[batch, heads, time, width]`. With no `mask`, no position sees a later one."""
    # In bfloat16 the fused kernel's backward pass takes several times as long as the plain one's.
    slow_if_fused = values.is_cpu and values.dtype == torch.bfloat16 and values.requires_grad
    if not slow_if_fused or keys.shape[2] > _LONGEST_UNFUSED:
        return F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=mask is None)
    scores: Tensor = queries * queries.shape[3] ** -0.5 @ keys.mT
    visible = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril() if mask is None else mask
    weights = (scores + torch.where(visible, 0, -math.inf).to(scores.dtype)).softmax(3)
    return probe("attention_weights", weights) @ values


def dropout(x: Tensor, rate: float) -> Tensor:
    """A CPU draws random numbers one by one, so each draw of 64 bits here serves four values."""
    if not x.is_cpu or not rate or torch.compiler.is_compiling():
        return F.dropout(x, rate)
    draws = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    levels = draws.view(torch.int16)[: x.numel()].view(x.shape)
    dropped = int(rate * _LEVELS)
    return x * (levels >= dropped - _LEVELS // 2).to(x.dtype) * (_LEVELS / (_LEVELS - dropped))
