"""Embeddings of a table's numbers and categories."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

_RAREST_CATEGORY = 5


class Numbers(nn.Module):
    """`[batch, columns]` to `[batch, columns, width]`, piecewise linear between quantiles.

    The pieces start flat, so training begins with a straight line and bends it where the data
    asks. A missing number has an embedding of its own.
    """

    mean: Tensor
    scale: Tensor
    starts: Tensor
    slopes: Tensor
    centres: Tensor

    def __init__(self, columns: int, bins: int, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(columns))
        self.register_buffer("scale", torch.ones(columns))
        for name in ("starts", "slopes", "centres"):
            self.register_buffer(name, torch.zeros(columns, bins))
        self.line = nn.Parameter(torch.empty(columns, width).uniform_(-1, 1) * width**-0.5)
        self.pieces = nn.Parameter(torch.zeros(columns, bins, width))
        self.missing = nn.Parameter(torch.zeros(columns, width))

    def fit(self, sample: NDArray[np.float32]) -> None:
        bins = self.starts.shape[1]
        for at, column in enumerate(sample.T):
            known = column[np.isfinite(column)].astype(np.float64)
            edges = np.unique(known)
            if len(edges) < 2:  # Nothing can be learned of a constant, so it must move nothing.
                self.scale[at] = 0
                continue
            if len(edges) > bins + 1:
                # Where most rows share one value, their quantiles alone would miss the others.
                shares = np.linspace(0, 1, bins // 2 + 1)
                both = [np.quantile(one, shares, method="nearest") for one in (known, edges)]
                edges = np.unique(both)
            starts, slopes = edges[:-1], np.minimum(1 / np.diff(edges), 1e30)
            centres = np.clip((known[:, None] - starts) * slopes, 0, 1).mean(0)
            self.mean[at], self.scale[at] = known.mean(), min(1 / known.std(), 1e30)
            for buffer, values in (
                (self.starts, starts),
                (self.slopes, slopes),
                (self.centres, centres),
            ):
                buffer[at, : len(values)] = torch.from_numpy(values)

    def standard(self, values: Tensor) -> Tensor:
        return (values - self.mean) * self.scale

    def forward(self, values: Tensor) -> Tensor:
        absent = values.isnan()
        values = torch.where(absent, self.mean, values)
        standard = self.standard(values).clamp(-1e6, 1e6)
        standard = standard * (1 + (standard / 3).square()).rsqrt()  # Outliers level off at 3.
        covered = ((values[..., None] - self.starts) * self.slopes).clamp(0, 1) - self.centres
        bent = (covered.transpose(0, 1) @ self.pieces).transpose(0, 1)
        return torch.where(absent[..., None], self.missing, standard[..., None] * self.line + bent)


class Categories(nn.Module):
    """Positions `[batch, columns]` to `[batch, columns, width]`.

    A column's rare categories share one embedding with those that training never saw.
    """

    firsts: Tensor
    rows: Tensor

    def __init__(self, counts: Sequence[int], width: int) -> None:
        super().__init__()
        *firsts, size = itertools.accumulate((count + 1 for count in counts), initial=0)
        self.register_buffer("firsts", torch.tensor(firsts, dtype=torch.long), persistent=False)
        self.register_buffer("rows", torch.arange(size))
        self.embedding = nn.Embedding(size, width)
        with torch.no_grad():
            self.embedding.weight.mul_(0.3 * width**-0.5)[self.firsts] = 0

    def fit(self, sample: NDArray[np.float32]) -> None:
        firsts = self.firsts.cpu().numpy()
        seen = np.bincount((sample.astype(np.int64) + 1 + firsts).ravel(), minlength=len(self.rows))
        own = np.arange(len(seen))
        shared = firsts[np.searchsorted(firsts, own, "right") - 1]
        rare = seen < np.clip(len(sample) // 50, 1, _RAREST_CATEGORY)
        self.rows.copy_(torch.from_numpy(np.where(rare, shared, own)))

    def ids(self, positions: Tensor) -> Tensor:
        return self.rows[positions.long() + 1 + self.firsts]

    def forward(self, positions: Tensor) -> Tensor:
        embedded: Tensor = self.embedding(self.ids(positions))
        return embedded
