"""Reads new input of any format as batches of the features that a model was trained on."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from glassrun._data.arrays.arrays import Arrays
from glassrun._data.images.folder import ImageFolder
from glassrun._data.kinds import ArrayKind, Batch, Unlabelled, arrays_of
from glassrun._data.lines import read_lines
from glassrun._data.notation import Notation
from glassrun._data.rows import FieldError, field_of, read_column
from glassrun._data.tables.cells import Dialect
from glassrun._data.tables.settling import settled
from glassrun._data.tables.table import Table
from glassrun._data.tables.totals import leave_out_foot
from glassrun._serving.predict.file_types import holds_records, refuse_remote_file
from glassrun._tasks.tasks import Task
from glassrun._util.errors import GlassrunError, lacking, log, unknown_name
from glassrun.records import Feature, Records
from glassrun.records._files import is_url

# The model's features, and the columns that are passed through to its results.
Pairs = Iterator[tuple[Batch, Batch]]
_TEXT = ("string", "bytes")
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Inputs:
    """Reads the model's `features`, and beside them the columns to `keep` in the results."""

    features: Mapping[str, Feature]
    layout: ArrayKind
    keep: Sequence[str]
    dialect: Dialect
    notations: Mapping[str, Notation]

    @classmethod
    def of(cls, task: Task, keep: Sequence[str] = (), dialect: Dialect | None = None) -> Self:
        features = task.input_features()
        if varying := [name for name, feature in features.items() if None in feature.shape]:
            raise GlassrunError(
                f"The input {varying[0]!r} varies in length, so its results fit no table. In "
                "Python, pass the module and an array of one length: predict(run.load(), array)."
            )
        layout = arrays_of(task.data.kind) or Unlabelled(tuple(features))
        numeric = (k for k, one in features.items() if one.dtype not in _TEXT and not one.shape)
        dates = {k: Notation(is_date=True, day_first=v.day_first) for k, v in layout.dates.items()}
        notations = {**dict.fromkeys(numeric, Notation()), **dates, **task.data.notations}
        return cls(features, layout, keep, dialect or Dialect(), notations)

    def read(self, source: Any) -> Pairs:
        if isinstance(source, Mapping) and all(
            np.isscalar(v) or v is None for v in source.values()
        ):
            source = [source]  # One row, and not a mapping of arrays.
        if isinstance(source, list | tuple) and (
            not source or isinstance(source[0], Mapping | str)
        ):
            return self._rows(source)
        if hasattr(source, "itertuples") and not any(f.shape for f in self.features.values()):
            rows = source.itertuples(index=False, name=None)
            return self._rows(dict(zip(source.columns, row, strict=True)) for row in rows)
        if not isinstance(source, str | os.PathLike):
            return self._memory(source, "The input")
        path = Path(source)
        if is_url(str(source)):
            refuse_remote_file(str(source))
        if is_url(str(source)) or not path.exists():
            return self._records(source)  # A pattern, or else it says that nothing matches.
        if not (path.is_dir() or path.is_file()):
            raise GlassrunError(f"{path} is a pipe or a device. Save the input to a file first.")
        if (images := ImageFolder(path)).files:
            return self._images(path, images)
        if path.is_dir() or holds_records(path):
            return self._records(path)
        if ".txt" in path.suffixes and self.layout.texts == tuple(self.features) and not self.keep:
            return self._rows(read_lines(path, encoding=self.dialect.encoding))
        readers = {".npz": self._npz, ".npy": self._npy}
        if reader := readers.get(path.suffix.lower()):
            return reader(path)
        return self.of_table(self._table(path))

    def _table(self, path: Path) -> Table:
        for name, feature in self.features.items():
            if feature.shape:
                raise GlassrunError(
                    f"{path} is read as a table, and the model takes {name!r}, an array of shape "
                    f"{list(feature.shape)}. Give images, .npy, .npz or TFRecords."
                )
        table = Table(
            path, replace(self.dialect, keeps_empty_rows=True), [*self.features, *self.keep]
        )
        leave_out_foot(table)
        if empty := int((~table.filled_rows()).sum()):
            log.info(f"{path} has {empty:,} empty row(s). Each is answered as one with no values.")
        return table

    def of_table(self, table: Table) -> Pairs:
        table.require([*self.features, *self.keep])
        numeric = self.notations.keys() & self.features.keys()
        notations = {name: settled(table, name, self.notations) for name in sorted(numeric)}
        features = {name: Feature(self._dtype(name)) for name in self.features}
        batches = map(self.layout._respelled, table.batches(features, notations))
        for batch, chunk in zip(batches, table.chunks(), strict=True):
            # Kept cells stay as they are written.
            yield batch, {k: np.array(chunk.column(k)[0].to_pylist(), object) for k in self.keep}

    def _dtype(self, name: str) -> str:
        if name not in self.notations:
            return "string"
        return "float64" if self.notations[name].is_date else "float32"

    def _cells(self, rows: Sequence[Any], first: int, name: str) -> NDArray[Any]:
        if (notation := self.notations.get(name)) is None:
            return read_column(rows, first, name, None)
        notation = replace(notation, decimal=self.dialect.decimal or notation.decimal)
        if order := self.dialect.date_order:
            notation = replace(notation, day_first=order == "dmy")
        return read_column(rows, first, name, notation).astype(self._dtype(name))

    def _rows(self, source: Iterable[Any]) -> Pairs:
        rows, first = iter(source), 0
        while part := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            batch, kept = self.of_rows(part, first), Batch()
            for name in self.keep:
                cells = (
                    field_of(self._named(row, n), n, name) for n, row in enumerate(part, first)
                )
                kept[name] = np.fromiter(cells, object)
            yield batch, kept
            first += len(part)

    def of_rows(self, rows: Sequence[Any], first: int = 0) -> Batch:
        """From dicts, or from bare values for a model that has one input."""
        rows = [self._named(row, number) for number, row in enumerate(rows, first)]
        cells = {name: feature for name, feature in self.features.items() if not feature.shape}
        batch = self.layout._respelled({name: self._cells(rows, first, name) for name in cells})
        for name in self.features.keys() - cells.keys():
            arrays = (self._array(field_of(r, n, name), n, name) for n, r in enumerate(rows, first))
            batch[name] = np.concatenate(list(arrays))
        return batch

    def _named(self, row: Any, number: int) -> Mapping[str, Any]:
        if isinstance(row, Mapping):
            return row
        if len(self.features) > 1:
            fields = ", ".join([*self.features][:20])
            raise FieldError(number, "", f"it must be an object with the fields {fields}.")
        return dict.fromkeys(self.features, row)

    def _array(self, value: Any, row: int, name: str) -> NDArray[Any]:
        feature = self.features[name]
        try:
            array = np.array([value])
            if array.dtype == object and feature.dtype not in _TEXT:
                array = array.astype(float)  # None becomes NaN.
            return _fit("The input", name, array, feature)
        except (ValueError, TypeError, OverflowError):
            cause = f"it must be an array of {feature.dtype} with the shape {list(feature.shape)}."
            raise FieldError(row, name, cause) from None

    def picture(self) -> Feature | None:
        """How to decode a picture for the model, if it takes one."""
        feature, *others = self.features.values()
        shape: Any = feature.shape
        if others or feature.dtype != "uint8" or len(shape) not in (2, 3):
            return None
        picture = (*shape[1:], shape[0]) if self.layout.channels_first else (*shape, 1)[:3]
        if picture[2] not in (1, 3, 4):
            return None
        return Feature("uint8", picture, encoding="image", crop=feature.crop)

    def of_pixels(self, pixels: NDArray[np.uint8]) -> Batch:
        ((name, feature),) = self.features.items()
        shape: Any = feature.shape
        stored = np.moveaxis(pixels, -1, 1) if self.layout.channels_first else pixels
        return {name: stored.reshape(-1, *shape)}

    def _images(self, path: Path, images: ImageFolder) -> Pairs:
        name, feature = next(iter(self.features.items()))
        if (picture := self.picture()) is None:
            raise GlassrunError(
                f"{path} holds images, and the model takes {name!r} as {feature.dtype} of shape "
                f"{list(feature.shape)}, not uint8 pixels. Give the input in the form of the "
                "training data."
            )
        if self.keep:
            raise GlassrunError("Images have no columns to keep. Each result names its file.")
        images.report_others()
        files = iter(images.files)
        for batch in images.batches({name: picture}):
            names = [str(next(files)) for _ in batch[name]]
            yield self.of_pixels(batch[name]), {"file": np.array(names, object)}

    def _records(self, source: Any) -> Pairs:
        found = Records(source).features if self.keep else {}
        for name in self.keep:
            if name not in found:
                raise unknown_name(f"feature in {source}:", name, found)
            if None in found[name].shape:
                raise GlassrunError(f"{name!r} cannot be kept: it varies in length, or is missing.")
        kept = {name: self.features.get(name, found[name]) for name in self.keep}
        for batch in Records(source, {**kept, **self.features}).batches(_ROWS_AT_ONCE, seed=None):
            yield batch, {name: batch[name] for name in self.keep}

    def _npz(self, path: Path) -> Pairs:
        arrays = Arrays(path)
        names = self._stored_names(path, arrays.headers)
        wanted = [*names.values(), *self.keep]
        arrays.rows(dict.fromkeys(wanted))
        as_stored = {name: Feature("float32", arrays.headers[name].shape[1:]) for name in wanted}
        for batch in arrays.batches(as_stored):
            yield self._fitted(path, batch, names)

    def _npy(self, path: Path) -> Pairs:
        try:
            array = np.lib.format.open_memmap(path, mode="r")
        except (ValueError, EOFError) as error:
            raise GlassrunError(
                f"{path} is no sound .npy file of numbers ({error}). Write it with numpy.save."
            ) from None
        return self._memory(array, path)

    def _memory(self, source: Any, place: object) -> Pairs:
        given = source if hasattr(source, "keys") else {"": source}
        names = self._stored_names(place, dict.fromkeys(given.keys()))
        arrays = {name: as_array(given[name]) for name in (*names.values(), *self.keep)}
        if len({len(array) for array in arrays.values()}) > 1:
            lengths = {name: len(array) for name, array in arrays.items()}
            raise GlassrunError(f"{place} needs arrays of one length, and has {lengths}.")
        for first in range(0, len(next(iter(arrays.values()))), _ROWS_AT_ONCE):
            batch = {name: array[first : first + _ROWS_AT_ONCE] for name, array in arrays.items()}
            yield self._fitted(place, batch, names)

    def _stored_names(self, place: object, present: Mapping[str, Any]) -> dict[str, str]:
        """Each feature's array. A model's one input may have any name, if it is alone."""
        candidates = [name for name in present if name not in self.keep]
        alone = len(self.features) == len(candidates) == 1 and self.features.keys() - present.keys()
        names = {name: candidates[0] if alone else name for name in self.features}
        for name in (*names.values(), *self.keep):
            if name not in present:
                raise lacking(place, "array", name, filter(None, present))
        return names

    def _fitted(self, place: object, batch: Batch, names: Mapping[str, str]) -> tuple[Batch, Batch]:
        named = {name: batch[names[name]] for name in self.features}
        for name in (name for name in self.layout.dates if named[name].dtype.kind in "OUM"):
            named[name] = self._cells([{name: one} for one in named[name].astype(str)], 0, name)
        fitted = {k: _fit(place, k, named[k], one) for k, one in self.features.items()}
        return fitted, {name: batch[name] for name in self.keep}


def as_array(values: Any) -> NDArray[Any]:
    array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    if not array.ndim:
        raise GlassrunError(f"An input has one row for each example. Found {values!r:.60}.")
    return array


def _fit(place: object, name: str, values: NDArray[Any], feature: Feature) -> NDArray[Any]:
    """`values` in the feature's shape and dtype, where that changes no meaning."""
    shape: Any = feature.shape
    if [n for n in values.shape[1:] if n != 1] != [n for n in shape if n != 1]:
        raise GlassrunError(
            f"{place}: each row of {name!r} needs the shape {list(shape)}, and the rows have "
            f"{list(values.shape[1:])}. The first axis counts the examples."
        )
    values = values.reshape(len(values), *shape)
    if feature.dtype in _TEXT:
        return values
    if values.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            cast = values.astype(feature.dtype)
        overflows = (np.isinf(cast) & np.isfinite(values)).any()
        if (cast.dtype.kind == "f" and not overflows) or np.array_equal(cast, values):
            return cast
    raise GlassrunError(
        f"{place}: the model takes {name!r} as {feature.dtype}, which cannot hold these values "
        f"of dtype {values.dtype}. Give them as the training data had them, not scaled."
    )
