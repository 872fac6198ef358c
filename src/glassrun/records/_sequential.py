"""Streaming reads, which need no index and no schema."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from glassrun.records._column import (
    BYTES,
    FLOAT,
    HEADER,
    INT64,
    NO_KIND,
    Column,
    MalformedError,
    byte_strings,
    list_name,
    split,
)
from glassrun.records._files import Options, Source, find_files
from glassrun.records._kernel import kernel
from glassrun.records._stream import MAX_RECORD_BYTES, Run, Skipped, Stream

NOT_AN_EXAMPLE = (
    "this is neither a tf.Example nor a SequenceExample. "
    "read_records and Records.raw give the bytes of any record."
)


def read_records(
    path: Source,
    *,
    skip_bad: bool = False,
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
) -> Iterator[bytes]:
    """The bytes of each record, in order."""
    for _, run in runs(path, skip_bad, max_record_bytes, storage_options):
        yield from payloads(run)


def read_examples(
    path: Source,
    *,
    skip_bad: bool = False,
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
) -> Iterator[dict[str, Any]]:
    """Each record as stored: {name: int64 array | float32 array | list of bytes}.

    A SequenceExample's feature list is a list of those, one for each step.
    """
    for name, run in runs(path, skip_bad, max_record_bytes, storage_options):
        try:
            yield from stored_examples(run)
        except MalformedError as error:
            row = error.args[0]
            yield from stored_examples(run._replace(bounds=run.bounds[: row + 1]))
            raise run.fault(row, NOT_AN_EXAMPLE).error(name) from None


def runs(source: Source, skip_bad: bool, limit: int, options: Options) -> Iterator[tuple[str, Run]]:
    for file in find_files(source, options):
        skipped = Skipped()
        for run in Stream(file, limit, skipped.add if skip_bad else None):
            yield file.path, run
        skipped.announce(file.path)


def payloads(run: Run) -> Iterator[bytes]:
    data = bytes(run.data[: run.bounds[-1]])
    return (data[start + HEADER : end - 4] for start, end in pairwise(run.bounds.tolist()))


def stored_examples(run: Run) -> list[dict[str, Any]]:
    features, lists = kernel.parse(run.data, run.bounds)
    examples: list[dict[str, Any]] = [{} for _ in run.bounds[1:]]
    for name, column in features.items():
        for row, cell in zip(column.rows.tolist(), _cells(column), strict=True):
            examples[row][name] = cell
    for name, column in lists.items():
        assert column.steps is not None
        for row, steps in zip(column.rows, split(_cells(column), column.steps), strict=True):
            examples[row][list_name(name, examples[row])] = steps
    return examples


def _cells(column: Column) -> list[Any]:
    values = {NO_KIND: [], BYTES: byte_strings(column)}
    values |= {kind: column.values[kind] for kind in (FLOAT, INT64)}  # type: ignore[misc]
    if column.kind >= 0:
        return split(values[column.kind], column.counts)
    cells = {
        kind: iter(split(values[kind], column.counts[column.kinds == kind])) for kind in values
    }
    return [next(cells[kind]) for kind in column.kinds.tolist()]
