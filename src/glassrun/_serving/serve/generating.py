"""Writes many requests' answers at once, one token for each at a step."""

import asyncio
import functools
import itertools
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from glassrun._serving.writers import Prompt, Writer
from glassrun._tasks.decoding.cache import Layouts
from glassrun._tasks.decoding.options import DecodeOptions
from glassrun._tasks.decoding.search import Group, Line, last_window

# A group that cannot take newcomers in runs beside theirs, and each costs a call at every step.
_MOST_GROUPS = 4
_TOKENS_READ_AT_ONCE = 4096  # The answers under way wait while new prompts are read.


class Progress(NamedTuple):
    text: str = ""
    tokens: int = 0
    finish_reason: Literal["stop", "length"] | None = None


@dataclass(eq=False)
class Answer:
    prompt: Prompt
    line: Line
    stops: Sequence[str]
    changed: asyncio.Event
    progress: Progress = field(default_factory=Progress)
    error: Exception | None = None
    is_wanted: bool = True


class Generator:
    """A request joins those under way at their next step, and leaves as soon as it is done.

    `call` runs a function in the model's own thread.
    """

    def __init__(
        self, writer: Writer, call: Callable[[Callable[[], Any]], Awaitable[Any]], batch_size: int
    ) -> None:
        self.writer, self.call, self._batch_size = writer, call, batch_size
        self._waiting: deque[Answer] = deque()
        self._answers: dict[Line, Answer] = {}
        self._groups: list[Group] = []
        self._layouts: Layouts = {}
        self._worker: asyncio.Task[None] | None = None

    @contextmanager
    def writing(
        self, prompts: Sequence[Prompt], options: Sequence[DecodeOptions], stops: Sequence[str]
    ) -> Iterator[AsyncIterator[list[Progress]]]:
        """Gives all the answers so far, whenever one has grown. Leaving the block ends them."""
        changed, writer, answers = asyncio.Event(), self.writer, []
        for number, (prompt, own) in enumerate(zip(prompts, options, strict=True)):
            tokens = last_window(writer.model, prompt.tokens)
            line = Line(tokens, prompt.source, number, 1, writer.vocabulary.stop_ids, own)
            answers.append(Answer(prompt, line, stops, changed))
        self._waiting.extend(answers)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            yield _updates(answers, changed)
        finally:
            for answer in answers:
                answer.is_wanted = False
            self._waiting = deque(one for one in self._waiting if one.is_wanted)

    async def _work(self) -> None:
        while self._waiting or self._groups:
            newcomers = {answer.line: answer for answer in self._admitted()}
            self._answers |= newcomers
            await self.call(functools.partial(self._step, [*newcomers]))
            for answer in self._answers.values():
                answer.changed.set()
            going = (line for group in self._groups for line in group.lines)
            self._answers = {line: self._answers[line] for line in going}

    def _admitted(self) -> list[Answer]:
        room = self._batch_size - len(self._answers) if len(self._groups) < _MOST_GROUPS else 0
        taken: list[Answer] = []
        longest = 0
        while self._waiting and len(taken) < room:
            prompt = self._waiting[0].prompt
            longest = max(longest, len(prompt.tokens) + len(prompt.source))
            if taken and longest * (len(taken) + 1) > _TOKENS_READ_AT_ONCE:
                break
            taken.append(self._waiting.popleft())
        return taken

    @torch.inference_mode()
    def _step(self, newcomers: list[Line]) -> None:
        going: list[Group] = []
        for known in [*self._groups, None] if newcomers else self._groups:
            answers = [self._answers[line] for line in (known.lines if known else newcomers)]
            try:
                group = known or self._group_of(newcomers)
                group.step()
                for answer in answers:
                    answer.progress = self._progress(answer)
                    if answer.progress.finish_reason or not answer.is_wanted:
                        answer.line.abandon()
                group.drop_finished()
                if group.lines and not any(other.absorb(group) for other in going):
                    going.append(group)
            except Exception as error:
                for answer in answers:
                    answer.error = error
        self._groups = going

    def _group_of(self, lines: list[Line]) -> Group:
        writer = self.writer
        return Group(writer.model, lines, writer.banned, len(writer.vocabulary), self._layouts)

    def _progress(self, answer: Answer) -> Progress:
        line = answer.line
        ids = line.written()
        text = self.writer.text(answer.prompt, ids)
        if ends := [at for stop in answer.stops if (at := text.find(stop)) >= 0]:
            return Progress(text[: min(ends)], len(ids), "stop")
        if line.live:
            return Progress(_before_stop(self.writer.settled(text), answer.stops), len(ids))
        if len(ids) == line.limit:
            return Progress(text, len(ids), "length")
        return Progress(text, len(ids) + 1, "stop")


def _before_stop(text: str, stops: Sequence[str]) -> str:
    """Without an end that may be the start of a stop string."""
    earliest = max(0, len(text) - max(map(len, stops), default=0))
    for at, stop in itertools.product(range(earliest, len(text)), stops):
        if stop.startswith(text[at:]):
            return text[:at]
    return text


async def _updates(answers: list[Answer], changed: asyncio.Event) -> AsyncIterator[list[Progress]]:
    """A slow reader skips some, so nothing piles up for it."""
    found = [Progress()]
    while not all(one.finish_reason for one in found):
        await changed.wait()
        changed.clear()
        for error in filter(None, (answer.error for answer in answers)):
            raise error
        found = [answer.progress for answer in answers]
        yield found
