"""Captured values as people read them: one series for each tensor, statistics and heat maps."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from glassrun._torch.nested import named_tensors

_MOST_CELLS = 512  # along each side of a heat map
_LEFT, _TOP, _RIGHT, _BOTTOM = 36, 26, 96, 38
_BLUE, _RED, _NOT_FINITE = np.array([8, 69, 148]), np.array([178, 24, 43]), (0, 200, 0)


def series(seen: Mapping[str, Sequence[Any]]) -> dict[str, list[Tensor]]:
    """The values over time of each tensor, with tuples and dicts taken apart, on the CPU."""
    result: dict[str, list[Tensor]] = {}
    for name, values in seen.items():
        for value in values:
            for part, tensor in named_tensors(name, value):
                tensor = tensor.to_dense().cpu()
                tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
                result.setdefault(part, []).append(tensor)
    return result


def widened(tensor: Tensor) -> Tensor:
    """NumPy has no bfloat16, and sums in so few bits would be rough."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def all_numbers(values: Sequence[Tensor]) -> Tensor:
    numbers = torch.cat([widened(value).flatten() for value in values])
    return numbers if numbers.is_floating_point() else numbers.double()


def statistics(numbers: Tensor) -> dict[str, float]:
    """Of the finite numbers, with a count of the others."""
    finite = numbers[numbers.isfinite()]
    found: dict[str, Any] = {}
    if len(finite):
        spread = finite.std(correction=0)
        found = {"min": finite.min(), "mean": finite.mean(), "max": finite.max(), "std": spread}
    return {k: float(v) for k, v in found.items()} | {"nonfinite": len(numbers) - len(finite)}


def heat_map(name: str, values: Sequence[Tensor]) -> Image.Image | None:
    """The first example, with time across (or, for a single value, its first axis).

    The other axes are flattened down the side. None if there is nothing to draw.
    """
    examples = [value[0] if value.ndim > 1 else value for value in values if value.numel()]
    if not examples:
        return None
    across = "time"
    if len(examples) == 1 and examples[0].ndim:
        examples, across = list(examples[0].unbind()), f"axis {min(values[0].ndim - 1, 1)}"
    columns = [example.flatten()[:_MOST_CELLS].double() for example in examples[:_MOST_CELLS]]
    grid = torch.nn.utils.rnn.pad_sequence(columns).numpy()
    shape = list(examples[-1].shape)
    name += f": {shape} down the side" * (math.prod(shape) > 1)
    if math.prod(shape) > _MOST_CELLS or len(examples) > _MOST_CELLS:
        name = f"{name} (the first {_MOST_CELLS} each way)"
    return _draw(name, grid, across)


def _colours(values: NDArray[np.float64], scale: float) -> Image.Image:
    """Zero is white, above it blue, below it red."""
    finite = np.isfinite(values)[..., None]
    shares = (np.where(finite, values[..., None], 0) / scale).clip(-1, 1)
    colours = 255 + np.abs(shares) * (np.where(shares > 0, _BLUE, _RED) - 255)
    return Image.fromarray(np.where(finite, colours, _NOT_FINITE).astype(np.uint8))


def _draw(title: str, grid: NDArray[np.float64], across: str) -> Image.Image:
    rows, columns = grid.shape
    cell_width, cell_height = min(max(640 // columns, 1), 28), min(max(320 // rows, 1), 14)
    width, height = columns * cell_width, rows * cell_height
    font, bar = ImageFont.load_default(12), max(height, 28)
    full_width = _LEFT + max(width + _RIGHT, int(font.getlength(title)) + 8)
    picture = Image.new("RGB", (full_width, _TOP + bar + _BOTTOM), "white")
    draw = ImageDraw.Draw(picture)

    def panel(cells: Image.Image, left: int, size: tuple[int, int]) -> None:
        picture.paste(cells.resize(size, Image.Resampling.NEAREST), (left, _TOP))
        draw.rectangle((left - 1, _TOP - 1, left + size[0], _TOP + size[1]), outline="gray")

    def text(x: float, y: float, words: str, anchor: str) -> None:
        draw.text((x, y), " ".join(words.split()), "black", font, anchor)

    finite = grid[np.isfinite(grid)]
    low, high = finite.min(initial=0), finite.max(initial=0)
    scale = max(-low, high) or 1
    # Trained transformers have a few huge values, beside which all the others would be white.
    usual = np.quantile(np.abs(finite), 0.999, method="higher") if len(finite) else 0
    scale = usual if 0 < usual < scale / 4 else scale
    top, bottom = min(high, scale), max(low, -scale)
    panel(_colours(grid, scale), _LEFT, (width, height))
    panel(_colours(np.linspace(top, bottom, bar)[:, None], scale), _LEFT + width + 12, (12, bar))
    text(_LEFT + width + 30, _TOP, f"{'>' * bool(top < high)}{top:.3g}", "lt")
    text(_LEFT + width + 30, _TOP + bar, f"{'<' * bool(bottom > low)}{bottom:.3g}", "lb")
    text(_LEFT, 6, title, "lt")
    for column in range(0, columns, math.ceil(28 / cell_width)):
        text(_LEFT + (column + 0.5) * cell_width, _TOP + height + 5, str(column), "mt")
    for row in range(0, rows, math.ceil(14 / cell_height)):
        text(_LEFT - 6, _TOP + (row + 0.5) * cell_height, str(row), "rm")
    text(_LEFT + width / 2, _TOP + height + 21, across, "mt")
    return picture
