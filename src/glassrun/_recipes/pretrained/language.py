"""The model `pretrained_lm`: a causal language model, fine-tuned on the problem `text`."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import nn

from glassrun import GlassrunError, HParams, Recipe, Vocabulary, register_model
from glassrun._recipes.pretrained import loading, narrow
from glassrun._recipes.pretrained.networks import CausalModel


@dataclass(frozen=True, kw_only=True)
class LanguageHParams(HParams):
    """By default `pretrained` is the model whose vocabulary the data was made with.

    The learning rate suits LoRA. To tune the whole model, lower it to about 5e-5.
    """

    pretrained: str | None = None
    tuning: Literal["lora", "whole"] = "lora"
    lora_rank: PositiveInt = 8
    batch_size: PositiveInt = 1024
    """In tokens."""
    max_length: PositiveInt = 256
    learning_rate: NonNegativeFloat = 3e-4
    warmup_steps: NonNegativeInt = 10
    schedule: Literal["constant", "linear", "cosine", "inverse_sqrt"] = "linear"
    clip_norm: PositiveFloat | None = 1.0


class LanguageRecipe(Recipe):
    """What the models that write text share. The data was made with the model's own vocabulary."""

    @functools.cached_property
    def vocabulary(self) -> Any:
        return Vocabulary.load(self.data.assets)

    @functools.cached_property
    def folder(self) -> Path:
        name = self.hparams.pretrained or self.vocabulary.source
        return loading.folder_of(name, self.data.assets)

    def save_assets(self, folder: Path) -> None:
        loading.copy_into(folder, self.folder)

    def tuned(self, auto_class: str) -> Any:
        """transformers' model, with what `tuning` trains left trainable."""
        own, theirs = self.vocabulary.tokens, Vocabulary.load(self.folder).tokens
        if [*filter(None, own)] != [*filter(None, theirs)]:
            name = self.hparams.pretrained or self.folder
            raise GlassrunError(f"The data was made with another vocabulary than {name}'s.")
        # The checkpoints of a run of format 2 know its frozen weights as float32.
        if self.hparams.tuning == "whole" or self.vocabulary.is_of_format_2:
            return self.in_float32(auto_class)
        model = loading.load_model(auto_class, self.folder, "auto")
        loading.tune(model, self.hparams.tuning, self.hparams.lora_rank)
        narrow.widen_on_use(model)
        return model

    def in_float32(self, auto_class: str) -> Any:
        model = loading.load_model(auto_class, self.folder)
        loading.tune(model, self.hparams.tuning, self.hparams.lora_rank)
        return model


@register_model("pretrained_lm")
class PretrainedLanguageModel(LanguageRecipe):
    """A Hugging Face causal language model, with LoRA or tuned whole."""

    hparams_class = LanguageHParams

    def build(self) -> nn.Module:
        is_text = self.data.features.keys() == {"targets"}
        if not is_text or self.vocabulary.unit != "pretrained":
            raise GlassrunError(
                "The model pretrained_lm needs the problem text, made with the model's own "
                f"vocabulary: give datagen the vocabulary {self.hparams.pretrained or 'NAME'}."
            )
        model, context = self.tuned(CausalModel.auto_class), self.hparams.max_length
        longest = getattr(model.config, "max_position_embeddings", None) or context
        if context > longest:
            raise GlassrunError(f"The hparam 'max_length' is past this model's limit of {longest}.")
        rebuild = functools.partial(self.in_float32, CausalModel.auto_class)
        return CausalModel(model, self.vocabulary, context, rebuild)
