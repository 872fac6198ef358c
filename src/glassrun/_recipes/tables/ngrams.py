"""The embedding of a text's hashed words and pieces of words."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from glassrun._recipes.tables.hashing import BUCKETS

_DROPOUT = 0.3


class Bag(nn.Module):
    """`[batch, most]` buckets to `[batch, width]`: a linear map of their TF-IDF vector.

    Beside other columns it learns more slowly, and from commoner buckets only. Otherwise it
    memorises the rows of a small table by their names before the columns have been learned.
    """

    rarity: Tensor

    def __init__(self, width: int, *, alone: bool) -> None:
        super().__init__()
        self.gain, self.fewest_rows = (1.0, 2) if alone else (0.2, 5)
        self.register_buffer("rarity", torch.ones(BUCKETS).index_fill(0, torch.tensor(0), 0))
        self.embedding = nn.Embedding(BUCKETS, width)
        nn.init.zeros_(self.embedding.weight)

    def fit(self, documents: NDArray[np.int64], count: int) -> None:
        """From the number of rows that hold each bucket."""
        rarity = np.where(
            documents >= self.fewest_rows, 1 + np.log((1 + count) / (1 + documents)), 0
        )
        self.rarity[1:] = torch.from_numpy(rarity[1:])

    def forward(self, ids: Tensor) -> Tensor:
        weights = self.gain * functional.normalize(self.rarity[ids], dim=1)
        weights = functional.dropout(weights, _DROPOUT, self.training)
        if torch.compiler.is_exporting():  # ONNX has no bags.
            return (functional.embedding(ids, self.embedding.weight) * weights[..., None]).sum(1)
        return functional.embedding_bag(
            ids, self.embedding.weight, mode="sum", per_sample_weights=weights, padding_idx=0
        )
