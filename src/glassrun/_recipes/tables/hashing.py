"""Text as a bag of hashed words and pieces of words, which needs no vocabulary.

An export copies this file, so it needs only NumPy.
"""

import functools
import itertools
import re
import unicodedata
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

BUCKETS = 1 << 15
_MOST_CHARACTERS = 2000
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
