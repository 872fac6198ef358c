"""Two networks from images `[batch, height, width, channels]` to logits `[batch, classes]`."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from glassrun import DataInfo, Standardize
from glassrun._recipes.images.winograd import winograd_conv


def with_channels(images: Tensor) -> Tensor:
    return images[..., None] if images.ndim == 3 else images


class Whitening(nn.Module):
    """A fixed 2x2 convolution that decorrelates patches, giving each component both signs."""

    filters: Tensor

    def __init__(self, channels: int, patch: int) -> None:
        super().__init__()
        size = channels * patch**2
        self.register_buffer("filters", torch.empty(2 * size, channels, patch, patch))
        self._set(torch.eye(size))

    def fit(self, maps: Tensor) -> None:
        """Take the patches' covariance from `[images, channels, height, width]`."""
        patches = functional.unfold(maps, self.filters.shape[-1]).transpose(1, 2).flatten(0, 1)
        patches = patches.cpu().double()
        variances, components = torch.linalg.eigh(patches.T @ patches / len(patches))
        self._set((components / (variances + 5e-4).sqrt()).T)

    def _set(self, components: Tensor) -> None:
        self.filters.copy_(torch.cat([components, -components]).reshape(self.filters.shape))

    def forward(self, maps: Tensor) -> Tensor:
        return functional.conv2d(maps, self.filters)


class Conv(nn.Conv2d):
    """A 3x3 convolution whose first filters start by passing their input on."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=False)
        nn.init.dirac_(self.weight.data[:inputs])

    def forward(self, input: Tensor) -> Tensor:
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if self.training and input.is_cpu and not traced and not torch.is_autocast_enabled("cpu"):
            _, channels, height, width = input.shape
            # On larger or thinner maps, moving the data costs more than the products save.
            if height == width <= 8 and channels >= 64:
                return winograd_conv(input, self.weight)
        return super().forward(input)


class Norm(nn.BatchNorm2d):
    """Batch norm that learns a shift but no scale."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, momentum=0.2)
        self.weight.requires_grad_(False)


class WhitenedNet(nn.Module):
    """After Keller Jordan's airbench: whitening, blocks of two convolutions, and global pooling.

    Out of training it averages its logits over `views` of each image: 2 adds the mirror image,
    and 6 adds both of those shifted by one pixel each way along the diagonal.
    """

    def __init__(self, data: DataInfo, classes: int, widths: Sequence[int], views: int) -> None:
        super().__init__()
        height, width, channels = (*data.input_shape, 1)[:3]
        self.views = views
        self.standardize = Standardize(data)
        patch = min(2, height, width)
        self.whiten = Whitening(channels, patch)
        side, inputs = min(height, width) - patch + 1, len(self.whiten.filters)
        self.blocks = nn.Sequential()
        for outputs in widths:
            pool = 2 if side >= 4 else 1
            self.blocks.append(_block(inputs, outputs, pool))
            side, inputs = side // pool, outputs
        self.head = nn.Linear(inputs, classes, bias=False)
        nn.init.normal_(self.head.weight, std=1 / 8)

    def maps(self, images: Tensor) -> Tensor:
        """Standardised `[batch, channels, height, width]`, still channels-last in memory."""
        standard: Tensor = self.standardize(with_channels(images))
        return standard.permute(0, 3, 1, 2)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.maps(images)
        if self.training or self.views == 1:
            return self._logits(maps)
        logits = self._mirrored_logits(maps)
        if self.views == 2:
            return logits
        padded = functional.pad(maps, (1, 1, 1, 1), mode="replicate")
        up, down = padded[:, :, :-2, :-2], padded[:, :, 2:, 2:]
        return logits / 2 + (self._mirrored_logits(up) + self._mirrored_logits(down)) / 4

    def _mirrored_logits(self, maps: Tensor) -> Tensor:
        return (self._logits(maps) + self._logits(maps.flip(3))) / 2

    def _logits(self, maps: Tensor) -> Tensor:
        features = self.blocks(functional.gelu(self.whiten(maps)))
        # Scaled down so that the head and the norms' shifts can share one learning rate.
        logits: Tensor = self.head(features.amax((2, 3)) / 32)
        return logits


def _block(inputs: int, outputs: int, pool: int) -> nn.Sequential:
    layers = OrderedDict(
        conv1=Conv(inputs, outputs),
        pool=nn.MaxPool2d(pool),
        norm1=Norm(outputs),
        gelu1=nn.GELU(),
        conv2=Conv(outputs, outputs),
        norm2=Norm(outputs),
        gelu2=nn.GELU(),
    )
    return nn.Sequential(layers)


class ClassicNet(nn.Module):
    """easy-tensorflow's network. It sees the central `size` of an image, standardised by itself."""

    def __init__(
        self, size: tuple[int, int], channels: int, classes: int, widths: Sequence[int]
    ) -> None:
        super().__init__()
        self.size = height, width = size
        self.blocks = nn.Sequential()
        for outputs in widths:
            conv = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
            pool = nn.MaxPool2d(2, ceil_mode=True)
            self.blocks.append(nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(), pool))
            channels, height, width = outputs, (height + 1) // 2, (width + 1) // 2
        self.dense = nn.Sequential(
            _dense(channels * height * width, 384), nn.Dropout(0.5), _dense(384, 192)
        )
        self.head = nn.Linear(192, classes)

    def forward(self, images: Tensor) -> Tensor:
        height, width = self.size
        top, left = (images.shape[1] - height) // 2, (images.shape[2] - width) // 2
        pixels = with_channels(images)[:, top : top + height, left : left + width].float()
        pixels = functional.layer_norm(pixels, pixels.shape[1:])
        logits: Tensor = self.head(self.dense(self.blocks(pixels.permute(0, 3, 1, 2)).flatten(1)))
        return logits


def _dense(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU())
