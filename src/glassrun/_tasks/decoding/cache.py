"""What a model keeps from one decoding step to the next."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from glassrun._torch import private
from glassrun._util.errors import GlassrunError
from glassrun._util.order import Indices

Layouts = dict[tuple[Tensor, bool], Tensor]

_MANY_PRODUCTS = 1 << 18  # Below this, calling oneDNN costs more than it saves.
_MANY_HEADS = 128


class KeyValueCache:
    """Room for `capacity` positions of keys and values, allocated once for each layer.

        if cache is not None:
            mixed = cache.attend(self, queries, keys, values)

    `length` counts the positions before those of the present call; whoever calls the model
    advances it. `state` holds any other tensors that change with each token, such as a recurrent
    layer's. Every tensor has one row for each hypothesis on its first axis.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.state: dict[Hashable, Tensor] = {}
        self._constants: dict[Hashable, Tensor] = {}
        self._layouts: Layouts = {}
        # [rows, heads, capacity, width], and which row wrote each of the positions.
        self._buffers: dict[tuple[Hashable, str], Tensor] = {}
        self._writers = np.empty((0, 0), np.int64)

    def extend(self, layer: Hashable, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store `[rows, heads, time, width]` keys and values, and return all of them so far."""
        return self._append((layer, "keys"), keys), self._append((layer, "values"), values)

    def attend(self, layer: Hashable, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """`extend`, then causal scaled dot-product attention of the new positions over all."""
        keys, values = self.extend(layer, keys, values)
        rows, heads, time, width = queries.shape
        if time > 1:
            # `is_causal` would line the new queries up with the oldest keys.
            mask = keys.new_ones(time, keys.shape[2], dtype=torch.bool).tril(self.length)
            return F.scaled_dot_product_attention(queries, keys, values, mask)
        if rows * heads < _MANY_HEADS or not values.is_cpu or values.dtype != torch.float32:
            return F.scaled_dot_product_attention(queries, keys, values)
        # One weighted look-up takes half the time of a small matrix product for every head.
        weights = (queries * width**-0.5 @ keys.mT).softmax(3).view(rows * heads, -1)
        slots = torch.arange(rows * heads)[:, None] * self.capacity + torch.arange(self.length + 1)
        table = self._buffers[layer, "values"].flatten(0, 2)
        mixed = F.embedding_bag(slots, table, mode="sum", per_sample_weights=weights)
        return mixed.view(rows, heads, 1, -1)

    def once(self, name: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """A tensor that depends on a row's source alone, such as an encoder's output."""
        if name not in self._constants:
            self._constants[name] = compute()
        return self._constants[name]

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`F.linear`, with a copy of `weight` laid out for multiplying few rows.

        Given so few, a processor spends longer fetching and rearranging weights than using them.
        """
        plain = x.is_cpu and weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not plain or torch.is_grad_enabled():
            return F.linear(x, weight, bias)
        large = len(x) > 2 and len(x) * weight.numel() >= _MANY_PRODUCTS
        if large and (blocked := private.blocked_linear()):
            lay_out, multiply = blocked
            if (copy := self._layouts.get((weight, True))) is None:
                copy = self._layouts[weight, True] = lay_out(weight.detach(), len(x))
            return multiply(x, copy, bias, "none", [], "")
        if (copy := self._layouts.get((weight, False))) is None:
            copy = self._layouts[weight, False] = weight.T.contiguous().T
        return F.linear(x, copy, bias)

    def _select(self, rows: Sequence[int], *, same_sources: bool = False) -> None:
        """Let row `i` go on from what was row `rows[i]`."""
        rows = list(rows)
        self.state = {name: tensor[rows] for name, tensor in self.state.items()}
        if not same_sources:
            self._constants = {name: tensor[rows] for name, tensor in self._constants.items()}
        if not self._buffers:
            return
        origins, targets, positions = self._changes(np.array(rows))
        for name, buffer in self._buffers.items():
            if len(buffer) < len(rows):
                self._buffers[name] = buffer.new_empty(len(rows), *buffer.shape[1:])
                self._buffers[name][: len(buffer), :, : self.length] = buffer[:, :, : self.length]
            self._buffers[name][targets, :, positions] = buffer[origins, :, positions]

    def _changes(self, rows: Indices) -> tuple[Tensor, ...]:
        """The rows to copy from and to, and at which positions.

        The beams of a line share most of their past, and that can stay where it is.
        """
        count, known = self._writers.shape
        old = np.full((max(count, len(rows)), self.length), -1)
        old[:count, :known] = self._writers
        old[:count, known:] = np.arange(count)[:, None]
        self._writers = old[rows]
        targets, positions = np.nonzero(self._writers != old[: len(rows)])
        device = next(iter(self._buffers.values())).device
        return torch.from_numpy(np.stack([rows[targets], targets, positions])).to(device).unbind()

    def _append(self, name: tuple[Hashable, str], new: Tensor) -> Tensor:
        rows, heads, time, width = new.shape
        if not self._buffers:
            self._writers = np.empty((rows, 0), np.int64)
        if name not in self._buffers:
            self._buffers[name] = new.new_empty(rows, heads, self.capacity, width)
        buffer, end = self._buffers[name], self.length + time
        if end > self.capacity:
            raise GlassrunError(f"The cache has room for {self.capacity} positions, not for {end}.")
        buffer[:rows, :, self.length : end] = new
        return buffer[:rows, :, :end]
