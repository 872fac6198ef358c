"""The one rule for text longer than a model's context: when it is full, drop the older half.

Evaluation, scoring and decoding all follow it, so they agree on every token's probability.
"""

from collections.abc import Iterator, Sequence


def first_visible(length: int, context: int | None) -> int:
    """The first of `length` tokens that the model sees when it predicts the next."""
    if context is None or length <= context:
        return 0
    stride = (context + 1) // 2
    return -((context - length) // stride) * stride


def in_view(tokens: Sequence[int], start: int, keeps_first: bool) -> list[int]:
    """Those from `start` on. A model that has a start token keeps it, in place of the oldest."""
    return [tokens[0], *tokens[start + 1 :]] if keeps_first else list(tokens[start:])


def windows(length: int, context: int | None) -> Iterator[tuple[int, int, int]]:
    """Cover `length` positions: a window reads `start:end` and is scored on `scored:end`."""
    scored = 0
    while scored < length:
        start = first_visible(scored + 1, context)
        end = min(length, start + (context or length))
        yield start, scored, end
        scored = end
