"""The options of a registered run that are not hparams."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Annotated, Any

from glassrun._training.settings import STOP, WATCH, PositiveFloat, PositiveInt, Settings
from glassrun._util.errors import unknown_name
from glassrun._util.settings import AtResume, check_fields, parse_period

Every = int | str | timedelta | None
DEFAULT_STEPS = 1000
MIXING = ("weights", "mixture_temperature")


@dataclass(eq=False, kw_only=True)
class TrainOptions(Settings):
    """The flags of `glassrun train`, and the keywords of `glassrun.train`."""

    monitor: Annotated[str, STOP, AtResume.REPLAYED] = ""  # The model has the default.
    weights: str | Sequence[float] | Mapping[str, float] | None = None
    """Several problems' shares of the examples: 3,1 or a=3,b=1. Default: by size."""
    mixture_temperature: PositiveFloat | None = None
    """In place of --weights, weigh each problem by size ** (1 / this)."""
    eval_every: Annotated[Every, WATCH.spelled("--eval-every", "--local-eval-frequency")] = None
    """How often to evaluate, as steps (500) or a time (30s, 5m). 0 is never."""
    eval_steps: Annotated[PositiveInt | None, WATCH] = None
    """The most batches in an evaluation during training."""
    eval_splits: Annotated[list[str] | None, WATCH.spelled("--eval-split")] = None
    """A split to evaluate. Default: eval. Repeatable."""
    histograms_every: Annotated[Every, WATCH] = None
    """How often to log histograms of weights and gradients."""
    profile_every: Annotated[Every, WATCH] = None
    """How often to profile five steps."""
    probe: Annotated[list[str] | None, WATCH] = None
    """Log the probes or modules that match this pattern."""
    probe_every: Annotated[Every, WATCH] = None
    """How often to log --probe. Default: at each evaluation."""

    def __post_init__(self) -> None:
        self.keep, self.save_every = self.keep or None, self.period("save_every")
        check_fields(self)

    def period(self, name: str) -> int | timedelta:
        """0 is never."""
        value = getattr(self, name) or 0
        return value if isinstance(value, timedelta) else parse_period(name, value)


def layered(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are given, over the run's. None leaves one to the run, or to its default."""
    names = [field.name for field in fields(TrainOptions)]
    for name in given.keys() - names:
        raise unknown_name("option", name, names)
    given = {name: value for name, value in given.items() if value is not None}
    if given.keys() & MIXING:  # Either takes the place of the other.
        stored = {name: value for name, value in stored.items() if name not in MIXING}
    return {**stored, **given}
