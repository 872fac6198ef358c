"""Decoding and scoring lines of text, as a stream."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import nn

from glassrun._data.text.starts import start_of
from glassrun._data.text.vocabulary import Vocabulary, refuse_one_string
from glassrun._tasks.decoding.context import in_view, windows
from glassrun._tasks.decoding.model import (
    context_of,
    inferring,
    keeps_first,
    logits_in,
    pad,
    reads_source,
)
from glassrun._tasks.decoding.options import DecodeOptions, given_or_default
from glassrun._tasks.decoding.search import Hypothesis, Search
from glassrun._torch.devices import device_of
from glassrun._util.errors import GlassrunError, warn

_Item = TypeVar("_Item")
_BATCHES_AHEAD = 16
_LONGEST_LINE = 1_000_000  # Tokenising takes some 150 bytes for each character.
_LINE_BREAK = re.compile("[\0\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


class Decoded(NamedTuple):
    text: str
    log_prob: float
    score: float


class Scored(NamedTuple):
    log_prob: float
    tokens: int
    """How many were predicted, EOS included."""

    @property
    def perplexity(self) -> float:
        return perplexity(-self.log_prob / self.tokens)


def perplexity(loss: float) -> float:
    return math.inf if loss > 709 else math.exp(loss)


def decode(
    model: nn.Module,
    vocabulary: Vocabulary,
    lines: Iterable[str],
    *,
    options: DecodeOptions | None = None,
) -> Iterator[list[Decoded]]:
    """The `n_best` results for each line, in order.

        for results in decode(run.load(), Vocabulary.load(run.data.assets), ["the company"]):
            print(results[0].text)

    A language model's text is the line and its continuation. A model that reads a source gives
    its answer, and leaves a blank line blank. With `batch_size=1` no line is read ahead.
    """
    options = given_or_default(options)
    reader, stops = _Reader(model, vocabulary), vocabulary.stop_ids
    ahead = 1 if options.batch_size == 1 else options.batch_size * _BATCHES_AHEAD
    search = Search(model, stops, options, never_generated(vocabulary), len(vocabulary))
    for chunk in chunks_of(lines, ahead):
        if reader.has_source:
            sources = [reader.source(line) for line in chunk if line.strip()]
            prompts = [reader.start] * len(sources)
        else:
            sources, prompts = None, [reader.start + reader.prompt(line) for line in chunk]
        results = zip(prompts, search.run(prompts, sources), strict=True)
        for line in chunk:
            if reader.has_source and not line.strip():
                yield [Decoded("", 0.0, 0.0)] * options.n_best
                continue
            prompt, hypotheses = next(results)
            prompt = prompt[len(reader.start) :]
            typed = "" if reader.has_source else line
            yield [_as_text(vocabulary, typed, prompt, one) for one in hypotheses]
    reader.report()


def never_generated(vocabulary: Vocabulary) -> list[int]:
    return [] if vocabulary.pad_id is None else [vocabulary.pad_id]


def one_line(text: str) -> str:
    """A space in place of whatever some reader would take for the end of a line."""
    return _LINE_BREAK.sub(" ", text)


def _as_text(vocabulary: Vocabulary, typed: str, prompt: list[int], found: Hypothesis) -> Decoded:
    # The prompt is shown as typed, unknown words too. Only the joint knows if a space belongs.
    prompt = [one for one in prompt if one != vocabulary.eos_id]
    head = vocabulary.decode(prompt)
    tail = vocabulary.decode(prompt + found.ids)[len(head) :]
    text = (typed if head[-1:].isspace() else typed.rstrip()) + tail
    return Decoded(one_line(text), found.log_prob, found.score)


def score(
    model: nn.Module,
    vocabulary: Vocabulary,
    lines: Iterable[str] | Iterable[tuple[str, str]],
    *,
    batch_size: int = 32,
) -> Iterator[Scored]:
    """The natural log-probability of each line and its EOS, in order, each line on its own.

    A model that reads a source takes `(source, target)` pairs, and scores the targets.
    """
    batch_size = DecodeOptions(batch_size=batch_size).batch_size
    reader, eos = _Reader(model, vocabulary), vocabulary.eos_id
    for chunk in chunks_of(lines, batch_size * _BATCHES_AHEAD):
        pieces, counts = [], []
        for index, line in enumerate(chunk):
            if isinstance(line, str) == reader.has_source:
                wanted = "(source, target) pairs" if reader.has_source else "lines of text"
                raise GlassrunError(f"This model scores {wanted}, but was given {line!r:.80}.")
            source, target = (
                ([], line) if isinstance(line, str) else (reader.source(line[0]), line[1])
            )
            tokens, given = [*reader.start, *reader.prompt(target), eos], len(reader.start)
            counts.append(len(tokens) - given)
            for start, scored, end in windows(len(tokens) - 1, context_of(model)):
                seen = in_view(tokens[: end + 1], start, keeps_first(model))
                pieces.append(_Window(index, source, seen, max(scored, given - 1) - start))
        totals = [0.0] * len(chunk)
        for batch in chunks_of(sorted(pieces, key=lambda piece: len(piece.tokens)), batch_size):
            for piece, total in zip(batch, _log_probs(model, batch, len(vocabulary)), strict=True):
                totals[piece.line] += total
        yield from map(Scored, totals, counts)
    reader.report()


class _Window(NamedTuple):
    line: int
    source: list[int]
    tokens: list[int]
    skipped: int
    """Predictions at the front that an earlier window has scored."""


def _log_probs(model: nn.Module, batch: list[_Window], size: int) -> list[float]:
    device = device_of(model)
    tokens, _ = pad([piece.tokens for piece in batch], device)
    sources = pad([piece.source for piece in batch], device) if batch[0].source else ()
    with inferring(model):
        logits = logits_in(model(tokens[:, :-1], *sources), tokens[:, :-1], size).float()
        rows = torch.log_softmax(logits, 2).gather(2, tokens[:, 1:, None])[..., 0].tolist()
    return [
        math.fsum(row[piece.skipped : len(piece.tokens) - 1])
        for piece, row in zip(batch, rows, strict=True)
    ]


class _Reader:
    """Encodes lines for a model, and counts what it could not pass on as written."""

    def __init__(self, model: nn.Module, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.context = vocabulary, context_of(model)
        self.has_source, self.start = reads_source(model), list(vocabulary.start_ids)
        if self.has_source:
            self.start = [start_of(model, vocabulary.eos_id)]
        self.unknown = self.long_prompts = self.cut_sources = 0
        self.example = ""

    def prompt(self, line: str) -> list[int]:
        ids = self._encode(line)
        self.long_prompts += self.context is not None and len(ids) >= self.context
        return ids

    def source(self, line: str) -> list[int]:
        ids = self._encode(line)
        if self.context is not None and len(ids) >= self.context:
            self.cut_sources += 1
            del ids[self.context - 1 :]
        return [*ids, self.vocabulary.eos_id]

    def report(self) -> None:
        if self.unknown:
            unk = self.vocabulary.tokens[self.vocabulary.unk_id or 0]
            warn(f"{self.unknown:,} unknown token(s), such as {self.example!r:.40}, became {unk}.")
        too_long = f"longer than the model's context of {self.context} tokens"
        if self.long_prompts:
            warn(
                f"{self.long_prompts:,} line(s) were {too_long}. "
                "Whenever the context filled, its older half was dropped."
            )
        if self.cut_sources:
            warn(
                f"{self.cut_sources:,} source line(s) were {too_long}, and were read only that "
                "far. Split them into sentences."
            )

    def _encode(self, line: str) -> list[int]:
        if len(line) > _LONGEST_LINE:
            raise GlassrunError(
                f"The line that begins {line[:30]!r} has {len(line):,} characters, and the limit "
                f"is {_LONGEST_LINE:,}. Split it into several lines."
            )
        unknown: Counter[str] = Counter()
        ids = self.vocabulary.encode(self.vocabulary.normalize(line), unknown=unknown)
        self.unknown += unknown.total()
        self.example = self.example or next(iter(unknown), "")
        return ids


def chunks_of(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    refuse_one_string(items)
    stream = iter(items)
    while chunk := list(itertools.islice(stream, size)):
        yield chunk
