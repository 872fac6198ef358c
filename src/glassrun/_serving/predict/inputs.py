"""Reads new input of any format as batches of the features that a model was trained on."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from glassrun._arrays.arrays import Arrays
from glassrun._datasets.kinds import ArrayKind, Batch, Unlabelled
from glassrun._images.folder import ImageFolder
from glassrun._tables.cells import Cells
from glassrun._tables.table import Table
from glassrun._tasks.tasks import Task
from glassrun._util.errors import GlassrunError, lacking, log, unknown_name
from glassrun.records import Feature, Records
from glassrun.records._column import HEADER
from glassrun.records._files import is_url
from glassrun.records._kernel import kernel

# The model's features, and the columns that are passed through to its results.
Pairs = Iterator[tuple[Batch, Batch]]
_TEXT = ("string", "bytes")
_TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet"}
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Inputs:
    features: Mapping[str, Feature]
    layout: ArrayKind
    keep: Sequence[str]
    decimal: str | None

    @classmethod
    def of(cls, task: Task, keep: Sequence[str] = (), decimal: str | None = None) -> Self:
        features = task.input_features()
        for name in (name for name, feature in features.items() if None in feature.shape):
            raise GlassrunError(
                f"The input {name!r} varies in length, so its results fit no table. In Python, "
                "pass the module and an array of one length: predict(run.load(), array)."
            )
        return cls(features, task._arrays or Unlabelled(tuple(features)), keep, decimal)

    def read(self, source: Any) -> Pairs:
        if not isinstance(source, str | os.PathLike):
            return self._memory(source, "The input")
        path = Path(source)
        if is_url(str(source)) or not path.exists():
            return self._records(source)  # A pattern, or else it says that nothing matches.
        if not (path.is_dir() or path.is_file()):
            raise GlassrunError(f"{path} is a pipe or a device. Save the input to a file first.")
        if (images := ImageFolder(path)).files:
            return self._images(path, images)
        if path.is_dir() or _holds_records(path):
            return self._records(path)
        readers = {".npz": self._npz, ".npy": self._npy}
        return readers.get(path.suffix.lower(), self._table)(path)

    def _table(self, path: Path) -> Pairs:
        for name, feature in self.features.items():
            if feature.shape:
                raise GlassrunError(
                    f"{path} is read as a table, and the model takes {name!r}, an array of shape "
                    f"{list(feature.shape)}. Give images, .npy, .npz or TFRecords."
                )
        table = Table(path, decimal=self.decimal)
        table.require([*self.features, *self.keep])
        cells = iter(Cells(path)) if self.keep else None  # Kept cells stay as they are written.
        dtypes = {k: "string" if f.dtype in _TEXT else "float32" for k, f in self.features.items()}
        for batch in table.batches({name: Feature(dtype) for name, dtype in dtypes.items()}):
            frame = next(cells).reindex(columns=self.keep, fill_value="") if cells else {}
            yield batch, {name: frame[name].to_numpy(object) for name in self.keep}

    def _images(self, path: Path, images: ImageFolder) -> Pairs:
        (name, feature), *others = self.features.items()
        shape: Any = feature.shape
        picture = (*shape[1:], shape[0]) if self.layout.channels_first else (*shape, 1)[:3]
        if others or feature.dtype != "uint8" or len(shape) < 2 or picture[2] not in (1, 3, 4):
            raise GlassrunError(
                f"{path} holds images, and the model takes {name!r} as {feature.dtype} of shape "
                f"{list(shape)}, not uint8 pixels. Give the input in the form of the training data."
            )
        if self.keep:
            raise GlassrunError("Images have no columns to keep. Each result names its file.")
        if images.others:
            count, first = len(images.others), images.others[0]
            log.info(f"Left out the files that are no images ({count:,}), first {first}.")
        done = 0
        for batch in images.batches({name: Feature("uint8", picture, encoding="image")}):
            pixels = np.moveaxis(batch[name], -1, 1) if self.layout.channels_first else batch[name]
            files = np.array(
                [str(file) for file in images.files[done : done + len(pixels)]], object
            )
            yield {name: pixels.reshape(-1, *shape)}, {"file": files}
            done += len(pixels)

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
        fitted = {k: _fit(place, k, batch[names[k]], one) for k, one in self.features.items()}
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
        if cast.dtype.kind == "f" or np.array_equal(cast, values):
            return cast
    raise GlassrunError(
        f"{place}: the model takes {name!r} as {feature.dtype}, which cannot hold these values "
        f"of dtype {values.dtype}. Give them as the training data had them, not scaled."
    )


def _holds_records(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(HEADER)
    compressed = start[:2] in (b"\x1f\x8b", b"x\x01", b"x\x9c", b"x\xda")
    named_as_table = bool(_TABLE_SUFFIXES & {suffix.lower() for suffix in path.suffixes})
    return kernel.find_header(start) == 0 or (
        (compressed or ".tfrecord" in path.name) and not named_as_table
    )
