"""Which of a run's results are the best."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from glassrun._util.direction import lower_is_better


@dataclass(frozen=True)
class Monitor:
    """The metric that makes a checkpoint the best: `accuracy`, `eval/accuracy`, `min:eval/wer`."""

    hook: str
    metric: str
    sign: int

    @staticmethod
    def parse(text: str, hooks: Iterable[str] = ()) -> "Monitor":
        direction, _, name = text.partition(":") if text[:4] in ("min:", "max:") else ("", "", text)
        hook, slash, metric = name.partition("/")
        if not slash or hook not in ("eval", *hooks):
            hook, metric = "eval", name
        lower = direction == "min" or (not direction and lower_is_better(metric))
        return Monitor(hook, metric, -1 if lower else 1)

    def merit(self, results: Mapping[str, Any]) -> float:
        """Greater for better results, and least for none."""
        value = results.get(self.metric)
        return -math.inf if value is None or math.isnan(value) else float(self.sign * value)

    def best(self, results: Mapping[int, Mapping[str, Any]]) -> int | None:
        best = max(results, key=lambda step: self.merit(results[step]), default=None)
        return None if best is None or self.merit(results[best]) == -math.inf else best
