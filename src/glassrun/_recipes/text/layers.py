"""The pieces of a pre-norm Transformer with rotary positions."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from glassrun import GlassrunError, KeyValueCache
from glassrun._recipes.text.operations import attend, dropout


class Rotation(NamedTuple):
    """The `[time, head width]` factors that turn queries and keys by their positions."""

    cos: Tensor
    sin: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addcmul(x * self.cos, x.roll(x.shape[-1] // 2, -1), self.sin)


class Source(NamedTuple):
    """An encoder's `[batch, time, width]` output, and its `[batch, 1, 1, time]` real positions."""

    encoded: Tensor
    mask: Tensor


def frequencies(width: int) -> Tensor:
    """`[width]` radians a position: a geometric series, negated in the first half."""
    series = torch.logspace(0, -4, width // 2 + 1)[:-1]
    return torch.cat([-series, series])


class Projection(nn.Linear):
    """A linear map with no bias. Those that start at `zero` make a new stack the identity."""

    def __init__(self, inputs: int, outputs: int, *, zero: bool = False) -> None:
        super().__init__(inputs, outputs, bias=False)
        if zero:
            nn.init.zeros_(self.weight)

    def forward(self, x: Tensor, cache: KeyValueCache | None = None) -> Tensor:
        return F.linear(x, self.weight) if cache is None else cache.linear(x, self.weight)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """`[batch, time, width]` to `[batch, heads, time, width / heads]`."""
    return torch.unflatten(x, 2, (heads, -1)).transpose(1, 2)


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = Projection(width, 3 * width)
        self.output = Projection(width, width, zero=True)

    def forward(
        self, x: Tensor, rotate: Rotation, mask: Tensor | None, cache: KeyValueCache | None
    ) -> Tensor:
        """With no `mask`, each position sees itself and those before it."""
        heads = self.heads
        placed, values = split_heads(self.qkv(self.norm(x), cache), 3 * heads).split(
            [2 * heads, heads], 1
        )
        queries, keys = rotate(placed).chunk(2, 1)
        if cache is None:
            mixed = attend(queries, keys, values, mask)
        else:
            mixed = cache.attend(self, queries, keys, values)
        result: Tensor = self.output(mixed.transpose(1, 2).flatten(2), cache)
        return result


class CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query = Projection(width, width)
        self.key_value = Projection(width, 2 * width)
        self.output = Projection(width, width, zero=True)

    def forward(self, x: Tensor, source: Source, cache: KeyValueCache | None) -> Tensor:
        def project() -> Tensor:
            return split_heads(self.key_value(source.encoded), 2 * self.heads)

        keys, values = (project() if cache is None else cache.once(self, project)).chunk(2, 1)
        queries = split_heads(self.query(self.norm(x), cache), self.heads)
        mixed = attend(queries, keys, values, source.mask)
        result: Tensor = self.output(mixed.transpose(1, 2).flatten(2), cache)
        return result


class FeedForward(nn.Module):
    def __init__(self, width: int, filter_size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.expand = Projection(width, filter_size)
        self.output = Projection(filter_size, width, zero=True)

    def forward(self, x: Tensor, cache: KeyValueCache | None) -> Tensor:
        result: Tensor = self.output(self.expand(self.norm(x), cache).relu(), cache)
        return result


class Block(nn.Module):
    def __init__(
        self, width: int, filter_size: int, heads: int, dropout: float, reads_source: bool
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.attention = SelfAttention(width, heads)
        self.cross_attention = CrossAttention(width, heads) if reads_source else None
        self.feed_forward = FeedForward(width, filter_size)

    def forward(
        self,
        x: Tensor,
        rotate: Rotation,
        mask: Tensor | None,
        source: Source | None,
        cache: KeyValueCache | None,
    ) -> Tensor:
        x = self._add(x, self.attention(x, rotate, mask, cache))
        if self.cross_attention is not None:
            x = self._add(x, self.cross_attention(x, source, cache))
        return self._add(x, self.feed_forward(x, cache))

    def _add(self, x: Tensor, update: Tensor) -> Tensor:
        return x + (dropout(update, self.dropout) if self.training else update)


class Stack(nn.Module):
    """Blocks and a last norm, over `[batch, time, width]`. Causal unless given a `mask`."""

    frequencies: Tensor

    def __init__(
        self,
        layers: int,
        width: int,
        filter_size: int,
        heads: int,
        dropout: float,
        *,
        reads_source: bool = False,
    ) -> None:
        super().__init__()
        if width % (2 * heads):
            raise GlassrunError(
                f"hidden_size ({width}) must be a multiple of twice num_heads ({heads}): "
                "rotary positions turn each head's channels in pairs."
            )
        self.width = width
        self.blocks = nn.ModuleList(
            Block(width, filter_size, heads, dropout, reads_source) for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.register_buffer("frequencies", frequencies(width // heads), persistent=False)

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        source: Source | None = None,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        angles = position_angles(x, self.frequencies, cache)
        rotate = Rotation(angles.cos(), angles.sin())
        for block in self.blocks:
            x = block(x, rotate, mask, source, cache)
        result: Tensor = self.norm(x)
        return result


def position_angles(x: Tensor, frequencies: Tensor, cache: KeyValueCache | None) -> Tensor:
    """`[time, frequencies]` angles for the positions of `x`, which follow those in the cache."""
    start = 0 if cache is None else cache.length
    return torch.arange(start, start + x.shape[1], device=x.device)[:, None] * frequencies
