"""Metrics of text that merge exactly."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

import numpy as np
from torch import Tensor

from glassrun._core.metrics import Mean, Metric
from glassrun._tasks.decoding.text import perplexity
from glassrun._util.errors import GlassrunError, import_extra, warn

_ROUGES = ("rouge1", "rouge2", "rougeL")
# Words of any script, where rouge-score keeps only ASCII. Chinese and Japanese go by characters.
_WORD = re.compile(
    r"[\u3040-\u9fff]|(?:[^\W_\u3040-\u9fff]|[\u0300-\u036f\u0900-\u0963\u0966-\u0e7f])+"
)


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


def answer_scores(answers: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Each answer has one reference or more. Exact match and ROUGE take the one that suits best."""
    pairs = list(zip(answers, references, strict=True))
    scores = {"exact_match": fmean(one.strip() in map(str.strip, own) for one, own in pairs)}
    if _scorer() is not None:
        streams = list(itertools.zip_longest(*references))
        scores["bleu"] = float(_scorer().corpus_score(answers, streams).score)
    each = [np.max([_rouge(one, other) for other in own], axis=0) for one, own in pairs]
    return scores | dict(zip(_ROUGES, np.mean(each, axis=0).tolist(), strict=True))


def _rouge(answer: str, reference: str) -> list[float]:
    """The F1 of shared words, of shared pairs of words, and of the longest common subsequence."""
    ours, theirs = (_WORD.findall(text.lower()) for text in (answer, reference))
    words = (Counter(ours) & Counter(theirs)).total()
    pairs = (Counter(itertools.pairwise(ours)) & Counter(itertools.pairwise(theirs))).total()
    total, common = len(ours) + len(theirs), _longest_common(ours, theirs)
    return [2 * words / max(total, 1), 2 * pairs / max(total - 2, 1), 2 * common / max(total, 1)]


def _longest_common(ours: list[str], theirs: list[str]) -> int:
    words, lengths = np.array(theirs, object), np.zeros(len(theirs) + 1, int)
    for word in ours:
        lengths[1:] = np.maximum(lengths[1:], lengths[:-1] + (words == word))
        np.maximum.accumulate(lengths, out=lengths)
    return int(lengths[-1])
