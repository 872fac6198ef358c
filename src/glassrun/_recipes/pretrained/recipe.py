"""The model `pretrained`: a text or image encoder, under the network that `table_net` uses."""

import dataclasses
import functools
import itertools
import logging
import math
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from glassrun import (
    BatchContext,
    DataInfo,
    GlassrunError,
    InputReader,
    Mean,
    register_model,
)
from glassrun._recipes.pretrained import loading
from glassrun._recipes.pretrained.encoders import PictureEncoder, TextEncoder, Tokenizer
from glassrun._recipes.pretrained.sources import Measured, Unread
from glassrun._recipes.tables.network import TableNet
from glassrun._recipes.tables.recipe import TableHParams, TableRecipe
from glassrun.records import Records

log = logging.getLogger("glassrun")
TEXT_MODEL, PICTURE_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"
_ROWS_AT_ONCE = 32
_HEAD_RATE = 0.003
# Marks a run whose encoder has the model's own pooling or processor. Those of release 0.2 lack it.
_CONVENTIONS = "encoder.json"
# The vectors of each file, for as long as a recipe holds them.
_read: weakref.WeakValueDictionary[tuple[Any, ...], Tensor] = weakref.WeakValueDictionary()


@dataclass(frozen=True, kw_only=True)
class PretrainedHParams(TableHParams):
    """`pretrained` is a model's name on the hub, or a folder. The default suits the data.

    `tuning` says how the encoder trains: `frozen`, `lora` or `whole`. With the last two, the head
    first trains alone for `head_steps`, so that a random head does not spoil the encoder, and
    `encoder_learning_rate` defaults to 3e-4 for `lora` and 3e-5 for `whole`.
    """

    pretrained: str | None = None
    tuning: loading.Tuning = "frozen"
    lora_rank: PositiveInt = 8
    encoder_learning_rate: NonNegativeFloat | None = None
    head_steps: NonNegativeInt = 300
    max_length: PositiveInt = 256
    image_size: PositiveInt | None = None
    hidden_sizes: tuple[PositiveInt, ...] = (256,)
    batch_size: PositiveInt = 64
    eval_batch_size: PositiveInt | None = None


class PretrainedNet(nn.Module):
    """Given the encoder's `features`, as a frozen run's batches hold them, it skips the encoder."""

    mean: Tensor
    scale: Tensor

    def __init__(self, encoder: nn.Module, width: int, data: DataInfo, hparams: Any) -> None:
        super().__init__()
        self.encoder, self.head = encoder, TableNet(data, hparams, width)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(()))

    def encoded(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The same arguments, with the encoder's reading in place of the tokens."""
        others = {name: one for name, one in inputs.items() if name != "tokens"}
        return others | ({"features": self.encoder(inputs["tokens"])} if "tokens" in inputs else {})

    def forward(
        self,
        inputs: Tensor,
        ngrams: Tensor | None = None,
        tokens: Tensor | None = None,
        *,
        features: Tensor | None = None,
        each: bool = False,
    ) -> Tensor:
        if features is None:
            features = self.encoder(inputs if tokens is None else tokens)
        outputs: Tensor = self.head(inputs, ngrams, (features - self.mean) * self.scale, each=each)
        return outputs


@register_model("pretrained")
class Pretrained(TableRecipe):
    """A Hugging Face model of text or pictures: frozen, with LoRA, or tuned whole."""

    hparams_class = PretrainedHParams

    def __init__(self, hparams: PretrainedHParams, data: DataInfo) -> None:
        super().__init__(hparams, data)
        labelled = self.kind and self.kind.output_shape(data.features) is not None
        if not (labelled and (self.kind.texts or self._has_pictures())):
            raise GlassrunError(
                "The model pretrained needs a label, and either text or uint8 pictures. The "
                f"problem {data.name!r} does not have them."
            )
        self._features: dict[tuple[str, ...], Tensor] = {}
        self._held: list[Tensor] = []

    def _has_pictures(self) -> bool:
        stored, shape = self.data.features[self.kind.input_names[0]], self.data.input_shape
        return stored.dtype == "uint8" and len(shape) > 1 and shape[2:] in ((), (1,), (3,), (4,))

    @functools.cached_property
    def _folder(self) -> Path:
        name = self.hparams.pretrained or (TEXT_MODEL if self.kind.texts else PICTURE_MODEL)
        return loading.folder_of(name, self.data.assets)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._folder, self.hparams.max_length, self._is_plain)

    @functools.cached_property
    def _is_plain(self) -> bool:
        assets = self.data.assets
        return (assets / loading.FOLDER).is_dir() and not (assets / _CONVENTIONS).is_file()

    def save_assets(self, folder: Path) -> None:
        loading.copy_into(folder, self._folder)
        if not self._is_plain:
            (folder / _CONVENTIONS).write_text('{"format": 1}\n', encoding="utf-8")

    def _save_tokenizer(self, path: Path) -> None:
        if self.kind.texts:
            self._tokenizer.save(path)

    def _encoder(self) -> Any:
        if self.kind.texts:
            return TextEncoder(self._folder, self._is_plain).eval()
        side, shape = self.hparams.image_size, self.data.input_shape
        return PictureEncoder(self._folder, side, shape, self._is_plain).eval()

    def build(self) -> nn.Module:
        encoder = self._encoder()
        blank = torch.zeros((1, 2) if self.kind.texts else (1, *self.data.input_shape)).long()
        with torch.no_grad():
            width = encoder(blank).shape[1]
        loading.tune(encoder.backbone, self.hparams.tuning, self.hparams.lora_rank)
        return PretrainedNet(encoder, width, self.data, self.hparams)

    def extra_inputs(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        tokens = {"tokens": self._tokenizer(stored, self.kind.texts)} if self.kind.texts else {}
        return super().extra_inputs(stored) | tokens

    def hooks(self) -> Mapping[str, Any]:
        # A frozen run's batches hold no pictures to show.
        return {"samples": lambda step: None} if self.hparams.tuning == "frozen" else {}

    def optimizer(self, model: Any) -> Any:
        if self.hparams.tuning == "frozen":
            return super().optimizer(model.head)
        hparams, rate = self.hparams, self.hparams.encoder_learning_rate
        if rate is None:
            rate = 3e-4 if hparams.tuning == "lora" else 3e-5
        weights = [weight for weight in model.encoder.parameters() if weight.requires_grad]
        adam = torch.optim.AdamW(weights, rate, weight_decay=hparams.weight_decay, fused=True)
        head = super().optimizer(model.head)
        return [*(head if isinstance(head, list) else [head]), adam]

    def reader(self, records: Records, training: bool) -> InputReader:
        if self.hparams.tuning == "frozen":
            return self._cached_reader(records, training)
        reader = super().reader(records, training)
        if not self.kind.texts:
            return reader
        # Batched by length, short texts are not padded to the longest.
        lengths = self._lengths(records)
        tokens = math.ceil((reader.batch_size or 1) * lengths.mean())
        return InputReader(Measured(reader.source, lengths), batch_tokens=tokens)

    def initialize(self, model: Any, records: Records) -> None:
        super().initialize(model, records)
        if self.hparams.tuning != "frozen" and self.hparams.head_steps:
            self._train_head(model, records)

    def _describe_to(self, model: Any, records: Records) -> None:
        if self.kind.texts:
            super()._describe_to(model.head, records)
        if self.hparams.tuning == "frozen" or self.hparams.head_steps:
            features = self._features_of(records, torch.device("cpu"))
            model.mean.copy_(features.mean(0))
            model.scale.copy_(1 / (features - model.mean).square().mean().sqrt().clamp_min(1e-6))

    def _head_of(self, model: Any) -> Any:
        return model.head

    def _plain_reader(self, records: Records) -> InputReader:
        return self._cached_reader(records, False)

    def _whole_batch(self, model: Any, records: Records) -> dict[str, Tensor]:
        batch = super()._whole_batch(model, records)
        return batch | {"model:features": (batch["model:features"] - model.mean) * model.scale}

    def _train_head(self, model: Any, records: Records) -> None:
        steps, rate = self.hparams.head_steps, _HEAD_RATE
        log.info(f"Training the head alone for {steps} steps.")
        optimizer = torch.optim.AdamW(model.head.parameters(), rate, fused=True)
        reader = dataclasses.replace(
            self._cached_reader(records, True),
            batch_size=min(256, len(records)),
            seed=self.hparams.seed,
        )
        for step, batch in enumerate(itertools.islice(reader, steps)):
            optimizer.param_groups[0]["lr"] = rate * (1 - step / steps)
            loss: Any = self.loss(model, batch)["loss"]
            mean: Any = loss.compute() if isinstance(loss, Mean) else loss
            mean.backward()
            optimizer.step()
            optimizer.zero_grad()

    def _cached_reader(self, records: Records, training: bool) -> InputReader:
        """The encoder reads each example once, when the first batch is asked for."""
        kind = self.kind

        def with_features(batch: dict[str, Any], context: BatchContext) -> dict[str, Any]:
            place = batch[kind.label].device
            rows = context.examples.to(place, non_blocking=True)
            features = self._features_of(records, place)[rows]
            return {kind.input_key: features, **batch, "model:features": features}

        size = super().reader(records, training).batch_size
        return InputReader(Unread(records, kind), batch_size=size, transform=with_features)

    def _lengths(self, records: Records) -> Any:
        parts = np.array_split(np.arange(len(records)), math.ceil(len(records) / 1024))
        rows = (self._tokenizer.rows(records.batch(part), self.kind.texts) for part in parts)
        return np.array([len(row) for some in rows for row in some])

    def _features_of(self, records: Records, device: torch.device) -> Tensor:
        key = tuple(records.paths)
        if key not in self._features:
            files = [self._features_in(Records([path], records.features), device) for path in key]
            self._features[key] = torch.cat(files) if len(files) > 1 else files[0]
        self._features[key] = self._features[key].to(device)
        return self._features[key]

    def _features_in(self, file: Records, device: torch.device) -> Tensor:
        """File by file, so that a vector is the same whichever splits are read with it."""
        hparams, place = self.hparams, self.device or device
        encoder = (hparams.pretrained, hparams.max_length, hparams.image_size, self._is_plain)
        key = (*encoder, place.type, self.data.fingerprint, *file.paths)
        if (features := _read.get(key)) is None:
            log.info(f"The encoder is reading {len(file):,} examples.")
            order = np.arange(len(file))
            if self.kind.texts:
                order = np.argsort(self._lengths(file), kind="stable")
            # Loading draws random numbers, and training must not depend on when that happens.
            with (
                torch.random.fork_rng([]),
                torch.no_grad(),
                torch.autocast(place.type, enabled=False),
            ):
                model = self._encoder().to(place)
                parts = [model(one.to(place)).cpu() for one in self._encoder_inputs(file, order)]
            features = _read[key] = torch.cat(parts)[torch.from_numpy(order.argsort())]
        self._held.append(features)
        return features

    def _encoder_inputs(self, records: Records, order: Any) -> Iterator[Tensor]:
        for first in range(0, len(order), _ROWS_AT_ONCE):
            stored, kind = records.batch(order[first : first + _ROWS_AT_ONCE]), self.kind
            arrays = self._tokenizer(stored, kind.texts) if kind.texts else kind.model_input(stored)
            yield torch.tensor(arrays)
