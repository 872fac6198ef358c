"""What a problem asks of a model. A kind is plain data, so that a run can store it."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

import glassrun
from glassrun._data import statistics
from glassrun._data.added import ADDED, unused_additions
from glassrun._data.dates import Date
from glassrun._data.distinct import each_of
from glassrun._data.notation import Spellings
from glassrun._util.errors import GlassrunError, unknown_name
from glassrun.records import Feature, Records

KEYWORD = "model:"

Batch = dict[str, NDArray[Any]]
_by_name: dict[str, type["Kind"]] = {}
_spellings = functools.lru_cache(256)(Spellings)


@dataclass(frozen=True)
class Kind:
    """The base class of what a problem asks of a model, such as `Classification`.

    To add a kind, write a subclass that is a frozen dataclass of numbers, text and tuples. A run
    stores its fields under the class's name. Then use `register_task` to join it to the `Task`
    that supplies its loss, metrics, prediction and export.
    """

    _is_one_stream: ClassVar[bool] = False  # Then training does not read the records themselves.

    def __init_subclass__(cls) -> None:
        # A user's name wins, so that a kind which a later release ships breaks no program.
        if cls.__name__ not in _by_name or not cls.__module__.startswith("glassrun."):
            _by_name[cls.__name__] = cls

    def feature_names(self) -> tuple[str, ...]:
        """The features that this kind reads."""
        return ()

    def check(self, features: Mapping[str, Feature]) -> None:
        """Refuse features that this kind cannot use. datagen calls it before it writes."""
        for name in self.feature_names():
            if name not in features:
                raise unknown_name("feature", name, features)

    def output_shape(self, features: Mapping[str, Feature]) -> tuple[int, ...] | None:
        """The shape of the model's output for one example, or None if it is not fixed."""
        return None

    def _check_records(self, split: str, records: Records, assets: Path) -> None:
        """Refuse a finished split that this kind cannot use."""

    def _prepare_reading(self, records: Records, assets: Path) -> None:
        """Fill the caches of a finished split, so that training starts at once."""

    def _describe(self, train: Records) -> dict[str, Any]:
        """What a model needs to know of the training split, as fields of `DataInfo`."""
        return {}

    def _warn_of_leaks(self, train: Records) -> None:
        """Name an input that all but gives the label away."""


@dataclass(frozen=True)
class ArrayKind(Kind):
    """A kind whose model takes one array for each example.

    If `inputs` names one feature, the model gets that feature as it is stored. If it names several,
    they are flattened and joined into one float32 vector. Some features become numbers first:

    - One in `categories` becomes its value's position in that list, or -1 if it is not listed.
    - One in `dates` becomes several numbers, such as the hour and the weekday. The problem `table`
      fills this argument from a file's date columns.
    - One in `texts` becomes its length. A model reads the words through `Recipe.extra_inputs`.

    Set `channels_first` if images are stored as [channels, height, width]. The model always gets
    them with the channels last.
    """

    inputs: str | tuple[str, ...]
    _: KW_ONLY
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    channels_first: bool = False
    texts: tuple[str, ...] = field(default=(), metadata=ADDED)
    dates: Mapping[str, Date] = field(default_factory=dict, metadata=ADDED)

    def __post_init__(self) -> None:
        if not isinstance(self.inputs, str):
            object.__setattr__(self, "inputs", tuple(self.inputs))
        texts: Any = self.texts
        object.__setattr__(self, "texts", (texts,) if isinstance(texts, str) else tuple(texts))

    @property
    def input_names(self) -> tuple[str, ...]:
        return (self.inputs,) if isinstance(self.inputs, str) else self.inputs

    @property
    def input_key(self) -> str:
        """The key of the model's input in the batches that a recipe's loss receives."""
        as_stored = isinstance(self.inputs, str) and not self.texts
        return str(self.inputs) if as_stored else "inputs"

    def feature_names(self) -> tuple[str, ...]:
        return self.input_names

    def check(self, features: Mapping[str, Feature]) -> None:
        super().check(features)
        for name in self.texts:
            if name not in self.input_names or features[name] != Feature("string"):
                raise GlassrunError(f'The text {name!r} must be an input, and a Feature("string").')

    def model_input(self, batch: Batch) -> NDArray[Any]:
        """The model's input, from a batch of stored features."""
        arrays = [self._numbers(name, batch) for name in self.input_names]
        if isinstance(self.inputs, str) and arrays[0].ndim > 1 and not self.dates:
            return np.moveaxis(arrays[0], 1, -1) if self.channels_first else arrays[0]
        columns = [array.reshape(len(array), -1) for array in arrays]
        return np.concatenate(columns, axis=1, dtype=np.float32)

    def category_counts(self, features: Mapping[str, Feature]) -> list[int]:
        """For each column of a joined input, its number of categories, or 0 for a number."""
        return [
            len(self.categories.get(name, ()))
            for name, width in input_widths(self, features).items()
            for _ in range(width)
        ]

    def _respelled(self, batch: Batch) -> Batch:
        """With each category as training wrote it."""
        mended = dict(batch)
        for name in self.categories.keys() & batch.keys():
            if batch[name].ndim == 1 and isinstance(next(iter(batch[name]), None), str):
                mended[name] = each_of(batch[name], _spellings(tuple(self.categories[name])))
        return mended

    def _numbers(self, name: str, batch: Batch) -> NDArray[Any]:
        if name in self.categories:
            return positions(batch[name], self.categories[name])
        if name in self.texts:
            return np.array([len(text) for text in batch[name].tolist()], np.float32)
        if date := self.dates.get(name):
            return date.columns(batch[name], batch[date.since] if date.since else None)
        return batch[name]

    def _arrange(self, batch: Batch) -> Batch:
        """A stored batch as the loss takes it."""
        return {**batch, self.input_key: self.model_input(batch)}

    def _describe(self, train: Records) -> dict[str, Any]:
        if any(None in train.features[name].shape for name in self.feature_names()):
            return {}
        spreads = statistics.spreads(train, [k for k in self.input_names if k not in self.texts])
        each = ((k, v["quantiles"]) for k, v in spreads.items() if not train.features[k].shape)
        medians = {name: found[len(found) // 2] for name, found in each if found}
        # New rows are meant to come later than those of training.
        spreads = {name: one for name, one in spreads.items() if name not in self.dates}
        inputs = statistics.describe_inputs(train, self.model_input)
        return inputs | {"medians": medians, "spreads": spreads}


@dataclass(frozen=True)
class Unlabelled(ArrayKind):
    """Examples with no label, for a model that defines its own loss, such as an autoencoder."""


def arrays_of(kind: Kind | None) -> ArrayKind | None:
    """How stored features become the model's one input, if they do."""
    return kind if isinstance(kind, ArrayKind) else None


def input_widths(kind: ArrayKind, features: Mapping[str, Feature]) -> dict[str, int]:
    return {
        name: len(kind.dates[name].parts)
        if name in kind.dates
        else math.prod(size or 1 for size in features[name].shape)
        for name in kind.input_names
    }


def kind_to_json(kind: Kind) -> dict[str, Any]:
    adapter = TypeAdapter(type(kind))
    fields = adapter.dump_python(kind, mode="json", exclude=unused_additions(kind))
    return {"kind": type(kind).__name__, **fields}


def kind_from_json(stored: Mapping[str, Any]) -> Kind:
    getattr(glassrun, stored["kind"], None)  # A shipped kind loads on first use.
    if stored["kind"] not in _by_name:
        error = unknown_name("kind of problem", stored["kind"], _by_name)
        raise GlassrunError(f"{error} If it is your own, import the file that defines it.")
    return TypeAdapter(_by_name[stored["kind"]]).validate_python(stored)


def positions(values: NDArray[Any], names: Sequence[str]) -> NDArray[np.int64]:
    """Each value's position in `names`, or -1."""
    position = {name: number for number, name in enumerate(names)}

    def place(value: Any) -> int:
        return position.get(
            value.decode(errors="replace") if isinstance(value, bytes) else str(value), -1
        )

    return each_of(values, place, np.int64)
