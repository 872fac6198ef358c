"""The options of a registered run that are not hparams."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Annotated, Any

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from glassrun._torch.distributed.parallel import Parallel
from glassrun._training.options import Nonfinite, Options, Resume
from glassrun._training.trackers import TrackerName
from glassrun._util.errors import unknown_name
from glassrun._util.files import StrPath
from glassrun._util.settings import AtResume, check_fields, marked, parse_period

Period = int | str | timedelta
DEFAULT_STEPS = 1000
MIXING = ("weights", "mixture_temperature")


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The flags of `glassrun train`. None leaves one to the run, or else to its default."""

    weights: str | Sequence[float] | Mapping[str, float] | None = None
    mixture_temperature: PositiveFloat | None = None
    seconds: PositiveFloat | None = None
    tolerance: PositiveFloat | None = None
    patience: PositiveInt | None = None
    monitor: str | None = None
    nonfinite: Nonfinite | None = None
    log_every: PositiveInt | None = None
    eval_every: Period | None = None
    eval_steps: PositiveInt | None = None
    eval_splits: list[str] | None = None
    histograms_every: Period | None = None
    profile_every: Period | None = None
    probe: list[str] | None = None
    probe_every: Period | None = None
    tracker: TrackerName | None = None
    save_every: Period | None = None
    keep: NonNegativeInt | None = None
    earlier_gb: NonNegativeFloat | None = None
    save_frozen: bool | None = None
    warm_start: StrPath | None = None
    parallel: Parallel | None = None
    recompute: bool | None = None
    deterministic: bool | None = None
    cudnn_benchmark: bool | None = None
    check: Annotated[bool | None, AtResume.FORGOTTEN] = None
    resume: Annotated[Resume | None, AtResume.FORGOTTEN] = None
    device: Annotated[str | torch.device | None, AtResume.FORGOTTEN] = None

    def __post_init__(self) -> None:
        check_fields(self)

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in fields(cls)]

    @classmethod
    def layered(cls, stored: Mapping[str, Any], given: Mapping[str, Any]) -> "TrainOptions":
        for name in given.keys() - cls.names():
            raise unknown_name("option", name, cls.names())
        given = {name: value for name, value in given.items() if value is not None}
        if given.keys() & MIXING:  # Either takes the place of the other.
            stored = {name: value for name, value in stored.items() if name not in MIXING}
        return cls(**{**stored, **given})

    def stored(self) -> dict[str, Any]:
        forgotten = marked(type(self), AtResume.FORGOTTEN)
        return {k: v for k, v in vars(self).items() if v is not None and k not in forgotten}

    def period(self, name: str) -> int | timedelta:
        """0 is never."""
        value = getattr(self, name) or 0
        return value if isinstance(value, timedelta) else parse_period(name, value)

    def for_trainer(self) -> dict[str, Any]:
        own = {field.name for field in fields(Options)}
        passed = {k: v for k, v in vars(self).items() if k in own and v is not None}
        if self.save_every is not None:
            passed["save_every"] = self.period("save_every")
        return passed | ({"keep": None} if self.keep == 0 else {})
