"""Three networks that predict the next token, and the tied embedding that they share."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from glassrun import KeyValueCache
from glassrun._recipes.text import ctranslate
from glassrun._recipes.text.layers import Source, Stack, frequencies, position_angles
from glassrun._recipes.text.operations import dropout


class TokenModel(nn.Module):
    """Embeds tokens, and scores the next one against the same table.

    `dropout` applies on the way in and on the way out. `context` tells decoding how many
    positions the model was trained on. With `logits=False`, `forward` gives the states that
    `sampled_loss` takes.
    """

    def __init__(self, size: int, width: int, dropout: float, context: int | None) -> None:
        super().__init__()
        self.dropout, self.context = dropout, context
        self.embedding = nn.Embedding(size, width)
        # Any larger, and an untrained model is sure that each token repeats.
        nn.init.normal_(self.embedding.weight, std=4 / width)
        self.output_bias = nn.Parameter(torch.zeros(size))

    def embed(self, tokens: Tensor) -> Tensor:
        return self._drop(self.embedding(tokens) * math.sqrt(self.embedding.embedding_dim))

    def logits(self, hidden: Tensor, cache: KeyValueCache | None) -> Tensor:
        """Decoding reads only the last position, so with a cache no other is computed."""
        if cache is not None:
            return cache.linear(hidden[:, -1:], self.embedding.weight, self.output_bias)
        return F.linear(self._drop(hidden), self.embedding.weight, self.output_bias)

    def sampled_loss(
        self, hidden: Tensor, targets: Tensor, share: float, smoothing: float
    ) -> Tensor:
        """The summed cross-entropy of `[tokens, width]` states, over part of the vocabulary.

        Every target of the batch takes part, and each other token does with probability `share`.
        Those stand for `1 / share` tokens each, so that the softmax's sum stays unbiased.
        """
        weights = (torch.rand_like(self.output_bias) < share) / share
        weights[targets] = 1
        kept = weights.nonzero()[:, 0]
        logits = F.linear(
            self._drop(hidden), self.embedding(kept), self.output_bias[kept] + weights[kept].log()
        )
        positions = torch.searchsorted(kept, targets)
        return F.cross_entropy(logits, positions, reduction="sum", label_smoothing=smoothing)

    def _drop(self, x: Tensor) -> Tensor:
        return dropout(x, self.dropout) if self.training else x


class AttentionLM(TokenModel):
    """`[batch, time]` tokens to `[batch, time, vocabulary]` logits, by causal attention."""

    def __init__(self, size: int, decoder: Stack, *, dropout: float, context: int | None) -> None:
        super().__init__(size, decoder.width, dropout, context)
        self.decoder = decoder

    def forward(
        self, tokens: Tensor, *, cache: KeyValueCache | None = None, logits: bool = True
    ) -> Tensor:
        hidden: Tensor = self.decoder(self.embed(tokens), cache=cache)
        return self.logits(hidden, cache) if logits else hidden

    def _ctranslate2_spec(self, specs: Any, longest: int) -> Any:
        return ctranslate.language_model_spec(specs, self)


class LSTMLM(TokenModel):
    """`[batch, time]` tokens to `[batch, time, vocabulary]` logits, by a stack of LSTMs."""

    def __init__(self, size: int, lstm: nn.LSTM, *, dropout: float, context: int | None) -> None:
        super().__init__(size, lstm.hidden_size, dropout, context)
        self.lstm = lstm

    def forward(
        self, tokens: Tensor, *, cache: KeyValueCache | None = None, logits: bool = True
    ) -> Tensor:
        hidden: Tensor
        state = None
        if cache is not None and cache.length:
            # The cache wants rows first: [rows, 2, layers, width].
            state = cache.state[self].permute(1, 2, 0, 3).contiguous().unbind()
        hidden, state = self.lstm(self.embed(tokens), state)
        if cache is not None:
            cache.state[self] = torch.stack(state).permute(2, 0, 1, 3)
        return self.logits(hidden, cache) if logits else hidden


class Transformer(TokenModel):
    """An encoder and a decoder: the logits of the target token after each of `tokens`."""

    frequencies: Tensor

    def __init__(
        self, size: int, encoder: Stack, decoder: Stack, *, dropout: float, context: int | None
    ) -> None:
        super().__init__(size, decoder.width, dropout, context)
        self.encoder, self.decoder = encoder, decoder
        self.register_buffer(
            "frequencies", frequencies(decoder.width)[decoder.width // 2 :], persistent=False
        )

    def forward(
        self,
        tokens: Tensor,
        inputs: Tensor,
        inputs_length: Tensor,
        *,
        cache: KeyValueCache | None = None,
        logits: bool = True,
    ) -> Tensor:
        positions = torch.arange(inputs.shape[1], device=inputs.device)
        mask = positions < inputs_length[:, None, None, None]

        def encode() -> Tensor:
            encoded: Tensor = self.encoder(self._placed(inputs, None), mask=mask)
            return encoded

        source = Source(encode() if cache is None else cache.once(self, encode), mask)
        hidden: Tensor = self.decoder(self._placed(tokens, cache), source=source, cache=cache)
        return self.logits(hidden, cache) if logits else hidden

    def _placed(self, tokens: Tensor, cache: KeyValueCache | None) -> Tensor:
        """Rotary positions are relative to one sequence. Aligning two needs absolute ones."""
        return self.embed(tokens) + self._positions(tokens, cache)

    def _positions(self, tokens: Tensor, cache: KeyValueCache | None) -> Tensor:
        angles = position_angles(tokens, self.frequencies, cache)
        return torch.cat([angles.sin(), angles.cos()], 1)

    def _ctranslate2_spec(self, specs: Any, longest: int) -> Any:
        positions = self._positions(self.frequencies.new_zeros(1, longest), None)
        return ctranslate.translator_spec(specs, self, positions)
