"""The values that an hparam may take in a sweep."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from glassrun._tasks.hparams import HParams, with_overrides
from glassrun._util.errors import GlassrunError
from glassrun._util.redaction import is_redacted, redacted
from glassrun._util.settings import parse_value

Written = str | Sequence[Any]
_FORMS = "Write LOW..HIGH, LOW..HIGH:log, or a list of choices."


@dataclass(frozen=True)
class Interval:
    """Both ends included. With integers at both, only integers."""

    low: float
    high: float
    log: bool

    def __str__(self) -> str:
        return f"{self.low!r}..{self.high!r}{':log' * self.log}"

    @property
    def first(self) -> float:
        return self.low

    @property
    def points(self) -> Sequence[Any] | None:
        """All that a study may store for it, unless there is no end to them."""
        low, high = self.low, self.high
        return range(low, high + 1) if isinstance(low, int) and isinstance(high, int) else None

    def suggest(self, trial: Any, name: str) -> Any:
        suggest = trial.suggest_int if self.points else trial.suggest_float
        return suggest(name, self.low, self.high, log=self.log)

    def value(self, stored: float) -> float:
        return stored


@dataclass(frozen=True)
class Choices:
    """By their spelling, since Optuna stores only numbers and text."""

    values: dict[str, Any]

    def __str__(self) -> str:
        return ",".join(self.values)

    @property
    def first(self) -> Any:
        return next(iter(self.values.values()))

    @property
    def points(self) -> Sequence[Any]:
        return list(self.values)

    def suggest(self, trial: Any, name: str) -> Any:
        return self.value(trial.suggest_categorical(name, self.points))

    def value(self, stored: str) -> Any:
        return self.values[stored]


Range = Interval | Choices


def read_range(name: str, written: Written) -> Range:
    if isinstance(written, list) and written:
        return Choices({_label(name, value, place): value for place, value in enumerate(written)})
    match = isinstance(written, str) and re.fullmatch(
        r"(.+?)\.\.([^:]+)(?::(log|linear))?", written
    )
    try:
        low, high = map(_number, match.groups()[:2] if match else ())
    except ValueError:
        raise GlassrunError(f"The range of {name!r} cannot be {written!r}. {_FORMS}") from None
    interval = Interval(low, high, str(written).endswith(":log"))
    if not -math.inf < low < high < math.inf:
        raise GlassrunError(f"The range of {name!r} must rise between finite ends: {written}.")
    if interval.log and low <= 0:
        raise GlassrunError(f"The range of {name!r} is log, so it must start above 0: {written}.")
    return interval


def _label(name: str, value: Any, place: int) -> str:
    """Choices may differ only in their secrets, which the study must not store."""
    label = spelled(redacted(value, name))
    return f"{place}:{label}" if is_redacted(label) else label


def ranges_from_flags(flags: Sequence[str], hparams: HParams) -> dict[str, Written]:
    """`rate=0..1` and `sizes=[8],[8,8]`, with each value checked and typed as its hparam is."""

    def typed(name: str, value: Any) -> Any:
        return getattr(with_overrides(hparams, {name: value}), name)

    ranges: dict[str, Written] = {}
    for flag in flags:
        name, _, written = (part.strip() for part in flag.partition("="))
        if not written or "=" in written:
            raise GlassrunError(
                f"Cannot read --range {flag!r}. Give one for each hparam, as "
                "learning_rate=1e-4..1e-1:log, batch_size=16..128 or optimizer=adam,sgd."
            )
        if name in ranges:
            raise GlassrunError(f"--range names {name!r} twice. Give it once.")
        if ".." in written:
            interval: Any = read_range(name, written)
            ends = [typed(name, end) for end in (interval.low, interval.high)]
            ranges[name] = str(Interval(ends[0], ends[1], interval.log))
        else:
            choices = filter(None, map(str.strip, re.split(r",(?![^\[]*\])", written)))
            ranges[name] = [typed(name, parse_value(choice)) for choice in choices]
    return ranges


def spelled(value: Any) -> str:
    """A value as `--hparams` reads it. A class or a function goes by its name."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(spelled, value))}]"
    return str(getattr(value, "__name__", value))


def _number(text: str) -> float:
    return int(text) if re.fullmatch(r"\s*[-+]?\d+\s*", text) else float(text)
