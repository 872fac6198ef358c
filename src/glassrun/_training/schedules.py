"""Learning-rate schedules, as functions of the step."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from glassrun._util.errors import GlassrunError
from glassrun._util.settings import check_fields

Decay = Literal["constant", "linear", "cosine", "inverse_sqrt"]


@dataclass(frozen=True)
class Schedule:
    """A factor on each learning rate: a linear rise over `warmup` steps, then a decay.

    Linear and cosine decay begin once the share `hold` of the steps has passed, and reach `floor`
    after `steps`, which a Trainer fills in.
    """

    decay: Decay = "constant"
    _: KW_ONLY
    warmup: NonNegativeInt = 0
    hold: Annotated[float, Field(ge=0, lt=1)] = 0.0
    steps: PositiveInt | None = None
    floor: Annotated[float, Field(ge=0, le=1)] = 0.0

    def __post_init__(self) -> None:
        check_fields(self)
        if self.hold and self.decay not in ("linear", "cosine"):
            raise GlassrunError(
                f"`hold` delays a linear or cosine decay, and this one is {self.decay!r}."
            )

    def __call__(self, step: int) -> float:
        """The factor for the zero-based `step`."""
        if step < self.warmup:
            return (step + 1) / self.warmup
        if self.decay == "constant":
            return 1.0
        if self.decay == "inverse_sqrt":
            return max(self.floor, math.sqrt(max(1, self.warmup) / (step + 1)))
        if self.steps is None:
            raise GlassrunError(f"A {self.decay} schedule needs a number of steps or epochs.")
        start = max(self.warmup, self.hold * self.steps)
        done = min(1.0, max(0, step - start) / max(1, self.steps - start))
        left = 1 - done if self.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.floor + (1 - self.floor) * left
