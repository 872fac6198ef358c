"""A labelled file as records of a run's own features, so that the run can be scored on it."""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._data.columns import class_name, examples, first_few
from glassrun._data.hold_out.keys import row_keys
from glassrun._data.hold_out.sketch import Sketch
from glassrun._data.images.folder import ImageFolder
from glassrun._data.info import DataInfo, is_of_a_table
from glassrun._data.kinds import Batch, positions
from glassrun._data.labelled import Classification, LabelledKind
from glassrun._data.notation import Cell, Spellings
from glassrun._data.tables import labels
from glassrun._data.tables.cells import Dialect
from glassrun._data.tables.table import Table
from glassrun._data.tables.totals import leave_out_foot
from glassrun._runs.run import Run, run_store
from glassrun._serving.predict.file_types import holds_records
from glassrun._serving.predict.inputs import Inputs
from glassrun._tasks.tasks import Task
from glassrun._util.errors import GlassrunError, warn
from glassrun.records import Feature, Records, RecordWriter

_MOST_COMPARED = 200_000


def records_of(source: Path, task: Task, dialect: Dialect, path: Path) -> tuple[Records, int]:
    """Written to `path`. With them comes the number of examples whose class the run lacks."""
    data, kind = task.data, task.data.kind
    if not isinstance(kind, LabelledKind):
        raise GlassrunError("A file can be scored only by a run with a label, or one on chats.")
    if not source.exists():
        raise GlassrunError(f"{source} does not exist. Check the path.")
    features = {name: _undecoded(one) for name, one in task.input_features().items()}
    is_class = isinstance(kind, Classification)
    features[kind.label] = Feature("int64") if is_class else data.features[kind.label]
    unknown: list[Any] = []
    with RecordWriter(path, features) as writer:
        for batch, given in _pairs(source, task, dialect):
            known = np.ones(len(given), bool)
            if isinstance(kind, Classification):
                names = [*map(Spellings(kind.class_names), map(class_name, given.ravel().tolist()))]
                given = positions(np.array(names, object), kind.class_names)
                known = given >= 0
                unknown += [name for name, place in zip(names, given, strict=True) if place < 0]
            whole = {name: batch[name] for name in features if name != kind.label}
            shape: Any = features[kind.label].shape
            whole[kind.label] = given.reshape(len(known), *shape)
            for example in examples([{name: one[known] for name, one in whole.items()}]):
                writer.write(example)
    shown = first_few(sorted({*unknown}))
    if not len(records := Records(path, features)):
        raise GlassrunError(f"{source} has none of the run's classes, but {shown}.")
    if unknown:
        warn(
            f"{len(unknown):,} examples have a class that the run lacks: {shown}. "
            "They count as wrong in the accuracy, and are left out of the other figures."
        )
    return records, len(unknown)


def _undecoded(feature: Feature) -> Feature:
    return Feature(feature.dtype, feature.shape) if feature.encoding == "image" else feature


def _pairs(source: Path, task: Task, dialect: Dialect) -> Iterator[tuple[Batch, NDArray[Any]]]:
    """The inputs and the labels, with classes as the file names them."""
    kind, reading = task.kind, Inputs.of(task, (), dialect)
    if ImageFolder(source).files:
        for batch, kept in reading.read(source):
            folders = (
                Path(file).relative_to(source).parts[:-1] or [source.name] for file in kept["file"]
            )
            yield batch, np.array([parts[0] for parts in folders], object)
    elif source.is_dir() or source.suffix.lower() == ".npz" or holds_records(source):
        are_positions = source.suffix.lower() != ".npz"
        for batch, kept in Inputs.of(task, [kind.label], dialect).read(source):
            given = kept[kind.label]
            if isinstance(kind, Classification) and given[0].size > 1:
                given = np.array(kind.class_names, object)[given.argmax(1)]
            elif isinstance(kind, Classification) and are_positions and given.dtype.kind == "i":
                names = dict(enumerate(kind.class_names))
                given = np.array([names.get(one, one) for one in given.ravel().tolist()], object)
            yield batch, given
    elif is_of_a_table(task.data):
        table, given = _labelled_table(source, task.data, dialect)
        for batch, _ in reading.of_table(table):
            size = len(next(iter(batch.values())))
            yield batch, given[:size]
            given = given[size:]
    else:
        raise GlassrunError(f"{source} is no folder of pictures, no .npz file and no TFRecords.")


def _labelled_table(source: Path, data: DataInfo, dialect: Dialect) -> tuple[Table, NDArray[Any]]:
    kind: Any = data.kind
    separator = data.notations[kind.label].separator if kind.label in data.notations else ""
    is_one = separator or not data.features[kind.label].shape
    names = [kind.label] if is_one else [*(getattr(kind, "targets", ()) or kind.class_names)]
    dialect = dataclasses.replace(dialect, lists={kind.label: separator} if separator else {})
    leave_out_foot(table := Table(source, dialect, [*kind.input_names, *names]))
    table.require(names)
    if separator:
        rows = labels.tags_in(table, kind.label, separator)
        if others := sorted(set().union(*rows) - {*kind.class_names}):
            warn(f"The run lacks these tags, which are not scored: {first_few(others)}.")
        return table, np.array([[tag in row for tag in kind.class_names] for row in rows], np.uint8)
    has_amounts = not hasattr(kind, "class_names")  # Formats 1 and 2 stored no notation to tell by.
    numeric = [
        n
        for n in names
        if n in data.notations or (has_amounts and (is_one or table.columns[n].numeric))
    ]
    labels.keep_labelled({"": table}, names, Cell.EMPTY)
    labels.keep_labelled({"": table}, numeric, Cell.MISSING)

    def column(name: str) -> NDArray[Any]:
        if name in numeric:
            return labels.numbers_in(table, name, data.notations)
        return table.column(name, labels.TEXT) if is_one else labels.truths_in(table, name)

    return table, np.stack([*map(column, names)], 1)


def warn_of_trained_rows(run: Run, records: Records, splits: list[str]) -> None:
    """Unless rows of so few values are bound to come again, or the run's data is gone."""
    kind: Any = run.data.kind
    inputs = {name: run.data.features[name] for name in kind.input_names}
    if sum(run.data.sizes[split] for split in splits) > _MOST_COMPARED:
        return
    place = run_store(run).location  # `run` itself would warn of being scored on `eval`.
    with suppress(GlassrunError):
        learnt = Records(
            [path for split in splits for path in Run(place).records(split).paths], inputs
        )
        sketch = Sketch.of(learnt.batches(256, seed=None), len(learnt), kind.texts)
        given = Records(records.paths, {name: records.features[name] for name in inputs})
        keys = np.concatenate([*map(row_keys, given.batches(256, seed=None))])
        seen = int(np.isin(keys, sketch.keys).sum())
        if sketch.tells_copies and seen > len(keys) / 50:  # Chance may match a few.
            warn(
                f"{seen:,} of these {len(keys):,} examples were trained on, so the scores are "
                "better than new data will get."
            )
