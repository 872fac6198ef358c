"""The model `pretrained_chat`: a language model or an encoder-decoder, tuned on `chats`."""

import functools
from dataclasses import dataclass
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import nn

from glassrun import Chats, GlassrunError, HParams, register_model
from glassrun._recipes.kernels import keep_few_kernels
from glassrun._recipes.pretrained import packing
from glassrun._recipes.pretrained.language import LanguageRecipe
from glassrun._recipes.pretrained.networks import CausalModel, EncoderDecoderModel


@dataclass(frozen=True, kw_only=True)
class ChatHParams(HParams):
    """By default `pretrained` is the model that the data was made for.

    The learning rate suits LoRA. To tune the whole model, divide it by ten.
    """

    pretrained: str | None = None
    tuning: Literal["lora", "whole"] = "lora"
    lora_rank: PositiveInt = 16
    packing: bool = True
    """Lay examples end to end, where the model can keep them apart, and do not pad them."""
    dropout: bool = False
    """Use the model's own dropout. It makes the loss depend on the micro-batches."""
    batch_size: PositiveInt = 8
    """In examples."""
    learning_rate: NonNegativeFloat = 3e-4
    warmup_steps: NonNegativeInt = 10
    schedule: Literal["constant", "linear", "cosine", "inverse_sqrt"] = "linear"
    clip_norm: PositiveFloat | None = 1.0
    microbatches: PositiveInt | Literal["auto"] = "auto"


@register_model("pretrained_chat")
class PretrainedChatModel(LanguageRecipe):
    """A Hugging Face language model or encoder-decoder that learns to answer."""

    hparams_class = ChatHParams

    def build(self) -> nn.Module:
        if not isinstance(kind := self.data.kind, Chats):
            raise GlassrunError(
                f"The model pretrained_chat needs the problem chats, not {self.data.name!r}."
            )
        keep_few_kernels()
        network = CausalModel if kind.start_id is None else EncoderDecoderModel
        model = self.tuned(network.auto_class).eval()
        config = model.config.get_text_config(decoder=True)
        context = getattr(config, "max_position_embeddings", None) or kind.max_length
        rebuild = functools.partial(self.in_float32, network.auto_class)
        packs = self.hparams.packing and network is CausalModel
        packs = packs and packing.keeps_examples_apart(model, len(self.vocabulary))
        options = {"dropout": self.hparams.dropout, "packs": packs}
        return network(model, self.vocabulary, context, rebuild, **options)
