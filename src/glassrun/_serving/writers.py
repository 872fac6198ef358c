"""A run's model as something that writes text: from messages or a text to tokens, and back."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from glassrun._data.text.starts import start_of
from glassrun._tasks.decoding.model import context_of, reads_source
from glassrun._tasks.decoding.text import never_generated
from glassrun._tasks.tasks import Task
from glassrun._tasks.text import TextTask
from glassrun._util.errors import GlassrunError

Messages = Sequence[Mapping[str, Any]]
LONGEST_PROMPT = 1_000_000  # In characters. Tokenising takes some 150 bytes for each.
_LEAD = 8


class TooLongError(GlassrunError):
    """The model cannot read so long a prompt."""


class Prompt(NamedTuple):
    tokens: list[int]
    source: list[int]
    """What an encoder reads."""
    lead: list[int]
    """The end of a text that is continued. Only the joint shows whether a space belongs there."""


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
        start = start_of(self.model, vocabulary.eos_id)
        return self.fitting(Prompt([start], [*ids, vocabulary.eos_id], []))

    def of_messages(self, messages: Messages, tools: Sequence[Any] | None = None) -> Prompt:
        """It knows no roles and no turns, so it takes the last message as its text."""
        content = messages[-1].get("content") or ""
        parts = [content] if isinstance(content, str) else [part["text"] for part in content]
        return self.of_text("".join(parts))

    def of_question(self, text: str) -> Prompt:
        return self.of_messages([{"role": "user", "content": text}])

    def fitting(self, prompt: Prompt) -> Prompt:
        length = len(prompt.source or prompt.tokens)
        if self.context and length > self.context:
            raise TooLongError(
                f"The prompt has {length:,} tokens, and the model reads at most {self.context:,}."
            )
        return prompt

    def limit(self, prompt: Prompt, asked: int | None) -> int:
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


def writer_of(model: nn.Module, task: Task) -> Writer | None:
    """None unless the model writes its answers token by token."""
    if not isinstance(task, TextTask):
        return None
    task.decoder(model)  # It gives the model its context, and asks for the problem that is meant.
    return Writer(model.eval(), task)
