"""Curves in a terminal. A Braille character is a grid of dots, two wide and four high."""

import itertools

import numpy as np
from numpy.typing import NDArray
from rich.text import Text

from glassrun._util.terminal import printable
from glassrun.summary import Scalars, Series

_HEIGHT = 10
_MARGIN = 11
_COLORS = ("cyan", "yellow", "magenta", "green", "red", "blue")
_DOT_BITS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])
_BLANK = 0x2800


def draw(scalars: Scalars, width: int, ascii_only: bool) -> Text:
    """A chart for each tag, with a colour for each run."""
    colors = dict(zip(scalars, itertools.cycle(_COLORS)))
    page = Text()
    for tag in sorted({tag for tags in scalars.values() for tag in tags}):
        curves = {run: tags[tag] for run, tags in scalars.items() if tag in tags}
        page.append(f"{printable(tag)}\n", "bold")
        shown = [(colors[run], series) for run, series in curves.items()]
        page.append(_chart(shown, max(min(width, 120) - _MARGIN - 2, 10), ascii_only))
        for run, series in curves.items():
            left_out = np.count_nonzero(~np.isfinite(series.values))
            note = f" ({left_out} not finite)" if left_out else ""
            last = f"{series.values[-1]:.6g} at step {series.steps[-1]}"
            page.append(f"{'':{_MARGIN}} {printable(run)}: {last}{note}\n", colors[run])
        page.append("\n")
    page.rstrip()
    if ascii_only:
        page.plain = page.plain.encode("ascii", "replace").decode()
    return page


def _chart(curves: list[tuple[str, Series]], width: int, ascii_only: bool) -> Text:
    finite = [(color, series, np.isfinite(series.values)) for color, series in curves]
    points = [(color, s.steps[ok], s.values[ok]) for color, s, ok in finite if ok.any()]
    if not points:
        return Text()
    first, last = min(x.min() for _, x, _ in points), max(x.max() for _, x, _ in points)
    low, high = min(y.min() for *_, y in points), max(y.max() for *_, y in points)
    cells = np.zeros((_HEIGHT, width), int)
    styles = np.full((_HEIGHT, width), "", object)
    for color, steps, values in points:
        x, y = _scale(steps, first, last, 2 * width), _scale(values, high, low, 4 * _HEIGHT)
        dots = _line(x, y, 2 * width).reshape(_HEIGHT, 4, width, 2)
        bits = np.einsum("rycx,yx->rc", dots, _DOT_BITS)
        cells |= bits
        styles[bits > 0] = color
    chart = Text()
    labels = {0: f"{high:.4g}", _HEIGHT - 1: f"{low:.4g}"}
    for row in range(_HEIGHT):
        chart.append(f"{labels.get(row, ''):>{_MARGIN}}|")
        for bits, style in zip(cells[row], styles[row], strict=True):
            chart.append(" " if not bits else "*" if ascii_only else chr(_BLANK + bits), style)
        chart.append("\n")
    axis = f"{first} ".ljust(width - len(f" {last}"), "-")
    return chart.append(f"{'':{_MARGIN}}+{axis} {last}\n")


def _scale(values: NDArray[np.number], start: float, end: float, size: int) -> NDArray[np.intp]:
    # Halving first keeps the span of extreme values from overflowing.
    span = end / 2 - start / 2
    shares = (values / 2 - start / 2) / span if span else np.full(len(values), 0.5)
    return np.asarray(np.rint(shares * (size - 1)), np.intp)


def _line(x: NDArray[np.intp], y: NDArray[np.intp], width: int) -> NDArray[np.intp]:
    """Dots, [4 * height, width]. A column spans all its points, so no spike is sampled away."""
    order = np.argsort(x, kind="stable")
    columns = np.arange(x.min(), x.max() + 1)
    path = np.rint(np.interp(columns, x[order], y[order])).astype(np.intp)
    before = np.append(path[0], path[:-1])
    joined = before + np.sign(path - before)
    top, bottom = np.full(width, 4 * _HEIGHT), np.full(width, -1)
    for at, rows in ((x, y), (columns, path), (columns, joined)):
        np.minimum.at(top, at, rows)
        np.maximum.at(bottom, at, rows)
    heights = np.arange(4 * _HEIGHT)[:, None]
    return ((top <= heights) & (heights <= bottom)).astype(np.intp)
