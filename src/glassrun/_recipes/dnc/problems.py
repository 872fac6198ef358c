"""Algorithmic problems on random bit vectors.

An example holds `inputs` (bits as -1 and 1, then marker channels; all 0 while the model answers),
`targets` (bits as 0 and 1) and `mask` (1 at the time steps whose answer counts).
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from glassrun import Feature, GlassrunError, Problem, Unlabelled, register_problem

Array = NDArray[np.int8]
Episode = tuple[Array, Array]  # what is shown, and the answer that follows

_MOST_TIME_STEPS = 10_000


@dataclass(kw_only=True)
class _BitProblem(Problem):
    bits: int = 5
    """The bits in each vector."""
    min_length: int = 1
    """The fewest vectors, or items, in a sequence."""
    max_length: int = 10
    """The most vectors, or items, in a sequence."""
    train_examples: int = 20_000
    eval_examples: int = 1000
    seed: int = 0

    markers: ClassVar[int] = 1
    answer_markers: ClassVar[int] = 0
    kind = Unlabelled("inputs")

    def __post_init__(self) -> None:
        for field in fields(self):
            value, least = getattr(self, field.name), 0 if field.name == "seed" else 1
            if value < least:
                flag = field.name.replace("_", "-")
                raise GlassrunError(f"--{flag} must be at least {least}, but it is {value}.")
        if not self.min_length <= self.max_length <= _MOST_TIME_STEPS:
            raise GlassrunError(
                f"--max-length must be from --min-length ({self.min_length}) to "
                f"{_MOST_TIME_STEPS:,}, but it is {self.max_length}."
            )

    def prepare(self, assets: Path) -> None:
        self.features = {
            "inputs": Feature("int8", (None, self.bits + self.markers)),
            "targets": Feature("int8", (None, self.bits + self.answer_markers)),
            "mask": Feature("int8", (None,)),
        }

    def generate(self, split: str) -> Iterator[dict[str, Any]]:
        rng = np.random.default_rng([self.seed, self.splits.index(split)])
        for _ in range(self.train_examples if split == "train" else self.eval_examples):
            inputs, targets, mask = [], [], []
            for shown, answer in self.episodes(rng):
                inputs.append(np.pad(shown, [(0, len(answer)), (0, 0)]))
                targets.append(np.pad(answer, [(len(shown), 0), (0, 0)]))
                mask.append(np.pad(np.ones(len(answer), np.int8), (len(shown), 0)))
            parts = {"inputs": inputs, "targets": targets, "mask": mask}
            yield {name: np.concatenate(arrays) for name, arrays in parts.items()}

    def episodes(self, rng: np.random.Generator) -> list[Episode]:
        raise NotImplementedError

    def _length(self, rng: np.random.Generator) -> int:
        return int(rng.integers(self.min_length, self.max_length + 1))

    def _vectors(self, rng: np.random.Generator, count: int) -> Array:
        return rng.integers(2, size=(count, self.bits), dtype=np.int8)

    def _show(self, vectors: Array) -> Array:
        return np.pad(2 * vectors - 1, [(0, 0), (0, self.markers)])

    def _marker(self, *values: int) -> Array:
        return np.array([[0] * self.bits + list(values)], np.int8)


@register_problem("copy")
@dataclass(kw_only=True)
class Copy(_BitProblem):
    """Repeat a sequence of bit vectors after its end marker."""

    def episodes(self, rng: np.random.Generator) -> list[Episode]:
        vectors = self._vectors(rng, self._length(rng))
        return [(np.concatenate([self._show(vectors), self._marker(1)]), vectors)]


@register_problem("copy_series")
@dataclass(kw_only=True)
class CopySeries(Copy):
    """Copy several sequences in turn, which a small memory can do only by reusing its slots."""

    copies: int = 4
    """The sequences in each example."""
    min_length: int = 5
    max_length: int = 5

    def episodes(self, rng: np.random.Generator) -> list[Episode]:
        return [episode for _ in range(self.copies) for episode in Copy.episodes(self, rng)]


@register_problem("repeat_copy")
@dataclass(kw_only=True)
class RepeatCopy(_BitProblem):
    """Repeat a sequence as many times as its end marker says, and then signal the end."""

    max_length: int = 5
    max_repeats: int = 3

    markers = 2
    answer_markers = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_repeats > 127:
            raise GlassrunError(f"--max-repeats must be at most 127, but it is {self.max_repeats}.")

    def episodes(self, rng: np.random.Generator) -> list[Episode]:
        vectors = self._vectors(rng, self._length(rng))
        repeats = int(rng.integers(1, self.max_repeats + 1))
        answer = np.pad(np.tile(vectors, (repeats, 1)), [(0, 1), (0, 1)])
        answer[-1, -1] = 1
        return [(np.concatenate([self._show(vectors), self._marker(1, repeats)]), answer)]


@register_problem("associative_recall")
@dataclass(kw_only=True)
class AssociativeRecall(_BitProblem):
    """See a list of items and then one of them again, and give the item that followed it."""

    bits: int = 6
    min_length: int = 2
    max_length: int = 6
    item_length: int = 3
    """The vectors in each item."""

    markers = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_length < 2 or self.bits * self.item_length < self.max_length.bit_length():
            raise GlassrunError(
                "A list needs at least 2 items, all different. Raise --min-length to 2, or make "
                f"room for {self.max_length} items with more --bits or a greater --item-length."
            )

    def episodes(self, rng: np.random.Generator) -> list[Episode]:
        count = self._length(rng)
        distinct: dict[bytes, Array] = {}
        while len(distinct) < count:  # an item that came twice would have two successors
            item = self._vectors(rng, self.item_length)
            distinct[item.tobytes()] = item
        items, asked = list(distinct.values()), int(rng.integers(count - 1))
        listed = [part for item in items for part in (self._marker(1, 0), self._show(item))]
        query = [self._marker(0, 1), self._show(items[asked]), self._marker(0, 1)]
        return [(np.concatenate(listed + query), items[asked + 1])]
