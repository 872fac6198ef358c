"""Winograd's 3x3 convolution for small maps, where it takes a third of the multiplications.

PyTorch's CPU kernels multiply every tap. Here rows and columns are turned into the values of
polynomials at a few points, at which a convolution is one matrix product over the channels.
Autograd gives the backward pass the same saving.
"""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Longer tiles need more points, and then float32 loses too many digits.
_TILE = 4
_POINTS = np.array([0, 1, -1, 0.5, -2])


def winograd_conv(maps: Tensor, filters: Tensor) -> Tensor:
    """`conv2d(maps, filters, padding=1)` for `[batch, in, side, side]` and `[out, in, 3, 3]`."""
    batch, channels, side, _ = maps.shape
    of_maps, of_filters, back = (maps.new_tensor(matrix) for matrix in _transforms(side))
    points = len(of_maps)
    values = _along_both_axes(of_maps, maps.permute(2, 3, 0, 1).contiguous())
    taps = of_filters @ filters.permute(2, 3, 1, 0).reshape(9, -1)
    products = values.view(points**2, batch, channels) @ taps.view(points**2, channels, -1)
    result = _along_both_axes(back, products.view(points, points, -1)).view(side, side, batch, -1)
    return result.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def _along_both_axes(matrix: Tensor, grid: Tensor) -> Tensor:
    """Apply `[m, n]` to the first two axes of `[n, n, ...]`, giving `[m, m, the rest]`."""
    rows = (matrix @ grid.flatten(1)).view(len(matrix), len(grid), -1)
    return torch.bmm(matrix.expand(len(matrix), -1, -1), rows)


@functools.cache
def _transforms(side: int) -> tuple[NDArray[Any], ...]:
    """From a row to its points, from a filter's 9 taps to a grid of points, and back to a row."""
    of_maps, of_filters, back = [], [], []
    for start in range(0, side, _TILE):
        length = min(_TILE, side - start)
        place = ((0, 0), (start, side - start - length))
        # The first and last columns would meet the zero padding.
        of_maps.append(np.pad(np.linalg.inv(_evaluation(length, length + 2)).T, place)[:, 1:-1])
        of_filters.append(_evaluation(length, 3))
        back.append(np.pad(_evaluation(length, length), place))
    taps = np.vstack(of_filters)
    return np.vstack(of_maps), np.kron(taps, taps), np.vstack(back).T


def _evaluation(length: int, terms: int) -> NDArray[Any]:
    """From a polynomial's coefficients to its values at a tile's points, infinity last."""
    finite = np.vander(_POINTS[: length + 1], terms, increasing=True)
    return np.vstack([finite, np.eye(terms)[-1:]])
