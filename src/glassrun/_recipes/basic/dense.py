"""The models `linear` and `mlp`, for classification and regression."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from glassrun import DataInfo, GlassrunError, HParams, Recipe, Standardize, register_model


def dense_layers(inputs: int, hidden: Sequence[int], outputs: int, dropout: float = 0) -> nn.Module:
    layers = nn.Sequential()
    for width in hidden:
        layers.extend([nn.Linear(inputs, width), nn.GELU(), nn.Dropout(dropout)])
        inputs = width
    return layers.append(nn.Linear(inputs, outputs))


class DenseNet(nn.Module):
    """From stored inputs to logits `[batch, classes]`, or to values in the label's own units."""

    label_mean: Tensor
    label_std: Tensor

    def __init__(self, data: DataInfo, hidden: Sequence[int] = (), dropout: float = 0) -> None:
        super().__init__()
        shape = data.kind.output_shape(data.features) if data.kind else None
        if shape is None:
            raise GlassrunError(
                f"The models linear and mlp need a class or a number to predict, and the problem "
                f"{data.name!r} has neither. The model autoencoder needs no labels."
            )
        self.standardize, self.shape = Standardize(data), shape
        inputs = math.prod(self.standardize.shape)
        self.layers = dense_layers(inputs, hidden, math.prod(self.shape), dropout)
        # With these the same learning rate suits prices and probabilities.
        self.register_buffer("label_mean", torch.tensor(data.label_mean or (0.0,)))
        self.register_buffer("label_std", torch.tensor(data.label_std or (1.0,)))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.layers(self.standardize(inputs).flatten(1))
        return outputs.reshape(-1, *self.shape) * self.label_std + self.label_mean


@dataclass(frozen=True, kw_only=True)
class LinearHParams(HParams):
    learning_rate: NonNegativeFloat = 0.01
    schedule: Literal["constant", "linear", "cosine", "inverse_sqrt"] = "linear"


@register_model("linear")
class Linear(Recipe):
    """Linear regression, or softmax regression for classes."""

    hparams_class = LinearHParams

    def build(self) -> nn.Module:
        return DenseNet(self.data)


@dataclass(frozen=True, kw_only=True)
class MlpHParams(LinearHParams):
    hidden_sizes: tuple[PositiveInt, ...] = (256, 256)
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    learning_rate: NonNegativeFloat = 0.002


@register_model("mlp")
class Mlp(Recipe):
    """A multilayer perceptron, for classification or regression."""

    hparams_class = MlpHParams

    def build(self) -> nn.Module:
        return DenseNet(self.data, self.hparams.hidden_sizes, self.hparams.dropout)
