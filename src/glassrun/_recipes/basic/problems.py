"""The problem `linear`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassrun import Feature, Problem, Regression, register_problem


@register_problem("linear")
@dataclass(kw_only=True)
class NoisyPlane(Problem):
    """Synthetic regression: y = 2 x0 - 3 x1 + 0.5 x2 + 1, with noise of deviation 0.1."""

    features = {"x": Feature("float32", (3,)), "y": Feature("float32")}
    kind = Regression("x", "y")

    def generate(self, split: str) -> Iterator[dict[str, Any]]:
        seed, size = (0, 2000) if split == "train" else (1, 500)
        # RandomState is the one stream that NumPy promises never to change.
        random = np.random.RandomState(seed)
        points = random.standard_normal((size, 3))
        heights = points @ [2, -3, 0.5] + 1 + random.normal(0, 0.1, size)
        for x, y in zip(points.astype(np.float32), heights.astype(np.float32), strict=True):
            yield {"x": x, "y": y}
