"""Picking candidates for the next token out of `[rows, vocabulary]` log-probabilities."""

import torch
from torch import Tensor

from glassrun._tasks.decoding.options import DecodeOptions

_BLOCK = 64


def likeliest(log_probs: Tensor, count: int) -> Tensor:
    """The `[rows, count]` ids of the largest values, largest first."""
    rows, size = log_probs.shape
    if count == 1 and log_probs.is_cpu:
        # NumPy's argmax is vectorised and PyTorch's is not.
        return torch.from_numpy(log_probs.numpy().argmax(1)[:, None])
    if size < 8 * count * _BLOCK:
        return log_probs.topk(min(count, size)).indices
    # A maximum is far cheaper than a top-k, and the top k lie in the k blocks with the largest.
    whole = size - size % _BLOCK
    ids = torch.arange(size, device=log_probs.device)
    blocks = log_probs[:, :whole].view(rows, -1, _BLOCK).amax(2).topk(count).indices
    ids = torch.cat(
        [ids[:whole].view(-1, _BLOCK)[blocks].flatten(1), ids[whole:].expand(rows, -1)], 1
    )
    return ids.gather(1, log_probs.gather(1, ids).topk(count).indices)


def sample(log_probs: Tensor, uniforms: list[float], options: DecodeOptions) -> Tensor:
    """Draw `[rows, 1]` ids, each by its own number from [0, 1)."""
    ids = None
    if options.top_k or options.top_p < 1:
        ids = likeliest(log_probs, options.top_k or log_probs.shape[1])
        log_probs = log_probs.gather(1, ids)
    shifted = (log_probs - log_probs.amax(1, keepdim=True)).cpu().double()
    running = (shifted / (options.temperature or 1)).exp().cumsum(1)
    # The nucleus ends with the token that takes the running total to top_p.
    nucleus = running.gather(1, torch.searchsorted(running, options.top_p * running[:, -1:]))
    points = running.new_tensor(uniforms)[:, None] * nucleus
    drawn = torch.searchsorted(running, points, right=True).to(log_probs.device)
    return drawn if ids is None else ids.gather(1, drawn)
