"""What a model keeps from one decoding step to the next."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from glassrun._base.order import Indices

_CAN_PACK = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


class KeyValueCache:
    """Room for `capacity` positions of keys and values, allocated once for each layer.

        if cache is not None:
            keys, values = cache.extend(self, keys, values)

    `length` counts the positions before those of the present call; whoever calls the model
    advances it. `state` holds any other tensors that change with each token, such as a recurrent
    layer's. Every tensor has one row for each hypothesis on its first axis.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.state: dict[Hashable, Tensor] = {}
        self._constants: dict[Hashable, Tensor] = {}
        self._packed: dict[tuple[Tensor, bool], Tensor] = {}
        # [rows, heads, capacity, width], and which row wrote each of the positions.
        self._buffers: dict[tuple[Hashable, str], Tensor] = {}
        self._writers = np.empty((0, 0), np.int64)

    def extend(self, layer: Hashable, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store `[rows, heads, time, width]` keys and values, and return all of them so far."""
        return self._append((layer, "keys"), keys), self._append((layer, "values"), values)

    def once(self, name: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """A tensor that depends on a row's source alone, such as an encoder's output."""
        if name not in self._constants:
            self._constants[name] = compute()
        return self._constants[name]

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`F.linear` for a large layer, such as the output.

        A processor's matrix library rearranges the weight on every call, which takes longer than
        multiplying a few rows by it. This keeps the rearranged copy.
        """
        plain = x.is_cpu and weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        # The first call has fewer rows than a beam search will, and may be the only one.
        if not (_CAN_PACK and plain and self.length) or torch.is_grad_enabled():
            return F.linear(x, weight, bias)
        rows = x.numel() // x.shape[-1]
        # MKL is the faster for one row, and oneDNN for more.
        library = torch.ops.mkl if rows == 1 else torch.ops.mkldnn
        if (weight, rows == 1) not in self._packed:
            pack = (
                library._mkl_reorder_linear_weight if rows == 1 else library._reorder_linear_weight
            )
            self._packed[weight, rows == 1] = pack(weight.detach(), rows)
        packed = self._packed[weight, rows == 1]
        result: Tensor = (
            library._mkl_linear(x, packed, weight, bias, 1)
            if rows == 1
            else library._linear_pointwise(x, packed, bias, "none", [], "")
        )
        return result

    def select(self, rows: Sequence[int], *, same_sources: bool = False) -> None:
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
        filled = self._buffers[name][:rows].narrow(2, 0, self.length + time)
        filled.narrow(2, self.length, time).copy_(new)
        return filled
