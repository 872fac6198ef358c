"""Text as a bag of hashed words and pieces of words, which needs no vocabulary."""

import functools
import itertools
import re
import unicodedata
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

BUCKETS = 1 << 15
_MOST_CHARACTERS = 2000
_DROPOUT = 0.3
_TOKEN = re.compile(r"\w+|[^\w\s]")
_DIGIT = re.compile(r"\d")


def ngram_ids(stored: Mapping[str, Any], texts: Sequence[str]) -> NDArray[np.int64]:
    """`[batch, most]` distinct buckets of each row's texts, filled out with 0."""
    columns = [[_buckets(text, at) for text in stored[name]] for at, name in enumerate(texts)]
    rows = [np.concatenate(parts) for parts in zip(*columns, strict=True)]
    ids = np.zeros((len(rows), max(2, *map(len, rows))), np.int64)
    for row, found in zip(ids, rows, strict=True):
        row[: len(found)] = found
    return ids


@functools.lru_cache(1 << 15)
def _hashes(token: str, column: int) -> tuple[int, ...]:
    """The word and its runs of 3 and 4 characters. Runs of digits also count by their shape."""
    pieces = [token]
    for word in {f"<{token}>", f"<{_DIGIT.sub('0', token)}>"}:
        sizes = (3, 4) if token.isascii() else (1, 2, 3)  # Some scripts have no spaces.
        pieces += [f"#{word[at : at + n]}" for n in sizes for at in range(len(word) - n + 1)]
    return tuple(zlib.crc32(piece.encode(errors="replace"), column) for piece in pieces)


def _buckets(text: str, column: int) -> NDArray[np.uint16]:
    return _remembered(str(text)[:_MOST_CHARACTERS], column)


@functools.lru_cache(1 << 15)
def _remembered(text: str, column: int) -> NDArray[np.uint16]:
    words = [
        _hashes(one, column) for one in _TOKEN.findall(unicodedata.normalize("NFKC", text).lower())
    ]
    pairs = [31 * first[0] + second[0] for first, second in itertools.pairwise(words)]
    hashes = np.array([*(one for word in words for one in word), *pairs], np.int64)
    return np.unique(hashes % (BUCKETS - 1) + 1).astype(np.uint16)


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
