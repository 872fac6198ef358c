"""The text models by name, and their hparams sets."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import nn

from glassrun import (
    GlassrunError,
    HParams,
    Kind,
    LanguageModelling,
    Mean,
    Recipe,
    TextToText,
    Vocabulary,
    register_hparams,
    register_model,
)
from glassrun._recipes.kernels import keep_few_kernels
from glassrun._recipes.text.layers import Stack
from glassrun._recipes.text.networks import LSTMLM, AttentionLM, TokenModel, Transformer

Fraction = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True, kw_only=True)
class TextHParams(HParams):
    batch_size: PositiveInt = 2048
    """In tokens."""
    max_length: PositiveInt = 256
    hidden_size: PositiveInt = 256
    num_hidden_layers: PositiveInt = 2
    dropout: Fraction = 0.1
    embedding_dropout: Fraction = 0.1
    softmax_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the vocabulary, besides the batch's own tokens, that a step on a CPU scores."""


@dataclass(frozen=True, kw_only=True)
class AttentionHParams(TextHParams):
    filter_size: PositiveInt = 1024
    num_heads: PositiveInt = 4


@dataclass(frozen=True, kw_only=True)
class LSTMHParams(TextHParams):
    max_length: PositiveInt = 64
    learning_rate: Annotated[float, Field(ge=0)] = 4e-3


class TextRecipe(Recipe):
    kind: Kind = LanguageModelling()

    def network(self, size: int, **options: Any) -> TokenModel:
        raise NotImplementedError

    def build(self) -> nn.Module:
        if not self.data.kind or self.data.kind.feature_names() != self.kind.feature_names():
            raise GlassrunError(
                f"This model needs a problem of the kind {type(self.kind).__name__}, and "
                f"{self.data.name!r} is {type(self.data.kind).__name__}. attention_lm and lstm_lm "
                "model language, and transformer turns text into text."
            )
        vocabulary, hparams = Vocabulary.load(self.data.assets), self.hparams
        if hparams.softmax_share < 1:
            keep_few_kernels()
        size = len(vocabulary)
        model = self.network(size, dropout=hparams.embedding_dropout, context=hparams.max_length)
        # Words are numbered commonest first, so Zipf's law guesses how often each occurs.
        if vocabulary.unit == "words":
            model.output_bias.data = -torch.arange(2.0, size + 2).log()
        if vocabulary.pad_id is not None:
            model.output_bias.data[vocabulary.pad_id] = -20
        return model

    def loss(self, model: Any, batch: Any) -> Any:
        share = self.hparams.softmax_share
        # A sample's size is known only on the device, and reading it would stall each step.
        if share == 1 or not model.training or not batch["targets"].is_cpu:
            return super().loss(model, batch)
        source = [batch[name] for name in ("inputs", "inputs_length") if name in batch]
        scored = batch["targets"] >= 0
        hidden = model(batch["tokens"], *source, logits=False)[scored]
        targets = batch["targets"][scored]
        total = model.sampled_loss(hidden, targets, share, self.hparams.label_smoothing)
        return Mean(total, len(targets))

    def stack(self, *, reads_source: bool = False) -> Stack:
        h = self.hparams
        shape = (h.num_hidden_layers, h.hidden_size, h.filter_size, h.num_heads)
        return Stack(*shape, h.dropout, reads_source=reads_source)


@register_model("attention_lm")
class AttentionLMRecipe(TextRecipe):
    """A decoder-only Transformer language model."""

    hparams_class = AttentionHParams

    def network(self, size: int, **options: Any) -> TokenModel:
        return AttentionLM(size, self.stack(), **options)


@register_model("lstm_lm")
class LSTMLMRecipe(TextRecipe):
    """An LSTM language model."""

    hparams_class = LSTMHParams

    def network(self, size: int, **options: Any) -> TokenModel:
        width, layers = self.hparams.hidden_size, self.hparams.num_hidden_layers
        between = self.hparams.dropout if layers > 1 else 0
        lstm = nn.LSTM(width, width, layers, batch_first=True, dropout=between)
        return LSTMLM(size, lstm, **options)


@register_model("transformer")
class TransformerRecipe(TextRecipe):
    """An encoder-decoder Transformer, for translation and other text to text."""

    hparams_class = AttentionHParams
    kind = TextToText()

    def network(self, size: int, **options: Any) -> TokenModel:
        return Transformer(size, self.stack(), self.stack(reads_source=True), **options)


# The shapes of the sets named base, small and tiny are tensor2tensor's.
_ADAM = AttentionHParams(beta2=0.98, schedule="inverse_sqrt", clip_norm=1.0)
_MUON = AttentionHParams(
    optimizer="muon",
    muon_learning_rate=0.015,
    learning_rate=5e-3,
    momentum=0.9,
    beta2=0.98,
    weight_decay=0.1,
    schedule="linear",
    warmup_steps=40,
    hold=0.3,
    clip_norm=1.0,
)


def _register(name: str, model: str, base: AttentionHParams, shape: str, **changes: Any) -> None:
    """`shape` is layers/hidden size/filter size/heads."""
    names = ("num_hidden_layers", "hidden_size", "filter_size", "num_heads")
    sizes: dict[str, Any] = dict(zip(names, map(int, shape.split("/")), strict=True))
    register_hparams(name, model, dataclasses.replace(base, **sizes, **changes))


_register(
    "attention_lm_base",
    "attention_lm",
    _ADAM,
    "6/1024/4096/8",
    batch_size=8192,
    learning_rate=7e-4,
    warmup_steps=2000,
)
_register(
    "attention_lm_quick",
    "attention_lm",
    _MUON,
    "3/192/768/4",
    batch_size=3072,
    max_length=96,
    epochs=8,
    embedding_dropout=0.2,
    softmax_share=0.15,
)
_register(
    "transformer_base",
    "transformer",
    _ADAM,
    "6/512/2048/8",
    batch_size=4096,
    learning_rate=7e-4,
    warmup_steps=4000,
    label_smoothing=0.1,
)
_register(
    "transformer_small",
    "transformer",
    _ADAM,
    "2/256/1024/4",
    batch_size=4096,
    learning_rate=1.5e-3,
    warmup_steps=400,
    label_smoothing=0.1,
)
_register(
    "transformer_tiny",
    "transformer",
    _ADAM,
    "2/128/512/4",
    batch_size=1024,
    learning_rate=3e-3,
    warmup_steps=100,
    label_smoothing=0.1,
)
_register(
    "transformer_quick",
    "transformer",
    _MUON,
    "3/192/512/4",
    batch_size=2560,
    epochs=12,
    dropout=0.15,
    label_smoothing=0.1,
    softmax_share=0.15,
)
register_hparams(
    "lstm_lm_base",
    "lstm_lm",
    LSTMHParams(
        embedding_dropout=0.2,
        dropout=0.2,
        schedule="linear",
        warmup_steps=50,
        clip_norm=1.0,
        weight_decay=0.1,
        epochs=8,
    ),
)
