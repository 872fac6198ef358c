"""A table's rows as records, made column by column."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._data.kinds import Batch
from glassrun._data.tables.values import Strings, arrow, buffers_of, compute
from glassrun.records import Feature
from glassrun.records._writer import _cell, _entry, _field


def encoded(batch: Batch, features: Mapping[str, Feature]) -> list[bytes]:
    """The same bytes that `RecordWriter` makes of each row."""
    if not len(next(iter(batch.values()))):
        return []
    parts = []
    for varies, names in itertools.groupby(
        features, lambda k: features[k].dtype in ("string", "int64")
    ):
        own = {name: features[name] for name in names}
        parts += (
            [_varying(k, batch[k], one) for k, one in own.items()]
            if varies
            else [_fixed(batch, own)]
        )
    sizes = np.sum([np.diff(buffers_of(one)[0]) for one in parts], axis=0)
    heads = _by_value(sizes, lambda size: _field(1, bytes(size)).removesuffix(bytes(size)))
    nothing = arrow().scalar(b"", arrow().large_binary())
    return compute().binary_join_element_wise(heads, *parts, nothing).to_numpy(False).tolist()  # type: ignore[no-any-return]


def _by_value(values: NDArray[Any], function: Callable[[Any], bytes]) -> Strings:
    known = arrow().array(values).dictionary_encode()
    return (
        arrow()
        .array(map(function, known.dictionary.to_pylist()), "large_binary")
        .take(known.indices)
    )


def _varying(name: str, values: NDArray[Any], feature: Feature) -> Strings:
    return _by_value(values, lambda value: _entry(name, _cell(value, feature)))


def _fixed(batch: Batch, features: Mapping[str, Feature]) -> Strings:
    """These types have a fixed size, and the bytes of a value come last in its entry."""
    stored = [
        np.asarray(batch[k], np.dtype(one.dtype).newbyteorder("<")) for k, one in features.items()
    ]
    entries = [
        _entry(k, _cell(values[0], features[k])) for k, values in zip(features, stored, strict=True)
    ]
    rows = np.tile(np.frombuffer(b"".join(entries), np.uint8), (len(stored[0]), 1))
    for values, end in zip(stored, itertools.accumulate(map(len, entries)), strict=True):
        rows[:, end - values[0].nbytes : end].view(values.dtype)[:] = values.reshape(len(rows), -1)
    buffers = [None, *map(arrow().py_buffer, (np.arange(len(rows) + 1) * rows.shape[1], rows))]
    return arrow().Array.from_buffers(arrow().large_binary(), len(rows), buffers)
