"""Changes to batches of images, `[batch, height, width, channels]`.

The random ones draw from the batch's context alone, so a resumed run sees the same pictures.
"""

import torch
from torch import Tensor
from torch.nn import functional

from glassrun import BatchContext


def random_crop(images: Tensor, context: BatchContext, size: tuple[int, int], shift: int) -> Tensor:
    """A window of `size` from each image, reaching up to `shift` pixels into its reflection."""

    def draw(whole: int, part: int) -> Tensor:
        stop = whole - part + shift + 1
        return torch.randint(-shift, stop, (len(images), 1), generator=context.generator)

    def span(starts: Tensor, whole: int, part: int) -> Tensor:
        positions = (_beside(images, starts) + torch.arange(part, device=images.device)).abs()
        return (whole - 1 - (whole - 1 - positions).abs()).clamp(min=0)

    (_, height, width, _), (tall, wide) = images.shape, size
    tops, lefts = draw(height, tall), draw(width, wide)
    if not shift and _one_by_one(images):
        corners = zip(images, tops.flatten().tolist(), lefts.flatten().tolist(), strict=True)
        return torch.stack(
            [one[top : top + tall, left : left + wide] for one, top, left in corners]
        )
    rows, columns = span(tops, height, tall), span(lefts, width, wide)
    each = torch.arange(len(images), device=images.device)
    return images[each[:, None, None], rows[:, :, None], columns[:, None, :]]


def alternating_flip(images: Tensor, context: BatchContext) -> Tensor:
    """Mirror each image in every other epoch, which repeats less than tossing a coin does."""
    # A hash, since the numbers' own parity can follow the class.
    first_side = (context.examples * 2654435761) >> 16
    mirrored = (first_side + context.epochs) % 2 == 1
    if _one_by_one(images):
        pairs = zip(images, mirrored.tolist(), strict=True)
        return torch.stack([one.flip(1) if is_mirrored else one for one, is_mirrored in pairs])
    return torch.where(_beside(images, mirrored)[:, None, None, None], images.flip(2), images)


def random_light(
    images: Tensor, context: BatchContext, brightness: float, contrast: float
) -> Tensor:
    """Add up to +-`brightness`, and scale each channel about its mean by 1 +- `contrast`."""
    draws = 2 * torch.rand(2, len(images), 1, 1, 1, generator=context.generator) - 1
    offset, stretch = _beside(images, draws).unbind()
    mean = images.float().mean((1, 2), keepdim=True)
    return (images - mean) * (1 + contrast * stretch) + mean + brightness * offset


def resize(images: Tensor, size: tuple[int, int]) -> Tensor:
    maps = images.float().permute(0, 3, 1, 2)
    return functional.interpolate(maps, size, mode="bilinear", antialias=True).permute(0, 2, 3, 1)


def _one_by_one(images: Tensor) -> bool:
    """A CPU copies a photo's rows many times as fast as it picks a batch's single values."""
    return images.is_cpu and images.shape[1] * images.shape[2] >= 64 * 64


def _beside(images: Tensor, draws: Tensor) -> Tensor:
    """A blocking copy waits for the device. MPS needs that, or it may read freed memory."""
    return draws.to(images.device, non_blocking=not images.is_mps)
