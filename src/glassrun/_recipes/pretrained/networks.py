"""A language model of transformers, called as glassrun calls its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from glassrun import KeyValueCache
from glassrun._recipes.pretrained import adapters, left_padding, loading, narrow, packing


class LanguageModel(nn.Module):
    """`model` is transformers' own. `rebuild` makes it again in float32, with fresh adapters."""

    auto_class: str

    def __init__(
        self,
        model: Any,
        vocabulary: Any,
        context: int | None,
        rebuild: Callable[[], Any],
        *,
        dropout: bool = True,
        packs: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.context, self.packs = model, context, packs
        self._vocabulary, self._rebuild, self._dropout = vocabulary, rebuild, dropout
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.model.train(mode and self._dropout)
        return self

    def _run(self, cache: KeyValueCache | None, **inputs: Any) -> Tensor:
        """The model makes the cache that suits its layers, and is handed it again."""
        kept: Any = None if cache is None else cache.state.get(_OwnCache)
        with narrow.wide_copies_dropped():
            output = self.model(**inputs, use_cache=cache is not None, **(kept or {}))
        if cache is not None:
            state: Any = cache.state
            if found := {k: v for k, v in output.items() if hasattr(v, "reorder_cache")}:
                state[_OwnCache] = _OwnCache(found)
        logits: Tensor = output.logits
        size = len(self._vocabulary)  # One of format 2 leaves out the model's spare rows.
        return logits if logits.shape[-1] == size else logits[..., :size]

    @contextmanager
    def _logits_only_at(self, places: Any) -> Iterator[None]:
        """The model still applies whatever it does to its logits, such as a cap or a scale."""

        def chosen(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            return arguments[0][places][None]

        with self.model.get_output_embeddings().register_forward_pre_hook(chosen):
            yield

    def save_pretrained(self, folder: Path) -> None:
        """In Hugging Face's layout. Adapters are merged in float32, which does not round them."""
        model = self._in_float32()
        model.load_state_dict(narrow.plain_state(self.model))
        adapters.removed(model, merge=True).generation_config = self._generation_config()
        with loading.quietly():
            model.save_pretrained(folder)
        self._save_tokenizer(folder)

    def from_pretrained(self, folder: Path) -> Self:
        return self._around(loading.load_model(self.auto_class, folder))

    def save_adapter(self, folder: Path, base_name: str | None) -> None:
        """In peft's layout, beside the tokenizer and the stop tokens."""
        adapters.save(self.model, base_name or self._vocabulary.source, folder)
        self._generation_config().save_pretrained(folder)
        self._save_tokenizer(folder)

    def from_adapter(self, folder: Path) -> Self:
        return self._around(adapters.load(adapters.removed(self._in_float32()), folder))

    def _in_float32(self) -> Any:
        with torch.random.fork_rng([]):
            return self._rebuild()

    def _around(self, model: Any) -> Self:
        return type(self)(model, self._vocabulary, self.context, self._rebuild).train(self.training)

    def _generation_config(self) -> Any:
        """The base model's penalties and lengths were chosen for its own task, so they go."""
        own, stops = self.model.generation_config, list(self._vocabulary.stop_ids)
        return loading.library("transformers").GenerationConfig(
            bos_token_id=own.bos_token_id,
            decoder_start_token_id=own.decoder_start_token_id,
            pad_token_id=stops[0] if own.pad_token_id is None else own.pad_token_id,
            eos_token_id=stops,
            # transformers would stop after 20 tokens. The prompt needs its part of the context.
            max_new_tokens=min(1024, (self.context or 2048) // 2),
        )

    def _save_tokenizer(self, folder: Path) -> None:
        tokenizer = self._vocabulary.tokenizer
        if self._vocabulary.is_of_format_2:  # It has none of the tokenizer's settings.
            tokenizer = loading.load("AutoTokenizer", self.model.config.name_or_path)
        tokenizer.save_pretrained(folder)


class _OwnCache(dict[str, Any]):
    """transformers' cache under its argument's name. A search picks its rows as a tensor's."""

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, str):
            return super().__getitem__(rows)
        for cache in self.values():
            cache.reorder_cache(torch.tensor(rows))
        return self


class CausalModel(LanguageModel):
    """From `[batch, time]` tokens to logits, or to `[count, vocabulary]` at the places `scored`."""

    auto_class = "AutoModelForCausalLM"

    @property
    def keeps_first(self) -> bool:
        return bool(self._vocabulary.prefix_ids)

    def masks_padding(self) -> bool:
        return left_padding.is_masked_by(self.model)

    def join_caches(self, cache: KeyValueCache, other: KeyValueCache, width: int) -> bool:
        own, theirs = (dict(one.state.get(_OwnCache, {})) for one in (cache, other))
        return len(own) == 1 and left_padding.join(*own.values(), *theirs.values(), width=width)

    def forward(
        self,
        tokens: Tensor,
        cache: KeyValueCache | None = None,
        *,
        scored: Tensor | None = None,
        unpadded: Tensor | None = None,
    ) -> Tensor:
        if cache is not None:
            inputs, time = {"input_ids": tokens}, tokens.shape[1]
            if unpadded is not None:
                inputs |= left_padding.masked(self.model, unpadded, cache.length + time, time)
            with self._logits_only_at((slice(None), -1)):
                return self._run(cache, **inputs).transpose(0, 1)
        if scored is None:
            return self._run(cache, input_ids=tokens)
        layout = packing.packed if self.packs else packing.padded
        inputs, places = layout(tokens, scored)
        with self._logits_only_at(places):
            return self._run(None, **inputs).squeeze(0)


class EncoderDecoderModel(LanguageModel):
    """As `CausalModel`, with a source: `[batch, time]` inputs, and their lengths."""

    auto_class = "AutoModelForSeq2SeqLM"

    def forward(
        self,
        tokens: Tensor,
        inputs: Tensor,
        inputs_length: Tensor,
        cache: KeyValueCache | None = None,
        *,
        scored: Tensor | None = None,
    ) -> Tensor:
        real = (torch.arange(inputs.shape[1], device=inputs.device) < inputs_length[:, None]).long()

        def encode() -> Tensor:
            with narrow.wide_copies_dropped():
                encoded = self.model.get_encoder()(input_ids=inputs, attention_mask=real)
            hidden: Tensor = encoded.last_hidden_state
            return hidden

        source = encode() if cache is None else cache.once("source", encode)
        given = {"decoder_input_ids": tokens, "encoder_outputs": (source,), "attention_mask": real}
        if scored is None:
            return self._run(cache, **given)
        with self._logits_only_at(scored):
            return self._run(None, **given).squeeze(0)
