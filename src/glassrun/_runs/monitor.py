"""Which of a run's results are the best."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from glassrun._util.direction import known_sign, split_direction, stored_sign
from glassrun._util.errors import GlassrunError, option, warn


@dataclass(frozen=True)
class Monitor:
    """The metric that makes a checkpoint the best: `accuracy`, `eval/accuracy`, `min:eval/wer`."""

    hook: str
    metric: str
    sign: int

    @staticmethod
    def parse(text: str, hooks: Iterable[str] = ()) -> "Monitor":
        sign, name = split_direction(text)
        hook, slash, metric = name.partition("/")
        if not slash or hook not in ("eval", *hooks):
            hook, metric = "eval", name
        return Monitor(hook, metric, sign or stored_sign(metric))

    def directed(self, text: str) -> str:
        """`text`, which this was parsed from, with the direction if its name leaves that open."""
        is_clear = split_direction(text)[0] or known_sign(self.metric)
        return text if is_clear else f"{'min' if self.sign < 0 else 'max'}:{text}"

    def check_direction(self, text: str, *, is_stored: bool) -> None:
        """Ask for a direction that is not certain, unless a run or a sweep has one already."""
        if (directed := self.directed(text)) == text:
            return
        if not is_stored:
            raise GlassrunError(
                f"The name {self.metric!r} does not tell whether lower or higher is better. Write "
                f"{option('monitor', f'min:{text}')} or {option('monitor', f'max:{text}')}."
            )
        warn(f"Training goes on as it began, with {directed!r}. Check that this is the right way.")

    def merit(self, results: Mapping[str, Any]) -> float:
        """Greater for better results, and least for none."""
        value = results.get(self.metric)
        return -math.inf if value is None or math.isnan(value) else float(self.sign * value)

    def best(self, results: Mapping[int, Mapping[str, Any]]) -> int | None:
        best = max(results, key=lambda step: self.merit(results[step]), default=None)
        return None if best is None or self.merit(results[best]) == -math.inf else best
