"""Draws the confusion matrix."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

_MOST_LABELLED_CLASSES = 30
_CELL = 40
_BLUE = np.array([8, 69, 148])


def confusion_picture(counts: NDArray[np.int64], classes: Sequence[str]) -> NDArray[np.uint8]:
    """Rows are true classes, shaded by the share of the row."""
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    # The root makes the rare mistakes visible beside the diagonal.
    cells = Image.fromarray((255 + np.sqrt(shares)[..., None] * (_BLUE - 255)).astype(np.uint8))
    if len(classes) > _MOST_LABELLED_CLASSES:
        side = len(classes) * max(1, 800 // len(classes))
        return np.asarray(cells.resize((side, side), Image.Resampling.NEAREST))
    font = ImageFont.load_default(13)
    names = [" ".join(name.split())[:24] for name in classes]
    margin, side = 30 + int(max(map(font.getlength, names))), _CELL * len(classes)

    def axis(title: str) -> Image.Image:
        labels = Image.new("RGB", (margin, side), "white")
        for row, name in enumerate(names):
            place = (margin - 6, (row + 0.5) * _CELL)
            ImageDraw.Draw(labels).text(place, name, "black", font, "rm")
        heading = Image.new("RGB", (side, 18), "white")
        ImageDraw.Draw(heading).text((side / 2, 9), title, "gray", font, "mm")
        labels.paste(heading.rotate(90, expand=True))
        return labels

    picture = Image.new("RGB", (margin + side, margin + side), "white")
    picture.paste(cells.resize((side, side), Image.Resampling.NEAREST), (margin, 0))
    picture.paste(axis("true"), (0, 0))
    picture.paste(axis("predicted").rotate(90, expand=True), (margin, side))
    for (row, column), count in np.ndenumerate(counts):
        if count:
            place = (margin + (column + 0.5) * _CELL, (row + 0.5) * _CELL)
            colour = "white" if shares[row, column] > 0.3 else "black"
            ImageDraw.Draw(picture).text(place, str(count), colour, font, "mm")
    return np.asarray(picture)
