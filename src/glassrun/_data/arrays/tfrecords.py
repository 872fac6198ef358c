"""The problem `tfrecords`: files that other tools wrote, used where they are."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from glassrun._data.added import ADDED
from glassrun._data.arrays.arrays import is_channels_first
from glassrun._data.columns import (
    MAX_CATEGORIES,
    MAX_CLASSES,
    OwnColumns,
    examples,
    tallied,
)
from glassrun._data.images.folder import image_feature
from glassrun._data.kinds import Batch
from glassrun._data.rounding import watch_rounding
from glassrun._data.split_names import find_splits
from glassrun._data.statistics import one_feature
from glassrun._util.errors import GlassrunError, log, option, warn
from glassrun._util.order import permute
from glassrun.records import Feature, Records
from glassrun.records._files import find_files
from glassrun.records._images import image_shape

_FILES_TO_SPLIT_BY = 10
_SAMPLE = 200


@dataclass(kw_only=True)
class TFRecordsProblem(OwnColumns):
    """Your own TFRecord files, those of TFDS and easy-tensorflow among them.

    Words in the files' names, such as train and test, say which split each belongs to. If an
    input is stored flat, give its `shape`.
    """

    source: Path | str | tuple[str, ...]  # type: ignore[assignment]
    """Files, a folder, a pattern or a URL. Their names or folders tell the splits."""
    shape: tuple[int, ...] | str = ()
    """The shape of one input that is stored flat, as 32,32,3."""
    image_size: int | None = None
    """The side of the square that pictures are fitted to. Default: that of a typical one."""
    max_image_size: int = field(default=224, metadata=ADDED)
    """The most that the default side may be."""
    copy_records: bool = field(default=False, metadata=ADDED)
    """Copy the records into the data directory, even where they could stay in place."""

    name = "tfrecords"

    def prepare(self, assets: Path) -> None:
        self._files = self._find_splits()
        train = Records(self._files["train"])
        if not len(train):
            raise GlassrunError(f"{self.source} holds no records to train on.")
        label, names = self._choose_one("feature", train.features)
        inputs = self._choose_inputs(train, names)
        target, classes = self._describe_label(train, label) if label else (Feature("int64"), None)
        is_small = label and self._holds_out and math.prod(n or 1 for n in target.shape) <= 1000
        labels = self._training_labels(label, target) if label and is_small else None
        if inputs:
            batches = self._batches("train", _undecoded(inputs))
            self._hold_out(batches, len(train), labels, are_classes=bool(classes))

        texts = {name: feature for name, feature in inputs.items() if feature.dtype == "bytes"}
        tallies = tallied(self._batches("train", texts), texts, MAX_CATEGORIES) if texts else {}
        categories = self._categories(tallies, ())
        inputs = {n: one for n, one in inputs.items() if n not in texts or n in categories}
        first = len(inputs) == 1 and is_channels_first(next(iter(inputs.values())).shape)
        self._set_kind(inputs, label, target, classes, categories=categories, channels_first=first)

    def _find_splits(self) -> dict[str, list[str]]:
        named = find_splits(file.path for file in find_files(self.source))
        found = {split: paths for split, paths in named.items() if split}
        if others := named.get(None):
            warn(f"Left out the files that name no split ({len(others)}), first {others[0]}.")
        flagged = self._flagged_sources().items()
        files = self._given_splits(found, {s: [f.path for f in find_files(p)] for s, p in flagged})
        apart = {path for split, _ in flagged for path in files[split]}
        files["train"] = shards = [path for path in files["train"] if path not in apart]
        if self._holds_out and len(shards) >= _FILES_TO_SPLIT_BY and not self.stratify:
            places = permute(self._split_key(), len(shards), np.arange(len(shards)))
            count = min(len(shards) - 1, max(1, round(len(shards) * self._share(len(shards)))))
            for split, chosen in (("train", places >= count), ("eval", places < count)):
                files[split] = [shards[number] for number in np.flatnonzero(chosen)]
            self._holds_out = False
            log.info(f"{len(files['eval'])} of the {len(shards)} files are held out for eval.")
        elif self._holds_out:
            log.info(
                f"The records are copied, to split them. With {option('eval_source')} "
                "they stay in place."
            )
        return files

    def _choose_inputs(self, train: Records, names: list[str]) -> dict[str, Feature]:
        """An image alone if there is one, and otherwise all features of a fixed size."""
        sample = Records(train.paths, {name: train.features[name] for name in names}).batch(
            np.linspace(0, len(train) - 1, min(len(train), _SAMPLE)).astype(int)
        )
        images = {name: self._as_image(name, sample[name], len(names) == 1) for name in names}
        if found := {name: feature for name, feature in images.items() if feature}:
            if len(found) > 1:
                raise GlassrunError(
                    f"Choose one image with {option('inputs')}: {', '.join(found)}."
                )
            return found
        if self.shape:
            raise GlassrunError(
                f"No feature fits {option('shape')} {self.shape}. Name it with {option('inputs')}."
            )
        fixed = {n: train.features[n] for n in names if None not in train.features[n].shape}
        if varying := [name for name in names if name not in fixed]:
            warn(
                f"Left out the features that vary in length, or are missing: {', '.join(varying)}."
            )
        list(watch_rounding([{name: sample[name] for name in fixed}], None))
        return fixed

    def _as_image(self, name: str, values: Any, alone: bool) -> Feature | None:
        """The feature, if it is an encoded image or an array stored flat."""
        if values.dtype == object:
            if values.ndim > 1:
                return None
            try:
                return image_feature(
                    [image_shape(value) for value in values], self.image_size, self.max_image_size
                )
            except GlassrunError as error:
                if str(error).startswith((option("image_size"), option("max_image_size"))):
                    raise
            dtype, size = "uint8", len(values[0]) if len({*map(len, values)}) == 1 else 0
        else:
            dtype, size = values.dtype.name, math.prod(values.shape[1:])
        if self.shape:
            shape = self._given_shape()
            if dtype == "uint8" and size == 4 * math.prod(shape):
                return Feature("float32", shape, encoding="raw")
            return Feature(dtype, shape) if size == math.prod(shape) else None
        if (name, dtype, size) == ("image", "int64", 3072):  # as easy-tensorflow stores CIFAR
            log.info(f"'image' is read as [3, 32, 32], channels first (see {option('shape')}).")
            return Feature("uint8", (3, 32, 32))
        if dtype != "uint8" or size < 64:
            return None
        for channels in (1, 3):
            if channels * (side := math.isqrt(size // channels)) ** 2 == size:
                log.info(
                    f"{name!r} is read as uint8 [{side}, {side}, {channels}] (see "
                    f"{option('shape')})."
                )
                return Feature("uint8", (side, side, channels))
        if alone:
            raise GlassrunError(
                f"{name!r} holds {size:,} raw bytes. Give their {option('shape')}, as 48,32,3."
            )
        return None

    def _given_shape(self) -> tuple[int, ...]:
        sizes = self.shape.strip("[]()").split(",") if isinstance(self.shape, str) else self.shape
        if not all(str(size).strip().isdecimal() for size in sizes):
            raise GlassrunError(
                f"{option('shape')} is a list of sizes, as 32,32,3. Found {self.shape!r}."
            )
        return tuple(map(int, sizes))

    def _describe_label(self, train: Records, label: str) -> tuple[Feature, list[Any] | None]:
        feature = train.features[label]
        if None in feature.shape:
            raise GlassrunError(f"The label {label!r} is missing at times, or varies in length.")
        for split in self._files.keys() - {"train"}:
            if label not in Records(self._files[split]).features:
                self._leave_out(split, self._files)
        if feature.shape:
            return feature, None
        tallies = {
            split: tallied(self._batches(split, {label: feature}), [label], MAX_CLASSES)[label]
            for split in self._files
        }
        self._leave_out_withheld(tallies, self._files)
        # TFDS keeps the names of the classes beside its shards.
        names = Path(train.paths[0]).with_name(f"{label.replace('/', '-')}.labels.txt")
        if feature.dtype == "int64" and self.task != "regression" and names.is_file():
            return feature, names.read_text(encoding="utf-8").splitlines()
        classes = self._classes(label, tallies)
        if classes is None or feature.dtype == "bytes":
            return feature, classes
        if not 0 <= classes[0] <= classes[-1] < MAX_CLASSES:
            raise GlassrunError(
                f"Classes in TFRecords count from 0, and {label!r} runs from {classes[0]} to "
                f"{classes[-1]}. Renumber them, or pass {option('task', 'regression')}."
            )
        return feature, [*range(int(classes[-1]) + 1)]

    def _training_labels(self, label: str, feature: Feature) -> Any:
        chunks = one_feature(Records(self._files["train"], {label: feature}), label)
        return np.concatenate([values for _, values in chunks])

    def _batches(self, split: str, features: dict[str, Feature]) -> Iterator[Batch]:
        records = Records(self._files[self._origin(split)], features)
        return self._select(split, records.batches(1024, seed=None))

    def existing(self, split: str) -> list[str] | None:
        copied = self.copy_records or (self._holds_out and split != "test")
        return None if copied else self._files[split]

    def generate(self, split: str) -> Iterator[dict[str, Any]]:
        return examples(self._batches(split, _undecoded(self.features)))


def _undecoded(features: Mapping[str, Feature]) -> dict[str, Feature]:
    return {n: Feature("bytes") if one.encoding == "image" else one for n, one in features.items()}
