"""A function of each value in an array, where few values come again and again."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray


def each_of(
    values: NDArray[Any], function: Callable[[Any], Any], dtype: Any = object
) -> NDArray[Any]:
    """It is called once for each distinct value."""
    items = values.ravel().tolist()
    known = {value: function(value) for value in set(items)}
    if dtype is object and values.dtype == object and all(key == one for key, one in known.items()):
        return values
    return np.fromiter(map(known.__getitem__, items), dtype, len(items)).reshape(values.shape)
