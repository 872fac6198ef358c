"""Lays a batch's examples end to end in a few rows, so that no work is spent on padding.

It happens inside the forward pass. Until then each example has a row of its own, so micro-batches,
processes and the debugging tools need know nothing of it.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from glassrun._recipes.pretrained import loading

Layout = tuple[dict[str, Tensor], Any]  # The model's arguments, and the scored places in them
# In a row of about this width, attention costs as much as all the rest of a small model.
_COSTLY_WIDTH = 2500


def padded(tokens: Tensor, scored: Tensor) -> Layout:
    width = max(_lengths(scored))
    return {"input_ids": tokens[:, :width]}, scored[:, :width]


def packed(tokens: Tensor, scored: Tensor) -> Layout:
    """transformers keeps attention within an example, which it tells by the positions."""
    lengths = _lengths(scored)
    counts = range(1, min(len(lengths), -(-sum(lengths) // max(lengths))) + 1)
    options = (_balanced(lengths, count) for count in {*counts, len(lengths)})
    count, width, starts = min(options, key=lambda o: o[0] * o[1] * (1 + o[1] / _COSTLY_WIDTH))
    # The gap at a row's end is one more example, of the batch's first token.
    sources, positions = np.zeros((2, count * width), np.int64)
    for row, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        positions[start : start + length] = np.arange(length)
        sources[start : start + length] = row * tokens.shape[1] + np.arange(length)
    taken, places = (torch.from_numpy(one).to(tokens.device) for one in (sources, positions))
    rows, columns = scored.nonzero(as_tuple=True)
    wanted = torch.tensor(starts, device=tokens.device)[rows] + columns
    inputs = {"input_ids": tokens.flatten()[taken], "position_ids": places}
    return {k: v.view(count, width) for k, v in inputs.items()}, (wanted // width, wanted % width)


def _lengths(scored: Tensor) -> list[int]:
    """Nothing after an example's last scored place matters."""
    places = torch.arange(1, scored.shape[1] + 1, device=scored.device)
    return (scored * places).amax(1).clamp_min(1).tolist()


def _balanced(lengths: list[int], count: int) -> tuple[int, int, list[int]]:
    """Longest first, each goes to the emptiest row. Gives the rows, their width and the starts."""
    filled, places = [0] * count, [(0, 0)] * len(lengths)
    for example in sorted(range(len(lengths)), key=lambda one: -lengths[one]):
        row = filled.index(min(filled))
        places[example] = row, filled[row]
        filled[row] += lengths[example]
    return count, max(filled), [row * max(filled) + column for row, column in places]


@torch.no_grad()
def keeps_examples_apart(model: Any, size: int) -> bool:
    """By trial. Recurrent and convolutional layers do not, nor do models that ignore positions."""
    ids = torch.randint(size, (3, 4), generator=torch.Generator().manual_seed(0))
    positions = torch.arange(4).repeat(2)[None]

    def after(first: Tensor) -> Tensor:
        both = torch.cat([first, ids[2]])[None]
        logits: Tensor = model(input_ids=both, position_ids=positions, use_cache=False).logits
        return logits[:, 4:]

    with loading.quietly():
        try:
            one, other = after(ids[0]), after(ids[1])
        except (TypeError, ValueError):  # It takes no positions.
            return False
        alone = model(input_ids=ids[2:], use_cache=False).logits
    return torch.equal(one, other) and bool((one - alone).norm() <= 1e-3 * alone.norm())
