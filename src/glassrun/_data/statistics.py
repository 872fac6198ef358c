"""The passes that datagen makes over finished records."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._data.spreads import Spread, spread_of
from glassrun._util.order import Indices, permute
from glassrun.records import Records

Numbers = tuple[float, ...]
# Past so many examples or input values, a sample stands for the rest.
_USUAL_ROWS, _MOST_VALUES = 100_000, 200_000_000
_ROWS_AT_ONCE, _VALUES_AT_ONCE = 4096, 1_000_000
_SAMPLE_ROWS, _LARGEST_SPREAD = 5000, 1024


def one_feature(records: Records, name: str) -> Iterator[tuple[Indices, NDArray[Any]]]:
    """Every example's number and value, in chunks."""
    feature = records.features[name]
    alone = Records(records.paths, {name: feature})
    size = math.prod(side or 1 for side in feature.shape)
    rows = min(_ROWS_AT_ONCE, max(1, _VALUES_AT_ONCE // size))
    for start in range(0, len(alone), rows):
        indices = np.arange(start, min(len(alone), start + rows))
        yield indices, alone.batch(indices)[name]


def sample(records: Records, names: Sequence[str]) -> dict[str, NDArray[Any]]:
    """Some features of a few thousand evenly spaced examples."""
    chosen = Records(records.paths, {name: records.features[name] for name in names})
    return chosen.batch(range(0, len(chosen), math.ceil(len(chosen) / _SAMPLE_ROWS)))


def spreads(records: Records, names: Sequence[str]) -> dict[str, Spread]:
    """In a sample. Pictures and other large arrays have none."""
    features = {name: records.features[name] for name in names}
    small = [k for k, one in features.items() if math.prod(one.shape) <= _LARGEST_SPREAD]  # type: ignore[arg-type]
    small = [name for name in small if features[name].encoding != "image"]
    return {name: spread_of(one) for name, one in sample(records, small).items()} if small else {}


def describe_inputs(train: Records, model_input: Callable[[Any], NDArray[Any]]) -> dict[str, Any]:
    """The input's shape and normalisation, as fields of `DataInfo`."""
    shape = model_input(train.batch(np.arange(1))).shape[1:]
    values = max(1, math.prod(shape))
    # The last axis of a grey [height, width] picture is no column or channel.
    width, at_once = 1 if len(shape) == 2 else shape[-1], max(1, _VALUES_AT_ONCE // values)
    most = min(len(train), max(1, _MOST_VALUES // values))
    for count in (min(most, _USUAL_ROWS), most):
        rows = np.sort(permute(0, len(train), np.arange(count)))
        chunks = np.split(rows, range(at_once, count, at_once))
        mean, std, constant = moments(
            model_input(train.batch(k)).reshape(-1, width) for k in chunks
        )
        # A column that is constant in a sample may still vary in the rest.
        if not constant or count == most:
            break
    return {
        "input_shape": shape,
        "mean": mean,
        "std": std,
        "constant": constant * (count == len(train)),
    }


def moments(blocks: Iterable[NDArray[Any]]) -> tuple[Numbers, Numbers, tuple[int, ...]]:
    """Each column's mean and deviation over its finite values, and the constant columns.

    These get the deviation 1, so that it can be divided by.
    """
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
    varies = std > 1e-9 * np.abs(mean)
    constant = tuple(np.flatnonzero(~varies).tolist())
    return tuple(mean.tolist()), tuple(np.where(varies, std, 1.0).tolist()), constant
