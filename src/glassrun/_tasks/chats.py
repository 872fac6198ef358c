"""The input, loss and samples of chats and pairs."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from glassrun._core.metrics import Metric
from glassrun._data.chats.kind import Chats, stored_chat
from glassrun._data.chats.layouts import Chat
from glassrun._data.chats.source import Answers
from glassrun._data.chats.template import ChatTemplate
from glassrun._data.info import DataInfo
from glassrun._data.kinds import Batch
from glassrun._data.readers.reader import InputReader
from glassrun._data.split_records import by_problem
from glassrun._data.text.sources import IGNORED
from glassrun._data.text.vocabulary import PretrainedVocabulary
from glassrun._tasks.decoding import DecodeOptions
from glassrun._tasks.hparams import HParams
from glassrun._tasks.tasks import register_task
from glassrun._tasks.text import TextTask, made_up_source, model_arguments
from glassrun._training.hooks import Hook
from glassrun.records import Records

_SAMPLES, _SAMPLED_TOKENS = 3, 80


@register_task(Chats)
class ChatTask(TextTask):
    """`batch_size` counts examples, and every mean is over the tokens of answers.

    The model is given the mask `scored=`, and returns `[count, vocabulary]` logits for it alone.
    """

    evaluation_cost = 0.5

    def __init__(self, hparams: HParams, data: DataInfo) -> None:
        super().__init__(hparams, data)
        self.context: int = self.kind.max_length
        self.start_id: int | None = self.kind.start_id

    @functools.cached_property
    def template(self) -> ChatTemplate:
        assert isinstance(self.vocabulary, PretrainedVocabulary)
        return ChatTemplate(self.vocabulary, None if self.start_id is None else self.context)

    def reader(self, records: Records, training: bool) -> InputReader:
        """Training draws examples of any lengths, so that no step learns only short answers."""
        self._sampled |= by_problem(records)
        source, size = Answers(records, self.kind), self.batch_size(training)
        if training:
            return InputReader(source, batch_size=size)
        return InputReader(source, batch_tokens=math.ceil(size * records.lengths("tokens").mean()))

    def loss(self, model: nn.Module, batch: Any) -> dict[str, Metric]:
        scored = batch["targets"] != IGNORED
        logits = model(*model_arguments(batch), scored=scored)
        return self.token_metrics(logits, batch["targets"][scored], model.training)

    def hooks(self) -> Mapping[str, Hook]:
        return {}  # Writing samples would take longer than an evaluation does.

    def example_inputs(self, model: nn.Module, length: int | None) -> Batch:
        arrays = super().example_inputs(model, length)
        if self.start_id is None:
            return arrays
        return arrays | made_up_source(arrays["tokens"], len(self.vocabulary), length)

    def stored_chats(self, records: Records) -> Iterator[Chat]:
        """Each ends with its answer."""
        for start in range(0, len(records), 256):
            stored = records.batch(np.arange(start, min(start + 256, len(records))))
            yield from map(stored_chat, stored["chat"].tolist())

    def answers(self, model: nn.Module, chats: Sequence[Chat], options: DecodeOptions) -> list[str]:
        prompts = list(map(self.template.prompt_ids, chats))
        if self.start_id is None:
            found = self.generate(model, prompts, options=options)
        else:
            starts = [[self.start_id]] * len(prompts)
            found = self.generate(model, starts, sources=prompts, options=options)
        return list(map(self.template.text, found))

    def sample_chats(self, records: Records) -> list[Chat]:
        """A few with different prompts, among the shorter ones, which are quick to read."""
        order = np.argsort(records.lengths("tokens"), kind="stable")
        shown: dict[str, Chat] = {}
        for number in np.roll(order, -(len(order) // 4))[:100].tolist():
            chat = stored_chat(records.batch([number])["chat"][0])
            shown.setdefault(str(chat.prompt()), chat)
        return list(itertools.islice(shown.values(), _SAMPLES))

    def sample_answers(self, model: nn.Module, chats: Sequence[Chat]) -> list[str]:
        options = DecodeOptions(beam_size=1, max_new_tokens=_SAMPLED_TOKENS)
        return self.answers(model, [chat.prompt() for chat in chats], options)

    def sample_lines(self, model: nn.Module) -> list[str]:
        chats = [chat for one in self._sampled.values() for chat in self.sample_chats(one)]
        lines = []
        for chat, answer in zip(chats, self.sample_answers(model, chats), strict=True):
            lines += [f"prompt: {chat.messages[-2]['content']}", f"answer: {answer}", ""]
        return lines
