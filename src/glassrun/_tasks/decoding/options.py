"""The settings of decoding."""

import math
from dataclasses import dataclass
from typing import Literal

from glassrun._util.errors import GlassrunError
from glassrun._util.settings import check_fields

_RANGES = {
    "beam_size": (1, 1024),
    "alpha": (0, 10),
    "n_best": (1, 1024),
    "temperature": (0, 1000),
    "top_k": (0, math.inf),
    "top_p": (0, 1),
    "max_new_tokens": (1, 100_000),
    "extra_length": (0, 100_000),
    "batch_size": (1, 100_000),
}


@dataclass(frozen=True, kw_only=True)
class DecodeOptions:
    """How to choose tokens. A `temperature`, a `top_k`, or a `top_p` below 1 turns sampling on."""

    beam_size: int | None = None
    """Default: 4 for a model that reads a source, 1 (greedy) for a language model."""
    alpha: float = 0.6
    """Hypotheses are ranked by log p / ((5 + length) / 6) ** alpha."""
    n_best: int = 1
    """The number of results for each line, best first."""
    temperature: float | None = None
    """Sampling divides the logits by this. 0 turns sampling off."""
    top_k: int = 0
    """Sample among only this many of the likeliest tokens. 0 is all of them."""
    top_p: float = 1.0
    """Sample among the fewest tokens whose probabilities add up to this."""
    seed: int = 0
    """Seeds sampling."""
    max_new_tokens: int | None = None
    """The most tokens to generate. Default: the length of the source plus `extra_length`."""
    extra_length: int = 100
    batch_size: int = 32
    """Lines decoded together. It changes the speed, not the results."""
    precision: Literal["float32", "int8"] | None = None
    """Search with CTranslate2 on the CPU, in this precision. Default: with the model itself."""
    scores: bool = True
    """With False, a greedy search by CTranslate2 is quicker, and leaves the scores NaN."""

    def __post_init__(self) -> None:
        check_fields(self)
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not least <= value <= most:
                raise GlassrunError(f"{name} must be from {least} to {most:,}, not {value}.")
        if self.sampling and max(self.beam_size or 1, self.n_best) > 1:
            raise GlassrunError(
                "Sampling (temperature, top_k, top_p) draws one result for a line, so it cannot "
                "be combined with beam_size or n_best above 1. Repeat the line for more."
            )
        if self.beam_size is not None and self.n_best > self.beam_size:
            raise GlassrunError(
                f"n_best is {self.n_best}, but a beam of {self.beam_size} finds no more than "
                f"{self.beam_size}. Raise beam_size."
            )

    @property
    def sampling(self) -> bool:
        """Whether these options draw tokens at random."""
        if self.temperature is not None:
            return self.temperature > 0
        return self.top_k > 0 or self.top_p < 1


def given_or_default(options: object) -> DecodeOptions:
    if not isinstance(options, DecodeOptions | None):
        raise GlassrunError(f"`options` must be a glassrun.DecodeOptions. Found {options!r:.60}.")
    return options or DecodeOptions()
