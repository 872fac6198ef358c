"""The sizes of some gradients, which reach the host without anybody waiting for the device."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Readings:
    """Hands over each list of sizes once it has arrived, in the order in which they were taken."""

    def __init__(self, may_wait: bool) -> None:
        self._may_wait = may_wait
        self._waiting = deque[tuple[Any, Any, Callable[[list[float]], None]]]()

    def take(self, tensors: list[Tensor | None], then: Callable[[list[float]], None]) -> None:
        sizes = [None if one is None else _size(one) for one in tensors]
        away = next((one for one in sizes if one is not None and not one.is_cpu), None)
        if away is None or self._may_wait:
            self._waiting.append(([0 if one is None else one.item() for one in sizes], None, then))
        else:
            zero = away.new_zeros(())
            each = [
                zero if one is None else one.to(away.device, non_blocking=True) for one in sizes
            ]
            values, event = torch.stack(each).to("cpu", non_blocking=True), torch.Event(away.device)
            event.record(torch.accelerator.current_stream(away.device))
            self._waiting.append((values, event, then))
        self.deliver()

    def deliver(self) -> None:
        while self._waiting and (self._waiting[0][1] is None or self._waiting[0][1].query()):
            values, _, then = self._waiting.popleft()
            values = values.tolist() if isinstance(values, Tensor) else values
            then([math.inf if math.isnan(one) else one for one in values])


def _size(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = torch.sparse.sum(tensor * tensor) if tensor.is_cpu else tensor.sum()
    is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
    size: Tensor = torch.linalg.vector_norm(tensor, dtype=torch.float32 if is_narrow else None)
    return size.float()
