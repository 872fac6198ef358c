"""From stored pictures to the pixels that a model was trained on.

Each module takes uint8 `[batch, height, width, 3]`, and gives float32 `[batch, 3, height, width]`.
"""

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from glassrun import GlassrunError
from glassrun._recipes.pretrained.loading import load

_ONE = 1 << 22  # Pillow resizes in fixed point, with this unit.


class Processor(nn.Module):
    """The model's own image processor, with its sizes scaled to give pictures of `side`.

    It works in NumPy. So for pictures of `shape`, an export or a GPU gets an equal in PyTorch.
    """

    def __init__(self, folder: Path, side: int | None, shape: tuple[int, ...] | None) -> None:
        super().__init__()
        # With torchvision, the pixels would depend on whether that is installed.
        self.processor = load("AutoImageProcessor", folder, backend="pil")
        if side:
            self._scale(side / min(self.pixels(np.zeros((1, side, side, 3), np.uint8)).shape[2:]))
        self.in_torch = _in_torch(self, *shape[:2]) if shape else None

    def _scale(self, factor: float) -> None:
        for name in ("size", "crop_size"):
            if sizes := getattr(self.processor, name, None):
                scaled = {key: round(one * factor) for key, one in dict(sizes).items() if one}
                setattr(self.processor, name, type(sizes)(**scaled))

    def pixels(self, pictures: NDArray[np.uint8]) -> Tensor:
        made = self.processor([*map(Image.fromarray, pictures)], return_tensors="pt")
        pixels: Tensor = made["pixel_values"].float()
        if pixels.ndim != 4:
            name = type(self.processor).__name__
            raise GlassrunError(f"{name} cuts pictures into pieces, which glassrun cannot pass on.")
        return pixels

    def forward(self, pictures: Tensor) -> Tensor:
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        equal = self.in_torch
        if equal and (traced or pictures.is_cuda) and pictures.shape[1:3] == equal.shape:
            return equal.forward(pictures)
        return self.pixels(pictures.to(torch.uint8).cpu().numpy()).to(pictures.device)


class _InTorch(nn.Module):
    """Pillow's two passes of resizing, and then a table of each channel's 256 values."""

    across: Tensor
    down: Tensor
    colours: Tensor

    def __init__(self, across: Tensor, down: Tensor, colours: Tensor, order: list[int]) -> None:
        super().__init__()
        for name, value in {"across": across, "down": down, "colours": colours}.items():
            self.register_buffer(name, value, persistent=False)
        self.shape, self.order = (len(down), len(across)), order

    def forward(self, pictures: Tensor) -> Tensor:
        levels = torch.stack([pictures[..., one] for one in self.order], 1).double()
        for weights in (self.across, self.down):
            levels = (levels @ weights.double() / _ONE + 0.5).floor().clamp(0, 255).mT
        return torch.stack([self.colours[one][levels[:, one].long()] for one in range(3)], 1)


def _in_torch(processor: Processor, height: int, width: int) -> _InTorch | None:
    """Finds the resizing and central crop that give just the processor's pixels for noise."""
    noise = np.random.default_rng(0).integers(256, size=(1, height, width, 3), dtype=np.uint8)
    wanted, own = processor.pixels(noise), processor.processor
    greys = Image.fromarray(np.arange(256, dtype=np.uint8)[None]).convert("RGB")
    unsized = {"do_resize": False, "do_center_crop": False, "do_pad": False}
    colours = own(greys, return_tensors="pt", **unsized)["pixel_values"].float()
    if wanted.shape[1] != 3 or colours.shape != (1, 3, 1, 256):
        return None
    rows, columns = wanted.shape[2:]
    short, sides = min(height, width), range(min(rows, columns), 3 * max(rows, columns) // 2)
    kept_shape = ((int(side * height / short), int(side * width / short)) for side in sides)
    squashed = ((rows + more, columns + more) for more in range(max(rows, columns) // 2))
    picture = Image.fromarray(noise[0])
    for tall, wide in itertools.chain([(rows, columns), (height, width)], kept_shape, squashed):
        if tall < rows or wide < columns:
            continue
        top, left = (tall - rows) // 2, (wide - columns) // 2
        line = np.asarray(picture.resize((wide, tall), own.resample))[top, left : left + columns]
        if not torch.equal(colours[0, 1, 0][line[:, 1].tolist()], wanted[0, 1, 0]):
            continue
        across = _weights(width, wide, own.resample)[:, left : left + columns]
        down = _weights(height, tall, own.resample)[:, top : top + rows]
        for order in ([0, 1, 2], [2, 1, 0]):
            found = _InTorch(across, down, colours[0, :, 0], order)
            if torch.equal(found(torch.from_numpy(noise)), wanted):
                return found
    return None


def _weights(before: int, after: int, resample: Any) -> Tensor:
    """The `[before, after]` share of each old pixel in each new one."""
    identity = Image.fromarray(np.eye(before, dtype=np.int32) * _ONE)
    return torch.tensor(np.asarray(identity.resize((after, before), resample)))


class PlainScaling(nn.Module):
    """What the head of a run from release 0.2 was trained on: no crop, and bilinear resizing."""

    mean: Tensor
    std: Tensor

    def __init__(self, folder: Path, side: int | None) -> None:
        super().__init__()
        settings = json.loads((folder / "preprocessor_config.json").read_bytes())
        for name, default in (("mean", 0.0), ("std", 1.0)):
            values = settings.get(f"image_{name}") if settings.get("do_normalize", True) else None
            scaled = 255 * torch.tensor(values or default, dtype=torch.float32).reshape(-1, 1, 1)
            self.register_buffer(name, scaled, persistent=False)
        size = settings.get("crop_size") or settings.get("size") or 224
        self.side = side or (size if isinstance(size, int) else min(filter(None, size.values())))

    def forward(self, pictures: Tensor) -> Tensor:
        pixels = pictures.permute(0, 3, 1, 2).float()
        if pixels.shape[2:] != (self.side, self.side):
            shrinks = max(pixels.shape[2:]) > self.side
            pixels = functional.interpolate(pixels, self.side, mode="bilinear", antialias=shrinks)
        return (pixels - self.mean) / self.std
