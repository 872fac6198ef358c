"""What a reader needs to know of any source: whether it is one, its lengths, and a digest."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glassrun._data.readers.columns import Columns
from glassrun._torch.nested import as_tensor
from glassrun._util.errors import GlassrunError
from glassrun._util.order import Indices


def as_source(given: Any) -> Any:
    """None for what has no length and indexing."""
    source = Columns(given) if isinstance(given, Mapping) else given
    indexable = hasattr(source, "__getitem__") or hasattr(source, "batch")
    return source if indexable and hasattr(source, "__len__") else None


def reads_batches(source: Any) -> bool:
    # A Hugging Face dataset has a `batch` method that does something else.
    has_batch = hasattr(source, "batch") and not hasattr(source, "column_names")
    return bool(getattr(source, "_reads_batches", has_batch))


def reads_ahead(source: Any) -> bool:
    return callable(getattr(source, "read_ahead", None))


def lengths_of(source: Any) -> Indices:
    """Each example's length: that of its longest variable feature."""
    if hasattr(source, "lengths"):
        names = [name for name, one in source.features.items() if one.shape[:1] == (None,)]
        if names:
            return np.asarray(np.max([source.lengths(one) for one in names], 0), np.int64)
    elif any(longest := [_longest(source[index]) for index in range(len(source))]):
        return np.array(longest)
    raise GlassrunError("batch_tokens needs a feature of variable length. Use batch_size.")


def _longest(example: Any) -> int:
    if isinstance(example, Mapping | tuple):
        parts = example.values() if isinstance(example, Mapping) else example
        return max(map(_longest, parts), default=0)
    return len(example) if isinstance(example, list) or getattr(example, "shape", None) else 0


def identity_of(source: Any, most_bytes: int) -> dict[str, Any]:
    """What must stay the same in a source for a run to resume."""
    if not reads_batches(source):
        return {"examples": len(source)}
    rows = source.rows_within(most_bytes) if isinstance(source, Columns) else 16
    spread = np.linspace(0, len(source) - 1, rows).round().astype(np.int64)
    digest = hashlib.sha256()
    for name, values in sorted(source.batch(spread).items()):
        values = as_tensor(values)
        if isinstance(values, Tensor):
            values = values.cpu().flatten().view(torch.uint8).numpy().tobytes()
        digest.update(name.encode() + (values if type(values) is bytes else repr(values).encode()))
    return {"examples": len(source), "sample": digest.hexdigest()[:16]}
