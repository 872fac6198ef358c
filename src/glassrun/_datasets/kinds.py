"""What a problem asks of a model. A kind is plain data, so that a run can store it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

import glassrun
from glassrun._util.errors import GlassrunError, unknown_name
from glassrun.records import Feature, Records

Batch = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Kind:
    _by_name: ClassVar[dict[str, type["Kind"]]] = {}

    def __init_subclass__(cls) -> None:
        Kind._by_name[cls.__name__] = cls

    def feature_names(self) -> tuple[str, ...]:
        """The features that this kind reads."""
        return ()

    def _check(self, features: Mapping[str, Feature]) -> None:
        for name in self.feature_names():
            if name not in features:
                raise unknown_name("feature", name, features)

    def _check_records(self, records: Records, assets: Path) -> None:
        """Refuse a finished split that this kind cannot use."""

    def _to_json(self) -> dict[str, Any]:
        fields = TypeAdapter(type(self)).dump_python(self, mode="json")
        return {"kind": type(self).__name__, **fields}

    @staticmethod
    def _from_json(stored: Mapping[str, Any]) -> "Kind":
        # A kind is stored under its class's name, and a shipped one loads on first use.
        getattr(glassrun, stored["kind"], None)
        if stored["kind"] not in Kind._by_name:
            raise unknown_name("kind of problem", stored["kind"], Kind._by_name)
        return TypeAdapter(Kind._by_name[stored["kind"]]).validate_python(stored)


@dataclass(frozen=True)
class ArrayKind(Kind):
    """A kind whose model takes one array for each example.

    One input feature reaches the model as stored. Several are flattened and joined into one
    float32 vector, in which a feature named in `categories` is its value's position in that list
    (-1 if unseen). `channels_first` turns stored [channels, height, width] images channels-last.
    """

    inputs: str | tuple[str, ...]
    _: KW_ONLY
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    channels_first: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.inputs, str):
            object.__setattr__(self, "inputs", tuple(self.inputs))

    @property
    def input_names(self) -> tuple[str, ...]:
        return (self.inputs,) if isinstance(self.inputs, str) else self.inputs

    @property
    def input_key(self) -> str:
        """Where an arranged batch holds the model's input."""
        return self.inputs if isinstance(self.inputs, str) else "inputs"

    def feature_names(self) -> tuple[str, ...]:
        return self.input_names

    def model_input(self, batch: Batch) -> NDArray[Any]:
        """The model's input, from a batch of stored features."""
        arrays = [
            positions(batch[name], self.categories[name])
            if name in self.categories
            else batch[name]
            for name in self.input_names
        ]
        if isinstance(self.inputs, str) and arrays[0].ndim > 1:
            return np.moveaxis(arrays[0], 1, -1) if self.channels_first else arrays[0]
        columns = [array.reshape(len(array), -1) for array in arrays]
        return np.concatenate(columns, axis=1, dtype=np.float32)

    def _arrange(self, batch: Batch) -> Batch:
        """A stored batch as the loss takes it."""
        return {**batch, self.input_key: self.model_input(batch)}


@dataclass(frozen=True)
class Unlabelled(ArrayKind):
    """Inputs alone, for models that bring their own loss."""


@dataclass(frozen=True)
class LabelledKind(ArrayKind):
    label: str

    def feature_names(self) -> tuple[str, ...]:
        return (*self.input_names, self.label)

    def _targets(self, stored: NDArray[Any]) -> NDArray[Any]:
        raise NotImplementedError

    def _invalid(self, stored: NDArray[Any]) -> tuple[NDArray[np.bool_], str]:
        """Which rows hold a label that the loss cannot take, and what it expects."""
        raise NotImplementedError

    def _arrange(self, batch: Batch) -> Batch:
        return {**super()._arrange(batch), self.label: self._targets(batch[self.label])}


@dataclass(frozen=True)
class Classification(LabelledKind):
    """One class for each example. `classes` is their number, or their names in order.

    The label is stored as a class's position, or as its name.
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

    def _check(self, features: Mapping[str, Feature]) -> None:
        super()._check(features)
        shape = tuple(features[self.label].shape)
        if shape not in ((), (1,)):
            raise GlassrunError(
                f"The label {self.label!r} has shape {list(shape)}, and classification needs "
                "shape []: one class for each example. Store the class's position, not one-hot."
            )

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


@dataclass(frozen=True)
class Regression(LabelledKind):
    """A number, or an array of numbers, for each example."""

    def _targets(self, stored: NDArray[Any]) -> NDArray[Any]:
        return stored.astype(np.float32)

    def _invalid(self, stored: NDArray[Any]) -> tuple[NDArray[np.bool_], str]:
        return ~np.isfinite(self._targets(stored)).reshape(len(stored), -1).all(axis=1), "finite"


def positions(values: NDArray[Any], names: Sequence[str]) -> NDArray[np.int64]:
    """Each value's position in `names`, or -1."""
    position = {name: number for number, name in enumerate(names)}
    texts = (
        value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        for value in values.ravel().tolist()
    )
    return np.array([position.get(text, -1) for text in texts], np.int64).reshape(values.shape)
