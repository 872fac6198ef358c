"""Greedy search, beam search and sampling, over token ids.

One loop serves all three: each step offers every live hypothesis some candidate tokens, and each
line keeps its best. Prompts are padded only for a model that can mask the padding. For any other,
the shortest is read at once, and longer ones are fed their remaining tokens in place of a choice.
"""

import itertools
import math
import random
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from glassrun._tasks.decoding.cache import Layouts
from glassrun._tasks.decoding.choice import likeliest, sample
from glassrun._tasks.decoding.context import first_visible, in_view
from glassrun._tasks.decoding.engine import Engine, Found, engine_for, longest_of, suits_engine
from glassrun._tasks.decoding.model import (
    PaddedStepper,
    Stepper,
    context_of,
    inferring,
    keeps_first,
    takes_padding,
)
from glassrun._tasks.decoding.options import DecodeOptions, given_or_default
from glassrun._util.errors import GlassrunError, warn
from glassrun._util.order import derive_seed


class Hypothesis(NamedTuple):
    ids: list[int]
    """What was generated, without the prompt or EOS."""
    log_prob: float
    score: float
    """`log_prob` over the length penalty."""


def generate(
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    *,
    eos_id: int | Sequence[int] | None,
    sources: Sequence[Sequence[int]] | None = None,
    options: DecodeOptions | None = None,
    banned: Collection[int] = (),
) -> list[list[Hypothesis]]:
    """The `n_best` continuations of each prompt, best first.

        best = generate(model, [[eos, 17, 4]], eos_id=eos)[0][0].ids

    A prompt holds at least its start token. `eos_id` ends a text, and may be several ids. `sources`
    gives an encoder one row for each prompt. Ids in `banned` are never generated. A sample depends
    on the seed and on its prompt's position.
    """
    if sources is not None and len(sources) != len(prompts):
        raise GlassrunError(f"There are {len(prompts)} prompts but {len(sources)} sources.")
    if any(len(row) == 0 for row in [*prompts, *(() if sources is None else sources)]):
        raise GlassrunError("A prompt or source is empty. Give it at least a start or end token.")
    return Search(model, eos_id, given_or_default(options), banned).run(prompts, sources)


class _Live(NamedTuple):
    log_prob: float
    tokens: list[int]
    row: int
    """The row that this hypothesis continues."""


class Line:
    """The search for one prompt."""

    def __init__(
        self,
        prompt: Sequence[int],
        source: Sequence[int],
        number: int,
        width: int,
        stop_ids: Collection[int],
        options: DecodeOptions,
    ) -> None:
        self.prompt, self.source = list(map(int, prompt)), list(map(int, source))
        self.width, self.stop_ids, self.options = width, stop_ids, options
        self.limit = options.max_new_tokens or max(1, len(source) + options.extra_length)
        self.random = random.Random(derive_seed("sample", options.seed, number))
        self.live: list[_Live] = []
        self.finished: list[Hypothesis] = []

    def uniform(self) -> float:
        """The next random number. None is spent on the prompt, whose steps vary by batch."""
        return self.random.random() if len(self.live[0].tokens) >= len(self.prompt) else 0.0

    def advance(self, first_row: int, ids: list[list[int]], log_probs: list[list[float]]) -> None:
        """Go on by one token, given each row's candidates. This line's start at `first_row`."""
        length = len(self.live[0].tokens) + 1 - len(self.prompt)
        if length <= 0:
            self.live = [_Live(0.0, self.prompt[: len(self.prompt) + length], first_row)]
            return
        costs = sorted(
            (-parent.log_prob - log_prob, row, token)
            for row, parent in enumerate(self.live, first_row)
            for token, log_prob in zip(ids[row], log_probs[row], strict=True)
        )
        parents, self.live = self.live, []
        for cost, row, token in costs:
            if len(self.live) == self.width or cost == math.inf:
                break
            tokens = parents[row - first_row].tokens
            if token in self.stop_ids:
                self._finish(tokens, -cost, length)
            else:
                self.live.append(_Live(-cost, [*tokens, token], row))
        if length == self.limit:
            for cut in self.live:
                self._finish(cut.tokens, cut.log_prob, length)
        if length == self.limit or self._settled():
            self.live = []

    def written(self) -> list[int]:
        """The best hypothesis so far, without the prompt."""
        return self.live[0].tokens[len(self.prompt) :] if self.live else self.finished[0].ids

    def abandon(self) -> None:
        self.live = []

    def accept(self, found: list[Found]) -> None:
        """Take another search's results, if its best ones end at EOS or at the limit."""
        found.sort(key=lambda one: -one.log_prob / self._penalty(len(one.ids)))
        best = [(*one, one.ids[-1] in self.stop_ids) for one in found[: self.options.n_best]]
        if all(len(ids) <= self.limit if ends else len(ids) == self.limit for ids, _, ends in best):
            for ids, log_prob, ends in best:
                self._finish(self.prompt + ids[: len(ids) - ends], log_prob, len(ids))

    def _finish(self, tokens: list[int], log_prob: float, length: int) -> None:
        score = log_prob / self._penalty(length)
        self.finished.append(Hypothesis(tokens[len(self.prompt) :], log_prob, score))
        self.finished.sort(key=lambda hypothesis: -hypothesis.score)
        del self.finished[self.options.n_best :]

    def _settled(self) -> bool:
        """Whether no live hypothesis could enter the results, even with certain tokens to come."""
        if not self.live or len(self.finished) < self.options.n_best:
            return False
        return self.live[0].log_prob / self._penalty(self.limit) <= self.finished[-1].score

    def _penalty(self, length: int) -> float:
        return math.pow((5 + length) / 6, self.options.alpha)


def last_window(model: nn.Module, prompt: Sequence[int]) -> list[int]:
    """What the model sees of a prompt, which may be longer than its context."""
    return in_view(prompt, first_visible(len(prompt), context_of(model)), keeps_first(model))


def _batches(lines: list[Line], options: DecodeOptions) -> list[list[Line]]:
    return [lines[at : at + options.batch_size] for at in range(0, len(lines), options.batch_size)]


class Search:
    """Goes through one stream of prompts, which may come in parts, with unchanging weights."""

    def __init__(
        self,
        model: nn.Module,
        eos_id: int | Sequence[int] | None,
        options: DecodeOptions,
        banned: Collection[int],
        size: int | None = None,
    ) -> None:
        self.model, self.options, self.banned, self.size = model, options, banned, size
        ends = eos_id if isinstance(eos_id, Sequence) else [eos_id]
        self.stop_ids = [int(one) for one in ends if one is not None]
        self._numbers = itertools.count()
        self._layouts: Layouts = {}
        self._engine = None
        if options.precision and suits_engine(model) and len(self.stop_ids) == 1:
            engine = engine_for(model, self.stop_ids[0], options.precision)
            self._engine = engine.seeded(options.seed) if options.sampling else engine
        elif options.precision:
            warn(
                f"The precision {options.precision} is not used. It needs attention_lm or "
                "transformer."
            )

    def run(
        self,
        prompts: Sequence[Sequence[int]],
        sources: Sequence[Sequence[int]] | None,
        limits: Sequence[int] = (),
    ) -> list[list[Hypothesis]]:
        """`limits` gives each prompt its own most tokens to generate."""
        options = self.options
        searching = sources is not None and not options.sampling
        width = options.beam_size or max(options.n_best, 4 if searching else 1)
        lines = []
        for index, prompt in enumerate(prompts):
            visible, number = last_window(self.model, prompt), next(self._numbers)
            source = () if sources is None else sources[index]
            lines.append(Line(visible, source, number, width, self.stop_ids, options))
        for line, limit in zip(lines, limits, strict=False):
            line.limit = limit
        by_length = sorted(lines, key=lambda line: (len(line.source), len(line.prompt)))
        if self._engine:
            self._finish_by_engine(self._engine, by_length)
        for batch in _batches([line for line in by_length if not line.finished], options):
            with inferring(self.model):
                group = Group(self.model, batch, self.banned, self.size, self._layouts)
                while group.lines:
                    group.step()
                    group.drop_finished()
        return [line.finished for line in lines]

    def _finish_by_engine(self, engine: Engine, lines: list[Line]) -> None:
        """It knows nothing of a full context, so such a line comes again, with its newer half.

        A beam cannot be handed over like that, and is left unfinished.
        """
        longest = longest_of(self.model)
        fitting = [one for one in lines if not one.source or one.prompt == [engine.start_id]]
        begun = {one: Found([], 0.0) for one in fitting if len(one.source) <= longest}
        while begun:
            before, begun, alike = begun, {}, dict[tuple[int, int], list[Line]]()
            views = {k: last_window(self.model, k.prompt + one.ids) for k, one in before.items()}
            for line, view in views.items():
                room = longest + 1 - len(view)
                most = room if line.source else min(room, line.limit - len(before[line].ids))
                alike.setdefault((len(view), most), []).append(line)
            for (_, most), own in alike.items():
                for batch in _batches(own, self.options):
                    prompts = [views[one] for one in batch]
                    sources = [one.source for one in batch if one.source]
                    how = batch[0].width, min(most, max(one.limit for one in batch)), self.banned
                    results = engine.search(prompts, sources, *how, self.options)
                    for line, found in zip(batch, results, strict=True):
                        ids, log_prob = before[line]
                        found = [Found(ids + one.ids, log_prob + one.log_prob) for one in found]
                        line.accept(found)
                        may_go_on = line.width == 1 and not line.source and context_of(self.model)
                        if may_go_on and not line.finished:
                            begun[line] = found[0]


class Group:
    """Lines that share each call of the model. Their beams are of one width."""

    def __init__(
        self,
        model: nn.Module,
        lines: list[Line],
        banned: Collection[int],
        size: int | None,
        layouts: Layouts,
    ) -> None:
        self.lines, self._owners, self._banned = lines, lines, banned
        longest = max(len(line.prompt) + line.limit for line in lines)
        sources = [line.source for line in lines if line.source]
        pads = takes_padding(model) and longest <= (context_of(model) or longest)
        self.stepper = (PaddedStepper if pads else Stepper)(model, sources, longest, layouts, size)
        known = None if pads else min(len(line.prompt) for line in lines)
        for row, line in enumerate(lines):
            line.live = [_Live(0.0, line.prompt[:known], row)]

    def step(self) -> None:
        """Each line goes on by one token. Call `drop_finished` before the next."""
        lines = self.lines
        logits = self.stepper.logits([live.tokens for line in lines for live in line.live])
        width, stop_ids = lines[0].width, lines[0].stop_ids
        for stop in (one for one in stop_ids if not 0 <= one < logits.shape[1]):
            raise GlassrunError(f"eos_id is {stop}, and the model has {logits.shape[1]} tokens.")
        log_probs = logits.float().log_softmax(1)
        # One NaN or infinite logit spreads through its row, so one column shows it.
        if any(map(math.isnan, log_probs[:, 0].tolist())):
            raise GlassrunError("The model's logits are not finite. Try an earlier checkpoint.")
        for token in self._banned:
            log_probs[:, token] = -math.inf
        # A beam needs candidates to spare, in case some of them end the text.
        ids = likeliest(log_probs, width + len(stop_ids)) if width > 1 else self._chosen(log_probs)
        candidates = ids.tolist(), log_probs.gather(1, ids).tolist()
        row = 0
        for line in lines:
            first_row, row = row, row + len(line.live)
            line.advance(first_row, *candidates)

    def drop_finished(self) -> None:
        self.lines = [line for line in self.lines if line.live]
        previous, self._owners = self._owners, [line for line in self.lines for _ in line.live]
        rows = [live.row for line in self.lines for live in line.live]
        if rows and rows != list(range(len(previous))):
            self.stepper.select(rows, same_sources=self._owners == previous)

    def absorb(self, other: "Group") -> bool:
        """Take over the other's lines, if the two caches can be joined."""
        if joined := self.stepper.absorb(other.stepper):
            self.lines = self._owners = self.lines + other.lines
        return joined

    def _chosen(self, log_probs: Tensor) -> Tensor:
        """One token for each line, by its own options."""
        chosen, first = [], 0
        for options, alike in itertools.groupby(self.lines, lambda line: line.options):
            lines = list(alike)
            own, first = log_probs[first : first + len(lines)], first + len(lines)
            if options.sampling:
                chosen.append(sample(own, [line.uniform() for line in lines], options))
            else:
                chosen.append(likeliest(own, 1))
        return torch.cat(chosen)
