"""The data order: which example stands at any position, computed from the seed alone.

Stored runs resume by these functions, so their values never change; tests pin them.
"""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Indices = NDArray[np.int64]
_Words = NDArray[np.uint64]
_ROUNDS = 8


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that is unrelated to the seed of any other `parts`."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def _mix(words: _Words) -> _Words:
    """SplitMix64's finaliser."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def subkeys(key: int | _Words, numbers: ArrayLike) -> _Words:
    """One unrelated key for each of `numbers`."""
    return _mix(_mix(np.atleast_1d(numbers).astype(np.uint64) + np.uint64(1)) ^ np.uint64(key))


def permute(key: int | _Words, size: int, offsets: ArrayLike) -> Indices:
    """Where a permutation of `range(size)` sends `offsets`, under one key or one key each.

    A Feistel network permutes the next power of two. Values that land past `size` go through
    it again, which keeps it a bijection.
    """
    values = np.atleast_1d(offsets).astype(np.uint64)
    keys = np.broadcast_to(np.asarray(key, np.uint64), values.shape)
    bits = max(4, (size - 1).bit_length())
    pending = np.arange(len(values))
    while len(pending):
        values[pending] = _feistel(values[pending], keys[pending], bits)
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def _feistel(values: _Words, keys: _Words, bits: int) -> _Words:
    left_bits, right_bits = bits // 2, bits - bits // 2
    left, right = values >> np.uint64(right_bits), values & np.uint64((1 << right_bits) - 1)
    for round_number in range(_ROUNDS):
        noise = _mix(keys ^ (right | np.uint64(round_number << 56)))
        left, right = right, left ^ (noise & np.uint64((1 << left_bits) - 1))
        left_bits, right_bits = right_bits, left_bits
    return np.asarray((left << np.uint64(right_bits)) | right)


@dataclass(frozen=True)
class ExampleOrder:
    """An endless stream of example numbers in which each epoch holds every example once.

    With `block`, an epoch visits runs of that many neighbouring examples in a shuffled order and
    shuffles inside each run, so that slow storage is read in large pieces.
    """

    size: int
    seed: int
    shuffle: bool = True
    block: int | None = None

    def at(self, positions: Indices) -> tuple[Indices, Indices]:
        """The example number and the epoch at each position."""
        epochs, offsets = np.divmod(positions, self.size)
        if not self.shuffle:
            return offsets, epochs
        keys = subkeys(derive_seed("order", self.seed), epochs)
        if self.block is None or self.block >= self.size:
            return permute(keys, self.size, offsets), epochs
        return self._in_blocks(keys, offsets, self.block), epochs

    def _in_blocks(self, keys: _Words, offsets: Indices, block: int) -> Indices:
        whole_blocks, remainder = divmod(self.size, block)
        slots, within = np.divmod(offsets, block)
        block_keys = subkeys(keys, slots)
        whole = slots < whole_blocks
        examples = np.empty_like(offsets)
        examples[whole] = block * permute(keys[whole], whole_blocks, slots[whole])
        examples[whole] += permute(block_keys[whole], block, within[whole])
        examples[~whole] = block * whole_blocks
        examples[~whole] += permute(block_keys[~whole], remainder, within[~whole])
        return examples
