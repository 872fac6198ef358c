"""The model `pretrained_lm`: a causal language model, fine-tuned on the problem `text`."""

import copy
import functools
import inspect
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from glassrun import GlassrunError, HParams, KeyValueCache, Recipe, Vocabulary, register_model
from glassrun._recipes.pretrained import loading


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


class CausalModel(nn.Module):
    """From `[batch, time]` tokens to logits. Some models have spare outputs, which are cut off."""

    def __init__(self, model: Any, size: int, context: int, folder: Path) -> None:
        super().__init__()
        self.model, self.context, self._size, self._folder = model, context, size, folder
        # transformers has renamed it.
        renamed = "cache" in inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if renamed else "past_key_values"

    def forward(self, tokens: Tensor, cache: KeyValueCache | None = None) -> Tensor:
        if cache is None:
            return self._cut(self.model(input_ids=tokens, use_cache=False).logits)
        state, past = cache.state, loading.library("transformers").DynamicCache()
        for layer in range(len(state) // 2):
            past.update(state[layer, "keys"], state[layer, "values"], layer)
        logits = self.model(input_ids=tokens, use_cache=True, **{self._cache_argument: past}).logits
        if not past.layers:
            raise GlassrunError("This model keeps no keys and values, so it cannot be decoded.")
        for layer, kept in enumerate(past.layers):
            state[layer, "keys"], state[layer, "values"] = kept.keys, kept.values
        return self._cut(logits)

    def _cut(self, logits: Tensor) -> Tensor:
        return logits[..., : self._size]

    def save_pretrained(self, folder: Path) -> None:
        """In Hugging Face's layout, with any adapters merged into the weights."""
        model = copy.deepcopy(self.model)
        for name, module in [*model.named_modules()]:
            if hasattr(module, "base_layer"):
                module.merge()
                model.set_submodule(name, module.base_layer)
        vars(model).pop("peft_config", None)
        with loading.quietly():
            model.save_pretrained(folder)
        loading.load("AutoTokenizer", self._folder).save_pretrained(folder)

    def from_pretrained(self, folder: Path) -> "CausalModel":
        model = loading.load_model("AutoModelForCausalLM", folder)
        return CausalModel(model, self._size, self.context, folder)


@register_model("pretrained_lm")
class PretrainedLanguageModel(Recipe):
    """A Hugging Face causal language model, with LoRA or tuned whole."""

    hparams_class = LanguageHParams

    @functools.cached_property
    def _folder(self) -> Path:
        path = self.data.assets / "vocabulary.json"
        stored = json.loads(path.read_bytes()) if path.is_file() else {}
        if "source" not in stored or self.data.features.keys() != {"targets"}:
            raise GlassrunError(
                "The model pretrained_lm needs the problem text, made with the model's own "
                f"vocabulary: give datagen the vocabulary {self.hparams.pretrained or 'NAME'}."
            )
        return loading.folder_of(self.hparams.pretrained or stored["source"], self.data.assets)

    def save_assets(self, folder: Path) -> None:
        loading.copy_into(folder, self._folder)

    def build(self) -> nn.Module:
        folder, vocabulary = self._folder, Vocabulary.load(self.data.assets)
        if Vocabulary.load(folder).tokens != vocabulary.tokens:
            name = self.hparams.pretrained or folder
            raise GlassrunError(f"The data was made with another vocabulary than {name}'s.")
        model = loading.load_model("AutoModelForCausalLM", folder)
        longest = getattr(model.config, "max_position_embeddings", None) or self.hparams.max_length
        if self.hparams.max_length > longest:
            raise GlassrunError(f"The hparam 'max_length' is past this model's limit of {longest}.")
        loading.tune(model, self.hparams.tuning, self.hparams.lora_rank)
        return CausalModel(model, len(vocabulary), self.hparams.max_length, folder)
