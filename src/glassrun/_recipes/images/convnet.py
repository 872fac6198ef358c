"""The model `convnet` and its hparams sets."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import nn

from glassrun import (
    BatchContext,
    DataInfo,
    GlassrunError,
    HParams,
    Muon,
    Recipe,
    register_hparams,
    register_model,
)
from glassrun._recipes.images import augment
from glassrun._recipes.images.networks import ClassicNet, WhitenedNet, with_channels
from glassrun.records import Records

_WHITENING_PIXELS = 2_000_000
# Blocks pool only sides of 4 or more, so at half the size a map still has a pixel.
_Scale = Annotated[float, Field(ge=0.5, le=1)]


@dataclass(frozen=True, kw_only=True)
class ConvNetHParams(HParams):
    """`widths` gives each block's channels, and `views` (1, 2 or 6) how many mirrored and
    shifted copies of an image are averaged in evaluation.

    `crop`, `shift` (in pixels), `flip`, `brightness` and `contrast` augment the training images.
    `scales` shrinks the images of the first epochs, one factor for each, to save time.
    """

    network: Literal["whitened", "classic"] = "whitened"
    widths: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (32, 96, 128)
    views: Annotated[int, Field(ge=1, le=6)] = 1
    scales: tuple[_Scale, ...] = ()
    crop: _Scale = 1.0
    shift: NonNegativeInt = 2
    flip: bool = False
    brightness: NonNegativeFloat = 0.0
    contrast: Annotated[float, Field(ge=0, le=1)] = 0.0

    batch_size: PositiveInt = 200
    epochs: PositiveFloat | None = 5
    optimizer: Literal["adamw", "adam", "sgd", "adadelta", "muon"] = "muon"
    learning_rate: NonNegativeFloat = 0.05
    muon_learning_rate: NonNegativeFloat = 0.1
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.6
    schedule: Literal["constant", "linear", "cosine", "inverse_sqrt"] = "linear"
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.views not in (1, 2, 6):
            raise GlassrunError(f"The hparam 'views' cannot be {self.views}: choose 1, 2 or 6.")
        if self.network == "classic" and (self.views > 1 or self.scales):
            raise GlassrunError("The hparams 'views' and 'scales' need network=whitened.")
        if self.network == "whitened" and self.crop < 1:
            raise GlassrunError("The hparam 'crop' needs network=classic. Use 'shift' instead.")


@register_model("convnet")
class ConvNet(Recipe):
    """A convolutional classifier for images of any size."""

    hparams_class = ConvNetHParams
    hparams: ConvNetHParams

    def __init__(self, hparams: ConvNetHParams, data: DataInfo) -> None:
        super().__init__(hparams, data)
        if not hasattr(data.kind, "class_names") or len(data.input_shape) not in (2, 3):
            raise GlassrunError(
                "The model convnet classifies images of shape [height, width, channels], but the "
                f"problem {data.name!r} is of the kind {type(data.kind).__name__}, with inputs of "
                f"shape {list(data.input_shape)}. The model mlp takes any fixed shape."
            )
        self._kind: Any = data.kind

    def build(self) -> nn.Module:
        hparams, classes = self.hparams, len(self._kind.class_names)
        if hparams.network == "whitened":
            return WhitenedNet(self.data, classes, hparams.widths, hparams.views)
        channels = (*self.data.input_shape, 1)[2]
        return ClassicNet(self._size(hparams.crop), channels, classes, hparams.widths)

    def initialize(self, model: nn.Module, records: Records) -> None:
        if isinstance(model, WhitenedNet):
            height, width = self._size(1)
            count = min(len(records), 1 + _WHITENING_PIXELS // (height * width))
            batch = records.batch(np.linspace(0, len(records) - 1, count, dtype=np.int64))
            images = torch.tensor(self._kind.model_input(batch), device=model.whiten.filters.device)
            model.whiten.fit(model.maps(images))

    def transform(self, batch: Any, context: BatchContext) -> Any:
        hparams, key = self.hparams, self._kind.input_key
        images = with_channels(batch[key])
        images = augment.random_crop(images, context, self._size(hparams.crop), hparams.shift)
        if hparams.flip:
            images = augment.alternating_flip(images, context)
        if hparams.brightness or hparams.contrast:
            images = augment.random_light(images, context, hparams.brightness, hparams.contrast)
        if (epoch := int(context.epochs[0])) < len(hparams.scales):
            images = augment.resize(images, self._size(hparams.scales[epoch]))
        return {**batch, key: images}

    def optimizer(self, model: nn.Module) -> Any:
        optimizers = super().optimizer(model)
        if self.hparams.optimizer == "muon":
            muon = next(one for one in optimizers if isinstance(one, Muon))
            muon.param_groups[0]["iterations"] = 3
            muon.register_step_pre_hook(_fix_filter_norms)
        return optimizers

    def _size(self, scale: float) -> tuple[int, int]:
        sides = self.data.input_shape[:2]
        height, width = (max(min(side, 2), math.ceil(side * scale)) for side in sides)
        return height, width


@torch.no_grad()
def _fix_filter_norms(muon: torch.optim.Optimizer, *_: Any) -> None:
    """Batch norm ignores a filter's scale. Held fixed, it makes the learning rate an angle."""
    for filters in muon.param_groups[0]["params"]:
        filters.mul_(len(filters) ** 0.5 / filters.square().sum().sqrt())


register_hparams(
    "convnet_quick",
    "convnet",
    ConvNetHParams(
        widths=(32, 128, 192),
        scales=(0.5, 0.5, 0.625, 0.625, 0.75, 0.75, 0.75, 0.875),
        shift=1,
        flip=True,
        batch_size=200,
        epochs=10,
        hold=0.25,
        learning_rate=0.04,
        muon_learning_rate=0.055,
    ),
)
register_hparams(
    "convnet_94",
    "convnet",
    ConvNetHParams(
        widths=(64, 256, 256),
        views=6,
        scales=(0.5, 0.75, 0.75, 0.75, 0.75, 0.75),
        flip=True,
        brightness=9,
        contrast=0.13,
        batch_size=500,
        epochs=14,
        learning_rate=0.04,
        muon_learning_rate=0.09,
    ),
)
register_hparams(
    "convnet_digits",
    "convnet",
    ConvNetHParams(widths=(32, 64), shift=0, batch_size=64, epochs=None, train_steps=300),
)
register_hparams(
    "convnet_classic",
    "convnet",
    ConvNetHParams(
        network="classic",
        widths=(64, 64),
        crop=0.75,
        shift=0,
        flip=True,
        brightness=63,
        contrast=0.8,
        batch_size=256,
        epochs=None,
        train_steps=60_000,
        optimizer="adadelta",
        learning_rate=0.1,
        weight_decay=5e-4,
        schedule="constant",
        label_smoothing=0,
    ),
)
