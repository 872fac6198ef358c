"""A DNC that reads a sentence at each time step."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from glassrun._recipes.dnc.model import DNC, State


class StoryDNC(DNC):
    """Reads a fact at each time step. A question then reads the memory, and changes nothing.

    `facts` and `questions` are `[batch, sentences, words]`, and `times` `[batch, questions]` counts
    the facts before each question. A question is the input for `question_steps` time steps, so that
    one look-up can lead to the next. The logits are `[batch, questions, answer_words, vocabulary]`,
    where the word 0 is none.
    """

    def __init__(
        self,
        vocabulary: int,
        sentence_words: int,
        answer_words: int,
        question_steps: int,
        **options: Any,
    ) -> None:
        width, hidden = options["width"], options["hidden_size"]
        super().__init__(width, hidden, **options)
        self.words = nn.Embedding(vocabulary, width)
        self.places = nn.Embedding(2 * sentence_words, width)
        self.question_steps = nn.Embedding(question_steps, width)
        # A sentence starts out as nearly a bag of words, so that shared words make sentences alike.
        nn.init.normal_(self.words.weight, std=0.3)
        nn.init.normal_(self.places.weight, mean=0.5, std=0.3)
        nn.init.normal_(self.question_steps.weight, std=0.3)
        self.answer = nn.Linear(hidden, answer_words * vocabulary)

    def forward(self, facts: Tensor, questions: Tensor, times: Tensor) -> Tensor:  # type: ignore[override]
        with torch.autocast(facts.device.type, enabled=False), self._any_batch_size():
            sentences = self._encode(torch.cat([facts, questions], 1))
            told, asked = sentences.tensor_split([facts.shape[1]], 1)
            # All questions go on at once, each from the state that its last fact left.
            rows = torch.arange(len(times), device=times.device)[:, None]
            chosen = (times * len(times) + rows).flatten()
            history = zip(*self._states(told), strict=True)
            state = State(*(torch.cat(part).index_select(0, chosen) for part in history))
            steps = asked.flatten(0, 1)[:, None] + self.question_steps.weight
            *_, state = self._states(steps, state, writes=False)
            logits: Tensor = self.answer(F.gelu(self.output(state.features)))
        return logits.view(*times.shape, -1, self.words.num_embeddings)

    def _any_batch_size(self) -> AbstractContextManager[Any]:
        """Or else the cell is compiled for the first size, and then again for all the rest."""
        if not self.compile_cell or torch.compiler.is_compiling():
            return nullcontext()
        config: Any = torch.compiler.config
        return config.patch(dynamic_sources=r"L\['(projected|state)'\].*:0")  # type: ignore[no-any-return]

    def _encode(self, words: Tensor) -> Tensor:
        """The sum of the words' vectors, each scaled by its place from the start and from the end.

        A table of every word in every place is much smaller than a batch of their vectors.
        """
        places, present = words.shape[-1], words > 0
        from_start = torch.arange(places, device=words.device).expand_as(words)
        from_end = places + (present.sum(-1, keepdim=True) - 1 - from_start).clamp(min=0)
        table = F.pad(self.words.weight[1:], (0, 0, 1, 0))[:, None] * self.places.weight
        rows = torch.cat([2 * places * words + place for place in (from_start, from_end)], -1)
        sums = F.embedding_bag(rows.flatten(0, 1), table.flatten(0, 1), mode="sum")
        return F.layer_norm(sums, sums.shape[-1:]).view(*words.shape[:2], -1)
