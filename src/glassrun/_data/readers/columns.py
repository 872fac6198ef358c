"""A dict of arrays as a source of batches."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glassrun._util.errors import GlassrunError
from glassrun._util.order import Indices


class Columns:
    """Read like `Records`."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self.columns = {name: _as_column(values) for name, values in columns.items()}
        self.sizes = {name: len(values) for name, values in self.columns.items()}
        if len(set(self.sizes.values())) > 1:
            raise GlassrunError(f"The arrays must have one length, and have {self.sizes}.")

    def __len__(self) -> int:
        return min(self.sizes.values(), default=0)

    def __getitem__(self, index: int) -> dict[str, Any]:
        # Indexing by a list copies, so that a `map` that works in place cannot spoil the source.
        return {name: values[[index]][0] for name, values in self.columns.items()}

    def rows_within(self, size: int) -> int:
        total = sum(values.nbytes for values in self.columns.values())
        return min(len(self), max(16, len(self) * size // max(1, total)))

    def batch(self, indices: Indices) -> dict[str, Any]:
        return {
            name: values.take(indices, 0)
            if isinstance(values, np.ndarray)
            else values[torch.tensor(indices)]
            for name, values in self.columns.items()
        }


def _as_column(values: Any) -> Any:
    if not isinstance(values, Tensor):
        return np.asarray(values)
    try:
        return values.numpy()  # NumPy gathers a few rows several times as fast.
    except (TypeError, RuntimeError):
        return values.detach()
