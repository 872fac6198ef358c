"""A run's model as something that writes text: from messages or a text to tokens, and back."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from glassrun._data.chats.layouts import chat_of
from glassrun._data.text.starts import start_of
from glassrun._tasks.chats import ChatTask
from glassrun._tasks.decoding.model import context_of, reads_source
from glassrun._tasks.decoding.options import DecodeOptions
from glassrun._tasks.decoding.search import Search
from glassrun._tasks.decoding.text import chunks_of, never_generated
from glassrun._tasks.tasks import Task
from glassrun._tasks.text import TextTask
from glassrun._util.errors import GlassrunError, option, warn

Messages = Sequence[Mapping[str, Any]]
LONGEST_PROMPT = 1_000_000  # In characters. Tokenising takes some 150 bytes for each.
_LEAD = 8
_BATCHES_AHEAD = 16
# A beam ends only when no longer answer could win, so its cost grows with its limit.
_ANSWER_TOKENS, _ANSWER_TOKENS_IN_A_BEAM = 1024, 256


class TooLongError(GlassrunError):
    """The model cannot read so long a prompt."""


class Prompt(NamedTuple):
    tokens: list[int]
    source: list[int]
    """What an encoder reads."""
    lead: list[int]
    """The end of a text that is continued. Only the joint shows whether a space belongs there."""
    is_cut: bool = False


class Written(NamedTuple):
    text: str
    has_stopped: bool
    """By itself, and not at the limit."""


class Writer:
    """For a model of lines. It continues a text, or if it has an encoder, answers it."""

    def __init__(self, model: nn.Module, task: TextTask) -> None:
        self.model, self.vocabulary = model, task.vocabulary
        self.banned, self.context = never_generated(task.vocabulary), context_of(model)
        self.has_encoder = reads_source(model)

    def of_text(self, text: str) -> Prompt:
        vocabulary = self.vocabulary
        ids = vocabulary.encode(vocabulary.normalize(text))
        if not self.has_encoder:
            lead = [one for one in ids[-_LEAD:] if one != vocabulary.eos_id]
            return Prompt([*vocabulary.start_ids, *ids], [], lead)
        start, read = (
            start_of(self.model, vocabulary.eos_id),
            ids[: self.context and self.context - 1],
        )
        return Prompt([start], [*read, vocabulary.eos_id], [], len(read) < len(ids))

    def of_messages(self, messages: Messages, tools: Sequence[Any] | None = None) -> Prompt:
        """It knows no roles and no turns, so it takes the last message as its text."""
        return self.of_text(chat_of(list(messages)).messages[-1]["content"])

    def of_question(self, text: str) -> Prompt:
        return self.of_messages([{"role": "user", "content": text}])

    def limit(self, prompt: Prompt, asked: int | None, beam_size: int = 1) -> int:
        """The most tokens to write."""
        return asked or len(prompt.source) + 100

    def text(self, prompt: Prompt, ids: list[int]) -> str:
        decode = self.vocabulary.decode
        return decode(prompt.lead + ids)[len(decode(prompt.lead)) :]

    def settled(self, text: str) -> str:
        """The part of an unfinished text that no later token can change."""
        tokenizer = getattr(self.vocabulary, "tokenizer", None)
        if getattr(tokenizer, "clean_up_tokenization_spaces", False):
            text = text[:-3]  # It may yet drop the space in "do n't".
        return text.rstrip("\ufffd")  # This stands for a character whose last bytes are to come.

    def write(self, prompts: Sequence[Prompt], options: DecodeOptions) -> Iterator[Written]:
        """The best answer to each prompt, in order. By default the search is greedy."""
        if options.n_best > 1:
            raise GlassrunError(f"Each prompt gets one answer. Leave out {option('n_best')}.")
        width, vocabulary, cut_off = options.beam_size or 1, self.vocabulary, 0
        options = dataclasses.replace(options, beam_size=width)
        search = Search(self.model, vocabulary.stop_ids, options, self.banned, len(vocabulary))
        if cut := sum(prompt.is_cut for prompt in prompts):
            warn(f"{cut:,} prompt(s) are too long for the encoder, which reads only their start.")
        for chunk in chunks_of(prompts, options.batch_size * _BATCHES_AHEAD):
            sources = [prompt.source for prompt in chunk] if self.has_encoder else None
            limits = [self.limit(prompt, options.max_new_tokens, width) for prompt in chunk]
            found = search.run([prompt.tokens for prompt in chunk], sources, limits)
            for prompt, limit, (best,) in zip(chunk, limits, found, strict=True):
                cut_off += len(best.ids) == limit
                yield Written(self.text(prompt, best.ids), len(best.ids) < limit)
        if cut_off:
            warn(
                f"{cut_off:,} of {len(prompts):,} answers did not stop by themselves. They end at "
                f"{option('max_new_tokens')}, or where the model's context is full."
            )


class ChatWriter(Writer):
    """Messages go through the template, as in training."""

    def __init__(self, model: nn.Module, task: ChatTask) -> None:
        super().__init__(model, task)
        self.template, self._start_id = task.template, task.start_id

    def of_text(self, text: str) -> Prompt:
        if self.has_encoder:
            return self.of_question(text)
        tokens = self._fitting(super().of_text(text).tokens)
        if not self.vocabulary.prefix_ids:  # EOS parts lines in training, and no chat has it first.
            tokens = tokens[1:] or tokens
        return Prompt(tokens, [], tokens[-_LEAD:])

    def of_messages(self, messages: Messages, tools: Sequence[Any] | None = None) -> Prompt:
        chat = chat_of({"messages": list(messages), "tools": tools})
        ids = self.vocabulary.encode(self.template.render(chat, prompting=True))
        if not ids:
            raise GlassrunError("the prompt is empty.")
        if self._start_id is None:
            return Prompt(self._fitting(ids), [], [])
        source = self.template.cut(ids)
        return Prompt([self._start_id], source, [], len(source) < len(ids))

    def limit(self, prompt: Prompt, asked: int | None, beam_size: int = 1) -> int:
        wanted = asked or (_ANSWER_TOKENS if beam_size == 1 else _ANSWER_TOKENS_IN_A_BEAM)
        return min(wanted, self.context - len(prompt.tokens)) if self.context else wanted

    def text(self, prompt: Prompt, ids: list[int]) -> str:
        return self.template.text(prompt.lead + ids)[len(self.template.text(prompt.lead)) :]

    def _fitting(self, ids: list[int]) -> list[int]:
        if self.context and len(ids) >= self.context:
            raise TooLongError(
                f"the prompt has {len(ids):,} tokens, which leaves no room for an answer in the "
                f"model's context of {self.context:,}."
            )
        return ids


def writer_of(model: nn.Module, task: Task) -> Writer | None:
    """None unless the model writes its answers token by token."""
    if not isinstance(task, TextTask):
        return None
    if isinstance(task, ChatTask):
        return ChatWriter(model, task)
    task.decoder(model)  # It gives the model its context, and asks for the problem that is meant.
    return Writer(model, task)
