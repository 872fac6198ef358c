"""NumPy's .npz files, read in chunks, and the problem `arrays`."""

import math
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from glassrun._data.columns import MAX_CLASSES, OwnColumns, Tally, class_positions, examples
from glassrun._data.kinds import Batch
from glassrun._data.labelled import Regression
from glassrun._data.origins import Origins
from glassrun._data.rounding import watch_rounding
from glassrun._data.split_names import split_named_in, visible
from glassrun._util.errors import GlassrunError, lacking, option, warn
from glassrun.records import Feature

_CHUNK_BYTES = 4 << 20
_MAX_BYTES_AT_ONCE = 1 << 30


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]


class Arrays:
    """The arrays of a .npz file. With `split`, those named for it: x_train is then called x."""

    def __init__(self, path: Path, split: str | None = None) -> None:
        self.path = path
        self.headers: dict[str, Header] = {}
        self._members: dict[str, str] = {}
        with self._open() as archive:
            for member in archive.namelist():
                name = member.removesuffix(".npy")
                its_split, name = split_named_in(name) if split else (None, name)
                if member.endswith(".npy") and its_split == split:
                    with archive.open(member) as file:
                        self.headers[name], self._members[name] = _read_header(file), member

    @contextmanager
    def _open(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except GlassrunError:
            raise
        except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, IsADirectoryError) as error:
            raise GlassrunError(
                f"{self.path} is no sound .npz file ({error}). "
                "Write one with numpy.savez(path, x=inputs, y=labels)."
            ) from None

    def rows(self, names: Collection[str]) -> int:
        """The length that the named arrays share."""
        for name in names:
            if name not in self.headers:
                raise lacking(self.path, "array", name, self.headers)
            if self.headers[name].dtype.kind not in "biufSU":
                raise GlassrunError(
                    f"{self.path}: {name!r} has dtype {self.headers[name].dtype}. Save it as "
                    "numbers or strings; objects would need pickle, which can run code."
                )
        shapes = {name: self.headers[name].shape for name in names}
        if len({shape[:1] for shape in shapes.values()}) > 1 or () in shapes.values():
            raise GlassrunError(
                f"{self.path}: each array needs one row for each example, and the shapes are "
                f"{shapes}. Leave some out with {option('ignore')}."
            )
        return next(iter(shapes.values()), (0,))[0]

    def batches(self, features: Mapping[str, Feature]) -> Iterator[Batch]:
        rows = self.rows(features)
        for name, feature in features.items():
            if (shape := self.headers[name].shape[1:]) != feature.shape:
                raise GlassrunError(
                    f"{self.path}: rows of {name!r} should have shape {feature.shape}, not {shape}."
                )
        step = max(1, min(65536, _CHUNK_BYTES // max(1, *map(self._row_bytes, features))))
        with self._open() as archive, ExitStack() as stack:
            files = [stack.enter_context(archive.open(self._members[name])) for name in features]
            chunks = [self._chunks(*pair, rows, step) for pair in zip(features, files, strict=True)]
            for arrays in zip(*chunks, strict=True):
                yield dict(zip(features, arrays, strict=True))

    def _row_bytes(self, name: str) -> int:
        return math.prod(self.headers[name].shape[1:]) * self.headers[name].dtype.itemsize

    def _chunks(self, name: str, file: IO[bytes], rows: int, step: int) -> Iterator[NDArray[Any]]:
        shape, fortran_order, dtype = _read_header(file)
        at_once = max(1, rows) if fortran_order else step  # Columns-first data has no chunks.
        if at_once * self._row_bytes(name) > _MAX_BYTES_AT_ONCE:
            raise GlassrunError(
                f"{self.path}: {name!r} would be read in pieces past the limit of 1 GiB. "
                "Save it with numpy.ascontiguousarray, and with examples along its first axis."
            )
        for first in range(0, rows, at_once):
            count = min(at_once, rows - first)
            values = np.frombuffer(file.read(count * self._row_bytes(name)), dtype)
            values = values.reshape(count, *shape[1:], order="F" if fortran_order else "C")
            yield from (values[at : at + step] for at in range(0, count, step))


def _read_header(file: IO[bytes]) -> Header:
    if np.lib.format.read_magic(file) == (1, 0):
        return Header(*np.lib.format.read_array_header_1_0(file))
    return Header(*np.lib.format.read_array_header_2_0(file))


def _feature_of(header: Header) -> Feature:
    dtype = {"f": "float32", "S": "string", "U": "string"}.get(header.dtype.kind)
    return Feature(dtype or header.dtype.name, header.shape[1:])


def is_channels_first(shape: tuple[int | None, ...]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3) and shape[2] not in (1, 3, 4)


@dataclass(kw_only=True)
class ArraysProblem(OwnColumns):
    """Your own .npz file, such as x and y, or x_train, y_train, x_test and y_test."""

    name = "arrays"

    def prepare(self, assets: Path) -> None:
        source = Path(self.source)
        paths = self._split_paths(visible(source) if source.is_dir() else ())
        self._arrays = {split: Arrays(path) for split, path in paths.items()}
        within = {split_named_in(name)[0] for name in self._arrays["train"].headers}
        if "train" in within:
            found = {split: Arrays(paths["train"], split) for split in filter(None, within)}
            del self._arrays["train"]
            self._arrays = self._given_splits(found, self._arrays)
        train = self._arrays["train"]
        label, names = self._choose_one("array", train.headers)
        if not self.inputs:
            names = [name for name in names if self._is_input(name)]
        self._label = label
        for split, arrays in [*self._arrays.items()]:
            if label and label not in arrays.headers and set(names) <= arrays.headers.keys():
                self._leave_out(split, self._arrays)
        stored = [*names, label] if label else names
        self._sizes = {split: one.rows(stored) for split, one in self._arrays.items()}
        self._stored = {name: _feature_of(train.headers[name]) for name in stored}
        inputs = {name: self._stored[name] for name in names}
        self._class_values = classes = self._scan_labels(label) if label else None
        target = Feature("float32", self._stored[label].shape if label else ())
        if label and classes:
            target = Feature("int64")
        elif label and self._has_several_classes(label):
            classes = [*range(target.shape[0] or 0)]
        self._set_kind(
            inputs,
            label,
            target,
            classes,
            channels_first=len(names) == 1 and is_channels_first(inputs[names[0]].shape),
        )
        labels = None
        if label and self._holds_out:
            parts = self._labels(label, "train")
            labels = np.concatenate([_few_entries(one, bool(classes)) for one in parts])
            labels = _one_for_each_row(labels) if self._class_values else labels
        batches = _within_float32(train.batches(inputs), train.path)
        self._hold_out(batches, self._sizes["train"], labels, are_classes=bool(classes))

    def _is_input(self, name: str) -> bool:
        header = self._arrays["train"].headers[name]
        if header.dtype.kind in "SU" or not header.shape:
            warn(f"{name!r} is left out: it is no array of numbers with a row for each example.")
        return bool(header.shape) and header.dtype.kind not in "SU"

    def _labels(self, label: str, split: str) -> Iterator[NDArray[Any]]:
        return (batch[label] for batch in self._arrays[split].batches({label: self._stored[label]}))

    def _has_several_classes(self, label: str) -> bool:
        """Rows of 0s and 1s that are not one-hot."""
        several = (
            self.task in (None, "classification")
            and len(self._stored[label].shape) == 1
            and all(np.isin(rows, (0, 1)).all() for rows in self._labels(label, "train"))
        )
        if self.task == "classification" and not several:
            raise GlassrunError(f"{label!r} has several values in a row, and not only 0 and 1.")
        return several

    def _scan_labels(self, label: str) -> list[Any] | None:
        tallies = {split: Tally(MAX_CLASSES) for split in self._arrays}
        for split in self._arrays:
            for labels in self._labels(label, split):
                if (values := _one_for_each_row(labels)) is None:
                    return None
                tallies[split].add(values)
        self._leave_out_withheld(tallies, self._arrays)
        return self._classes(label, tallies)

    def generate(self, split: str) -> Iterator[dict[str, Any]]:
        batches = self._batches(split)
        label = self.kind.label if isinstance(self.kind, Regression) else None
        return examples(watch_rounding(batches, label) if split == "train" else batches)

    def _origins(self, split: str) -> Origins:
        origin = self._origin(split)
        rows, name = self._numbers_in(split, self._sizes[origin]), self._arrays[origin].path.name
        return Origins(size=len(rows), files=[name], unit="index", firsts=rows)

    def _batches(self, split: str) -> Iterator[Batch]:
        origin = self._origin(split)
        arrays = self._arrays[origin]
        batches = _within_float32(arrays.batches(self._stored), arrays.path)
        for batch in self._select(split, batches):
            if self._label and self._class_values:
                values: Any = _one_for_each_row(batch[self._label])
                batch[self._label] = class_positions(values, self._class_values)
            yield batch


def _within_float32(batches: Iterable[Batch], path: Path) -> Iterator[Batch]:
    first = 0
    for batch in batches:
        for name, values in batch.items():
            if values.dtype.kind == "f":
                for place in np.argwhere(abs(values) > np.finfo(np.float32).max)[:1]:
                    raise GlassrunError(
                        f"{path}, row {first + place[0]} of {name!r}: {values[*place]} is too "
                        "large for float32. Correct it, or write NaN for a missing input."
                    )
        first += len(values)
        yield batch


def _few_entries(labels: NDArray[Any], are_classes: bool) -> NDArray[Any]:
    """A label may be as large as a picture."""
    flat = labels.reshape(len(labels), -1)
    return flat if are_classes else flat[:, :: math.ceil(flat.shape[1] / 16)].copy()


def _one_for_each_row(labels: NDArray[Any]) -> NDArray[Any] | None:
    """Labels of shape [rows], [rows, 1] or one-hot as [rows]. None for any others."""
    if math.prod(labels.shape[1:]) == 1:
        return labels.reshape(-1)
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        return np.asarray(labels.argmax(axis=1))
    return None
