"""What the nodes of an autograd graph know of themselves, read without running any hook."""

from typing import Any

import torch

_MEAN = 1  # ATen's number for that reduction


def constant_factor(node: Any) -> float | None:
    """The number by which the node multiplies its first operand, if that is all that it does."""
    name = node.name()
    if name not in ("MulBackward0", "DivBackward0") or node.next_functions[1][0] is not None:
        return None
    # A hook that offloads or recomputes expects to be asked once, by the backward pass.
    if getattr(node._raw_saved_other, "unpack_hook", True) is not None:
        return None
    other = node._saved_other
    if other.numel() != 1 or not other.is_cpu or other.is_complex() or not other.item():
        return None
    return float(other.item()) if name == "MulBackward0" else 1 / float(other.item())


def takes_mean(node: Any) -> bool:
    if node.name() == "MeanBackward0":
        return bool(node._saved_self_sym_numel > 1)
    return getattr(node, "_saved_reduction", None) == _MEAN


def gives_float16(node: Any) -> bool:
    return any(one.dtype is torch.float16 for one in getattr(node, "_input_metadata", ()))
