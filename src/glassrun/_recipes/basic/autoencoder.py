"""The model `autoencoder`, which ignores any labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from glassrun import DataInfo, Recipe, Standardize, Step, register_model
from glassrun._recipes.basic.dense import LinearHParams, dense_layers

_SHOWN = 8
_PICTURE_HEIGHT = 128


class DenseAutoencoder(nn.Module):
    """Gives back its input, in the same shape and units, by way of a short code."""

    def __init__(self, data: DataInfo, hidden: Sequence[int], code_size: int | None) -> None:
        super().__init__()
        self.standardize = Standardize(data)
        self.shape = data.input_shape
        size = math.prod(self.standardize.shape)
        code_size = code_size or min(16, max(1, size // 2))
        self.encoder = dense_layers(size, hidden, code_size)
        self.decoder = dense_layers(code_size, hidden[::-1], size)
        columns = self.standardize.one_hot_columns.tolist()
        self._categories = {column: columns.count(column) for column in columns}

    def encode(self, inputs: Tensor) -> Tensor:
        """The codes, `[batch, code_size]`."""
        codes: Tensor = self.encoder(self.standardize(inputs).flatten(1))
        return codes

    def forward(self, inputs: Tensor, *, raw: bool = False) -> Tensor:
        """With `raw`, the decoder's own output: flat, standardised, with categories as scores."""
        outputs: Tensor = self.decoder(self.encode(inputs)).float()
        if raw:
            return outputs
        mean, std = self.standardize.mean, self.standardize.std
        if not self._categories:
            return outputs.reshape(-1, *self.shape) * std + mean
        numeric = self.standardize.numeric
        numbers, *scores = outputs.split([len(numeric), *self._categories.values()], dim=1)
        restored = torch.zeros_like(inputs).index_copy(1, numeric, numbers) * std + mean
        for column, score in zip(self._categories, scores, strict=True):
            restored[:, column] = score.argmax(1)
        return restored


@dataclass(frozen=True, kw_only=True)
class AutoencoderHParams(LinearHParams):
    """By default the code has half as many values as the input, and at most 16."""

    hidden_sizes: tuple[PositiveInt, ...] = (256,)
    code_size: PositiveInt | None = None
    learning_rate: NonNegativeFloat = 0.003


@register_model("autoencoder")
class Autoencoder(Recipe):
    """A dense autoencoder for any inputs of a fixed shape. It needs no labels."""

    hparams_class = AutoencoderHParams

    def build(self) -> nn.Module:
        return DenseAutoencoder(self.data, self.hparams.hidden_sizes, self.hparams.code_size)

    def loss(self, model: Any, batch: Any) -> Tensor:
        """The squared error of standardised values, so that guessing the mean scores about 1."""
        inputs = self._inputs(batch)
        return functional.mse_loss(model(inputs, raw=True), model.standardize(inputs).flatten(1))

    def hooks(self) -> dict[str, Any]:
        return {"reconstructions": self._show_reconstructions}

    def _inputs(self, batch: Any) -> Tensor:
        inputs: Tensor = batch[self.data.kind.input_key]  # type: ignore[union-attr]
        return inputs

    @torch.no_grad()
    def _show_reconstructions(self, step: Step) -> None:
        model: Any = step.model
        inputs = self._inputs(step.batch)[:_SHOWN]
        pairs = torch.stack([inputs.float(), model(inputs)])
        shape = self.data.input_shape
        if len(shape) == 2 or shape[2:] in ((1,), (3,)):
            low, high = (0, 255) if inputs.dtype == torch.uint8 else pairs[0].nan_to_num().aminmax()
            tiles = ((pairs - low) / (high - low + 1e-12)).reshape(*pairs.shape[:4], -1)
        else:
            # Other inputs become squares of shades, from 3 deviations below the mean to 3 above.
            shades = torch.stack([model.standardize(one).flatten(1) for one in pairs]) / 6 + 0.5
            side = math.ceil(shades.shape[2] ** 0.5)
            tiles = functional.pad(shades, (0, side**2 - shades.shape[2]))
            tiles = tiles.reshape(2, -1, side, side, 1)
        step.writer.add_image("reconstructions", _picture(tiles), step.number, dataformats="HWC")


def _picture(tiles: Tensor) -> Tensor:
    """Lay out `[rows, columns, height, width, channels]`, large enough to see."""
    zoom = max(1, _PICTURE_HEIGHT // (2 * tiles.shape[2]))
    tiles = tiles.nan_to_num().clamp(0, 1).repeat_interleave(zoom, 2).repeat_interleave(zoom, 3)
    framed = functional.pad(tiles, (0, 0, 1, 1, 1, 1), value=1)
    return framed.transpose(1, 2).flatten(0, 1).flatten(1, 2)
