"""What the examples of a batch may be sliced by."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from glassrun._core.batch import Batch
from glassrun._core.program import Setup
from glassrun._data.kinds import arrays_of
from glassrun.debug._criteria import features_of

LENGTH = "the length of "
_WIDEST, _LONGEST_WORD = 200, 60


def columns_in(batch: Batch, setup: Setup, label: str | None) -> dict[str, NDArray[Any]]:
    """Numbers, or text as objects. Only those that every batch gives are of use."""
    features = {name: one for name, one in features_of(batch.data) if name != label}
    if kind := arrays_of(setup.kind):
        features = {name: features[name] for name in kind.input_names if name in features}
    columns: dict[str, NDArray[Any]] = {}
    for name, values in features.items():
        if isinstance(values, list | tuple) and len(values) == batch.rows:
            is_category = name in kind.categories if kind else True
            if is_category and (kind or max(map(len, values)) <= _LONGEST_WORD):
                columns[name] = np.array([*map(str, values)], object)
            if not (kind and is_category):
                columns[LENGTH + name] = np.array([*map(len, values)])
        elif isinstance(values, Tensor) and values.shape[:1] == (batch.rows,) and values.ndim < 3:
            is_half = values.is_floating_point() and values.element_size() < 4
            array = (values.float() if is_half else values).detach().cpu().numpy()
            columns |= _of_array(name, array, features, is_sure=bool(kind))
    return columns


def _of_array(
    name: str, array: NDArray[Any], features: dict[str, Any], is_sure: bool
) -> dict[str, NDArray[Any]]:
    if array.ndim == 1:
        sequence = name.removesuffix("_length")
        return {LENGTH + sequence if sequence != name and sequence in features else name: array}
    if name == "attention_mask":
        return {LENGTH + "input_ids": array.sum(1)}
    if array.dtype.kind == "f" or is_sure:
        places = range(array.shape[1]) if array.shape[1] <= _WIDEST else ()
        return {f"{name}[{place}]": array[:, place] for place in places}
    # Whole numbers are tokens. Without a mask or a length, 0 is taken for the padding.
    is_told = "attention_mask" in features or f"{name}_length" in features
    return {} if is_told else {LENGTH + name: np.count_nonzero(array, axis=1)}
