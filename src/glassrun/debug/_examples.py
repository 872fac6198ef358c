"""An example as a person reads it: its picture or text, and where it is stored."""

import base64
import io
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Subset

from glassrun._core.batch import Batch
from glassrun._core.program import Setup
from glassrun._data.kinds import KEYWORD, arrays_of
from glassrun._data.readers.mixture import Mixture, layout_of
from glassrun._data.readers.reader import InputReader
from glassrun._data.text.sources import Windows
from glassrun._data.text.vocabulary import Vocabulary
from glassrun._torch.nested import slice_rows

_MOST_LETTERS, _MOST_NUMBERS, _MOST_PIXELS, _MOST_FIELDS = 300, 12, 96, 24
_SHADES, _SKETCH_WIDTH = " .:-=+*#%@", 32


@dataclass(kw_only=True)
class Example:
    title: str
    remark: str
    place: str = ""
    fields: dict[str, str] = field(default_factory=dict)
    picture: Image.Image | None = None

    def lines(self, sketch: bool = True) -> list[str]:
        lines = [f"{self.title}: {self.remark}", *[f"  {self.place}"] * bool(self.place)]
        lines += [f"  {name}: {text}" for name, text in self.fields.items()]
        if self.picture and sketch:
            width = min(_SKETCH_WIDTH, 2 * self.picture.width)
            height = max(1, width * self.picture.height // self.picture.width // 2)
            grey = np.asarray(self.picture.convert("L").resize((width, min(height, width))), int)
            rows = ("".join(_SHADES[value * len(_SHADES) >> 8] for value in row) for row in grey)
            lines += [f"  |{row}|" for row in rows]
        return lines

    @property
    def picture_url(self) -> str:
        assert self.picture
        return png_url(self.picture)


def png_url(picture: Image.Image) -> str:
    picture.save(content := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()


def _source_of(setup: Setup) -> Any:
    return setup.data.source if isinstance(setup.data, InputReader) else None


def sources_of(setup: Setup, examples: Iterable[int] | None) -> list[str] | None:
    """The name of each example's source, if the data is a mixture."""
    if examples is None or not (layout := layout_of(_source_of(setup))):
        return None
    return [layout.names[one] for one in layout.sources_of(np.fromiter(examples, np.int64))]


class Viewer:
    """A registered run knows its vocabulary and classes. A script's batch is shown as it is."""

    def __init__(self, setup: Setup) -> None:
        self._source, kind = _source_of(setup), setup.kind
        self._dataset = getattr(setup.data, "dataset", None)
        self.classes: tuple[str, ...] = getattr(kind, "class_names", ())
        self._label = getattr(kind, "label", None)
        self._vocabulary = setup.vocabulary
        arrays = arrays_of(kind)
        self._dates = arrays.dates if arrays else {}
        # These only repeat other features, in the form that the model takes.
        self._derived = {"tokens"} if self._vocabulary else set()
        if (layout := layout_of(self._source)) and layout.key:
            self._derived.add(layout.key)
        if arrays and arrays.input_key != arrays.inputs:
            self._derived.add(arrays.input_key)

    def class_name(self, number: int) -> str:
        return self.classes[number] if 0 <= number < len(self.classes) else str(number)

    def show(self, batch: Batch, row: int, remark: str, step: int = 0) -> Example:
        number = None if batch.examples is None else int(batch.examples[row])
        batch_name = f"the batch of step {step}" if step else "the batch"
        title = f"Row {row} of {batch_name}" if number is None else f"Example {number}"
        if isinstance(self._source, Mixture) and number is not None:
            title += f" ({self._source.origin(number)[0]})"
        example = Example(title=title, remark=remark, place=self._place(number))
        values = dict(_features("", slice_rows(batch.data, batch.rows, [row])))
        for name, value in _unpadded(values).items():
            if name in self._derived or name.startswith(KEYWORD):
                continue
            if not example.picture and (picture := _picture(value)):
                example.picture = picture
            elif len(example.fields) < _MOST_FIELDS:
                text = self._text(name, value)
                cut = text[:_MOST_LETTERS] + "..." * (len(text) > _MOST_LETTERS)
                example.fields[f"batch[{name}]" if name.isdigit() else name or "value"] = cut
        return example

    def _text(self, name: str, value: Any) -> str:
        if not isinstance(value, Tensor):
            return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        numbers = value.flatten()[:_MOST_LETTERS].tolist()
        if self._vocabulary and value.ndim == 1 and not value.is_floating_point():
            return _all_lines(self._vocabulary, [one for one in numbers if one >= 0])
        if name == self._label and self.classes:
            if value.shape == (len(self.classes),):  # One entry for each class
                return ", ".join(itertools.compress(self.classes, value.tolist())) or "none"
            return self.class_name(int(numbers[0]))
        if name in self._dates and not value.ndim and math.isfinite(seconds := numbers[0]):
            moment = str(np.datetime64(round(seconds), "s"))
            return moment.removesuffix("T00:00:00").replace("T", " ")
        shown = [f"{one:.4g}" if isinstance(one, float) else str(one) for one in numbers]
        return " ".join(shown[:_MOST_NUMBERS]) + " ..." * (len(shown) > _MOST_NUMBERS)

    def _place(self, number: int | None) -> str:
        if number is None:
            return ""
        source, index, dataset = self._source, number, self._dataset
        if isinstance(dataset, Subset):
            return f"row {_before_split(dataset, index)} of the dataset before its split"
        if layout := layout_of(source):
            which, index = layout.origin(number)
            source = layout.sources[which]
        if isinstance(source, Windows):
            return "{}, a window from record {} on".format(*source.first_record(index))
        locate = getattr(self._source, "locate", None)
        return "{}, record {}".format(*locate(number)) if locate else ""


def _all_lines(vocabulary: Vocabulary, ids: list[int]) -> str:
    """A window of a corpus spans several lines, and `decode` ends with the first."""
    runs = itertools.groupby(ids, lambda number: number == vocabulary.eos_id)
    lines = (vocabulary.decode(run).strip() for _, run in runs)
    return f" {vocabulary.tokens[vocabulary.eos_id]} ".join(filter(None, lines))


def _before_split(data: Any, index: int) -> int:
    while isinstance(data, Subset):
        data, index = data.dataset, int(data.indices[index])
    return index


def _features(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Of a batch of one row."""
    if isinstance(value, Tensor):
        if value.shape[:1] == (1,):
            yield name, value[0].detach().cpu()
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            is_column = len(value) == 1 and isinstance(key, int)
            yield from _features(name if is_column else f"{name}.{key}".lstrip("."), item)
    else:
        yield name, value


def _unpadded(values: Mapping[str, Any]) -> dict[str, Any]:
    """Each sequence `x` is cut to `x_length`. A table may have such names for other reasons."""
    result = dict(values)
    for name, value in values.items():
        length = values.get(f"{name}_length")
        is_count = isinstance(length, Tensor) and not (length.ndim or length.is_floating_point())
        if is_count and isinstance(value, Tensor) and value.ndim:
            result[name] = value[:length]
            result.pop(f"{name}_length")
    return result


def _picture(value: Any) -> Image.Image | None:
    if not isinstance(value, Tensor) or value.ndim not in (2, 3):
        return None
    pixels = value[..., None] if value.ndim == 2 else value
    pixels = pixels if pixels.size(2) in (1, 3, 4) else pixels.movedim(0, 2)
    if pixels.size(2) not in (1, 3, 4) or min(pixels.shape[:2]) < 6:
        return None
    if pixels.dtype != torch.uint8:
        pixels = pixels.float().nan_to_num(0, 0, 0)
        pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp_min(1e-12) * 255
    picture = Image.fromarray(pixels.squeeze(2).byte().numpy())
    picture.thumbnail((_MOST_PIXELS, _MOST_PIXELS))
    return picture
