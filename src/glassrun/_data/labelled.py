"""The kinds with a label: one class, several, or numbers."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._data import statistics
from glassrun._data.added import ADDED
from glassrun._data.kinds import ArrayKind, Batch, positions
from glassrun._data.leaks import warn_of_leaks
from glassrun._util.errors import GlassrunError
from glassrun.records import Feature, Records


@dataclass(frozen=True)
class LabelledKind(ArrayKind):
    label: str

    def feature_names(self) -> tuple[str, ...]:
        return (*self.input_names, self.label)

    def model_target(self, batch: Batch) -> NDArray[Any]:
        """The label as the loss takes it, from a batch of stored features."""
        return self._targets(batch[self.label])

    def _targets(self, stored: NDArray[Any]) -> NDArray[Any]:
        return stored.astype(np.float32)

    def _invalid(self, stored: NDArray[Any]) -> tuple[NDArray[np.bool_], str]:
        """Which rows hold a label that the loss cannot take, and what it expects."""
        raise NotImplementedError

    def _describe_labels(self, train: Records) -> dict[str, Any]:
        raise NotImplementedError

    def _arrange(self, batch: Batch) -> Batch:
        return {**super()._arrange(batch), self.label: self.model_target(batch)}

    def _check_records(self, split: str, records: Records, assets: Path) -> None:
        for indices, stored in statistics.one_feature(records, self.label):
            wrong, expected = self._invalid(stored)
            for row in np.flatnonzero(wrong)[:1]:
                raise GlassrunError(
                    f"Example {indices[row]} of the split {split!r} has {self.label!r} = "
                    f"{stored[row : row + 1].tolist()[0]!r}, and a label must be {expected}."
                )

    def _describe(self, train: Records) -> dict[str, Any]:
        if not (described := super()._describe(train)):
            return {}
        return described | self._describe_labels(train)

    def _warn_of_leaks(self, train: Records) -> None:
        others = {*self.texts, *self.dates}  # A date that tells the label decides the split.
        names = [n for n in self.input_names if not train.features[n].shape and n not in others]
        if len(self.input_names) > 1 and names:
            sample = statistics.sample(train, [*names, self.label])
            targets = self._targets(sample.pop(self.label))
            warn_of_leaks(sample, self.label, targets, classes=hasattr(self, "class_names"))


@dataclass(frozen=True)
class Classification(LabelledKind):
    """One class for each example. `classes` is their number, or their names in order.

    The feature `label` holds either the class's position, counted from 0, or its name.
    """

    classes: int | tuple[str, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.classes, int):
            object.__setattr__(self, "classes", tuple(map(str, self.classes)))

    @property
    def class_names(self) -> tuple[str, ...]:
        classes = self.classes
        return tuple(map(str, range(classes))) if isinstance(classes, int) else classes

    def check(self, features: Mapping[str, Feature]) -> None:
        super().check(features)
        shape = tuple(features[self.label].shape)
        if shape not in ((), (1,)):
            raise GlassrunError(
                f"The label {self.label!r} has shape {list(shape)}, and classification needs "
                "shape []: one class for each example. Store the class's position, not one-hot."
            )

    def output_shape(self, features: Mapping[str, Feature]) -> tuple[int, ...]:
        return (len(self.class_names),)

    def _targets(self, stored: NDArray[Any]) -> NDArray[Any]:
        if stored.dtype.kind in "OSUT":
            return positions(stored, self.class_names).reshape(-1)
        return stored.reshape(-1).astype(np.int64)

    def _invalid(self, stored: NDArray[Any]) -> tuple[NDArray[np.bool_], str]:
        count = len(self.class_names)
        with np.errstate(invalid="ignore"):
            targets = self._targets(stored)
        wrong = (targets < 0) | (targets >= count)
        if stored.dtype.kind == "f":
            wrong |= targets != stored.reshape(-1)
        return wrong, f"one of the {count} classes (0 to {count - 1})"

    def _describe_labels(self, train: Records) -> dict[str, Any]:
        counts = np.zeros(len(self.class_names), np.int64)
        for _, stored in statistics.one_feature(train, self.label):
            counts += np.bincount(self._targets(stored), minlength=len(counts))
        return {"class_counts": tuple(counts.tolist())}


@dataclass(frozen=True)
class MultiLabel(LabelledKind):
    """Any number of `classes` for each example. The label holds a 0 or a 1 for each, in order."""

    classes: tuple[str, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "classes", tuple(map(str, self.classes)))

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.classes

    def check(self, features: Mapping[str, Feature]) -> None:
        super().check(features)
        if (shape := tuple(features[self.label].shape)) != (len(self.classes),):
            raise GlassrunError(
                f"The label {self.label!r} has shape {list(shape)}, and needs "
                f"[{len(self.classes)}]: a 0 or a 1 for each class."
            )

    def output_shape(self, features: Mapping[str, Feature]) -> tuple[int, ...]:
        return (len(self.classes),)

    def _invalid(self, stored: NDArray[Any]) -> tuple[NDArray[np.bool_], str]:
        return np.asarray(~np.isin(stored, (0, 1)).all(axis=1)), "a 0 or a 1 for each class"

    def _describe_labels(self, train: Records) -> dict[str, Any]:
        parts = [stored.sum(0, np.int64) for _, stored in statistics.one_feature(train, self.label)]
        return {"class_counts": tuple(np.sum(parts, 0).tolist())}


@dataclass(frozen=True)
class Regression(LabelledKind):
    """A number, or an array of numbers, for each example.

    If the label is a vector, `targets` may give a name to each of its entries.
    """

    _: KW_ONLY
    targets: tuple[str, ...] = field(default=(), metadata=ADDED)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "targets", tuple(self.targets))

    def check(self, features: Mapping[str, Feature]) -> None:
        super().check(features)
        if self.targets and (shape := features[self.label].shape) != (len(self.targets),):
            raise GlassrunError(
                f"The label {self.label!r} has shape {list(shape)}, and there are "
                f"{len(self.targets)} targets."
            )

    def output_shape(self, features: Mapping[str, Feature]) -> tuple[int, ...]:
        return tuple(size or 1 for size in features[self.label].shape)

    def _invalid(self, stored: NDArray[Any]) -> tuple[NDArray[np.bool_], str]:
        return ~np.isfinite(self._targets(stored)).reshape(len(stored), -1).all(axis=1), "finite"

    def _describe_labels(self, train: Records) -> dict[str, Any]:
        width = (train.features[self.label].shape or (1,))[-1] or 1
        stored = (values for _, values in statistics.one_feature(train, self.label))
        mean, std, _ = statistics.moments(self._targets(one).reshape(-1, width) for one in stored)
        return {"label_mean": mean, "label_std": std}
