"""Metrics of text that merge exactly."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from glassrun._core.metrics import Mean, Metric
from glassrun._tasks.decoding.text import perplexity
from glassrun._util.errors import GlassrunError, import_extra, warn


class Perplexity(Mean):
    """Takes the summed loss of some tokens, and their number."""

    def compute(self) -> float | Tensor:
        loss = super().compute()
        if isinstance(loss, Tensor) and not loss.is_cpu:  # Reading it would wait for the device.
            return loss.exp()
        return perplexity(float(loss))


@dataclass(frozen=True)
class Count(Metric):
    value: int

    def merge(self, other: Self) -> Self:
        return type(self)(self.value + other.value)

    def compute(self) -> float:
        return self.value


@dataclass(frozen=True)
class Bleu(Metric):
    """sacrebleu's corpus BLEU with its defaults, from 0 to 100.

    `counts` holds the two lengths, then the matched and the proposed n-grams of four orders.
    """

    counts: tuple[int, ...]

    def merge(self, other: Self) -> Self:
        return type(self)(tuple(a + b for a, b in zip(self.counts, other.counts, strict=True)))

    def compute(self) -> float:
        proposed, wanted, *ngrams = self.counts
        found = _scorer().compute_bleu(ngrams[:4], ngrams[4:], proposed, wanted, "exp")
        return float(found.score)


def bleu(hypotheses: Sequence[str], references: Sequence[str]) -> dict[str, Bleu]:
    """The metric under its name, or nothing if sacrebleu is not installed."""
    if _scorer() is None:
        return {}
    found = _scorer().corpus_score(hypotheses, [references])
    return {"bleu": Bleu((found.sys_len, found.ref_len, *found.counts, *found.totals))}


@functools.cache
def _scorer() -> Any:
    try:
        # `force` silences a complaint about text that looks tokenised, made for every batch.
        return import_extra("sacrebleu", "text").BLEU(force=True)
    except GlassrunError as error:
        warn(f"BLEU is left out. {error}")
        return None
