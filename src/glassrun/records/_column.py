"""What the kernel makes of a run of records: one column for each feature name."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Ints = NDArray[np.int64]
Buffer = bytes | memoryview

HEADER, FRAMING = 12, 16  # the bytes before a payload, and those around it
NO_KIND, BYTES, FLOAT, INT64 = range(4)  # tf.train.Feature's field numbers
KIND_NAMES = ("untyped", "bytes", "float32", "int64")


class Column(NamedTuple):
    """A cell is one tf.train.Feature: a record's value, or one step of its feature list."""

    rows: Ints  # the records that hold this name, ascending
    steps: Ints | None  # for a feature list, the cells in each of those records
    kinds: Ints  # of each cell
    counts: Ints  # the values in each cell
    kind: int  # what all cells share, or -1
    width: int  # the count that all cells share, or -1
    values: tuple[Array, Array, Array, Array]  # all bytes joined, their sizes, floats, integers


Columns = dict[str, Column]


class MalformedError(Exception):
    """The record at row `args[0]` is neither an Example nor a SequenceExample."""


def starts_of(sizes: Ints) -> Ints:
    """Where each piece starts when they are laid end to end, and then where the last ends."""
    starts = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(out=starts[1:])
    return starts


def split(values: Any, sizes: Ints) -> list[Any]:
    return [values[start:end] for start, end in pairwise(starts_of(sizes).tolist())]


def byte_strings(column: Column) -> list[bytes]:
    return split(column.values[0].tobytes(), column.values[BYTES])


def cell_rows(column: Column) -> Ints:
    return column.rows if column.steps is None else column.rows.repeat(column.steps)


def list_name(name: str, features: Any) -> str:
    """What a feature list is called, given that the context may use the same name."""
    return f"{name}_list" if name in features else name
