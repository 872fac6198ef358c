"""The passes that datagen makes over finished records: label checks and normalisation."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._datasets.kinds import ArrayKind, LabelledKind, Regression
from glassrun._util.errors import GlassrunError
from glassrun.records import Records

# Past this many input values, evenly spaced examples stand for the rest.
_MOST_VALUES = 200_000_000
_VALUES_AT_ONCE = 1_000_000


def check_labels(kind: LabelledKind, split: str, records: Records) -> None:
    labels = Records(records.paths, {kind.label: records.features[kind.label]})
    for indices in _chunks(len(labels), 4096):
        stored = labels.batch(indices)[kind.label]
        wrong, expected = kind._invalid(stored)
        if wrong.any():
            row = int(wrong.argmax())
            raise GlassrunError(
                f"Example {indices[row]} of the split {split!r} has {kind.label!r} = "
                f"{stored[row : row + 1].tolist()[0]!r}, and a label must be {expected}."
            )


def describe_inputs(kind: ArrayKind, train: Records) -> dict[str, Any]:
    """The input's shape and normalisation, as fields of `DataInfo`."""
    if any(None in train.features[name].shape for name in kind.feature_names()):
        return {}
    shape = kind.model_input(train.batch(np.arange(1))).shape[1:]
    values = max(1, math.prod(shape))
    stride = math.ceil(len(train) * values / _MOST_VALUES)
    chunks = [*_chunks(len(train), max(1, _VALUES_AT_ONCE // values), stride)]

    def columns(key: str, width: int) -> Iterator[NDArray[Any]]:
        return (kind._arrange(train.batch(chunk))[key].reshape(-1, width) for chunk in chunks)

    described: dict[str, Any] = {"input_shape": shape}
    # The last axis of a grey [height, width] picture is no column or channel.
    width = 1 if len(shape) == 2 else shape[-1]
    described["mean"], described["std"] = _moments(columns(kind.input_key, width))
    if isinstance(kind, Regression):
        label_width = (train.features[kind.label].shape or (1,))[-1] or 1
        described["label_mean"], described["label_std"] = _moments(columns(kind.label, label_width))
    return described


def _chunks(size: int, rows: int, stride: int = 1) -> Iterator[range]:
    for start in range(0, size, rows * stride):
        yield range(start, min(size, start + rows * stride), stride)


def _moments(blocks: Iterable[NDArray[Any]]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each column's mean and deviation over its finite values. A constant one has deviation 1."""
    count = mean = squares = np.zeros(1)
    for block in blocks:
        columns = np.ascontiguousarray(block.T, np.float64)
        finite = np.isfinite(columns)
        added = finite.sum(axis=1)
        block_mean = columns.sum(axis=1, where=finite) / np.maximum(added, 1)
        share = added / np.maximum(count + added, 1)
        squares = squares + np.square(columns - block_mean[:, None]).sum(axis=1, where=finite)
        squares += np.square(block_mean - mean) * count * share
        mean, count = mean + (block_mean - mean) * share, count + added
    std = np.sqrt(squares / np.maximum(count, 1))
    return tuple(mean.tolist()), tuple(np.where(std > 1e-9 * np.abs(mean), std, 1.0).tolist())
