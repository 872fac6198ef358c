"""The joined input of an `ArrayKind`: making one up, and taking one apart."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._data.info import DataInfo
from glassrun._data.kinds import ArrayKind, Batch, input_widths
from glassrun.records import Feature

_TIME_STEPS = 4
_SENTENCE = "a made-up sentence of a few short words stands in for the text"


def made_up(
    kind: ArrayKind, data: DataInfo, count: int, length: int | None
) -> tuple[Batch, NDArray[Any]]:
    """Stored features, and model inputs with the training data's mean and deviation."""
    random, stored = np.random.default_rng(0), Batch()
    for name in kind.input_names:
        feature = data.features[name]
        shape = (count, *(size or length or _TIME_STEPS for size in feature.shape))
        if name in kind.categories:
            stored[name] = random.choice([*kind.categories[name], "\0unseen"], shape)
        elif name in kind.texts:
            texts = [
                " ".join(random.choice(_SENTENCE.split(), 4 + row % 9)) for row in range(count)
            ]
            stored[name] = np.array(texts, object)
        else:
            stored[name] = np.zeros(shape, feature.dtype)
    rows = kind.model_input(stored)
    noise = random.standard_normal(rows.shape) * (data.std or 1) + (data.mean or 0)
    if rows.dtype.kind in "iu":
        noise = noise.round().clip(np.iinfo(rows.dtype).min, np.iinfo(rows.dtype).max)
    if kind.categories:
        noise = np.where(np.array(kind.category_counts(data.features)) > 0, rows, noise)
    rows = noise.astype(rows.dtype)
    return stored, np.moveaxis(rows, -1, 1) if kind.channels_first else rows


def as_stored(kind: ArrayKind, features: Mapping[str, Feature], values: NDArray[Any]) -> Batch:
    """Undo `model_input`: a column for each feature, and categories by name."""
    if isinstance(kind.inputs, str) and not (kind.categories or kind.dates):
        return {"reconstruction": np.moveaxis(values, -1, 1) if kind.channels_first else values}
    columns, first = Batch(), 0
    for name, width in input_widths(kind, features).items():
        part, first = values[:, first : first + width], first + width
        if date := kind.dates.get(name):
            columns |= {f"{name}.{one}": part[:, at] for at, one in enumerate(date.parts)}
            continue
        shape: Any = features[name].shape
        columns[name] = part.reshape(-1, *shape)
        if known := kind.categories.get(name):
            chosen = np.nan_to_num(columns[name]).round().clip(0, len(known) - 1).astype(int)
            columns[name] = np.array(known, object)[chosen]
    return {f"reconstruction.{name}": column for name, column in columns.items()}
