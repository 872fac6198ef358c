"""An example as a person reads it: its picture or text, and where it is in their own data."""

import base64
import io
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from glassrun._core.batch import Batch
from glassrun._core.program import Setup
from glassrun._data.chats.kind import Chats
from glassrun._data.kinds import KEYWORD, arrays_of
from glassrun._data.readers.mixture import Mixture, layout_of
from glassrun._data.readers.places import Places
from glassrun._data.text.vocabulary import Vocabulary
from glassrun._torch.nested import slice_rows
from glassrun.debug._answers import Answers
from glassrun.debug._criteria import features_of

_MOST_LETTERS, _MOST_NUMBERS, _MOST_PIXELS, _MOST_FIELDS = 300, 12, 96, 24
_FEW_FIELDS, _LINE_WIDTH = 5, 96
_TOKENS_BEFORE, _TOKENS_AFTER = 48, 16
_SHADES, _SKETCH_WIDTH = " .:-=+*#%@", 32


class Marked(NamedTuple):
    before: str
    doubted: str
    after: str

    def __str__(self) -> str:
        return f"{self.before}[[{self.doubted}]]{self.after}"


@dataclass(kw_only=True)
class Example:
    title: str
    remark: str
    place: str = ""
    fields: dict[str, str | Marked] = field(default_factory=dict)
    picture: Image.Image | None = None

    def lines(self, sketch: bool = True) -> list[str]:
        lines = [f"{self.title}: {self.remark}", *[f"  {self.place}"] * bool(self.place)]
        fields = [f"{name}: {text}" for name, text in self.fields.items()]
        first = len(lines)
        for one in fields:  # A table's many short cells share their lines.
            fits = len(fields) > _FEW_FIELDS and len(lines[-1]) + len(one) < _LINE_WIDTH
            lines += [f"{lines.pop()} | {one}" if fits and len(lines) > first else f"  {one}"]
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
        self.picture.save(content := io.BytesIO(), "PNG")
        return "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()


def sources_of(setup: Setup, examples: Iterable[int] | None) -> list[str] | None:
    """The name of each example's source, if the data is a mixture."""
    if examples is None or not (layout := layout_of(Places(setup.data).source)):
        return None
    return [layout.names[one] for one in layout.sources_of(np.fromiter(examples, np.int64))]


def class_name(setup: Setup, number: int) -> str:
    names = getattr(setup.kind, "class_names", ())
    return names[number] if 0 <= number < len(names) else str(number)


def written_number(value: Any) -> str:
    """With the fewest digits that give it back, in its own type."""
    return str(value).removesuffix(".0") if value == value else "missing"


def written_date(seconds: Any) -> str:
    if not math.isfinite(seconds):
        return "missing"
    return str(np.datetime64(round(seconds), "s")).removesuffix("T00:00:00").replace("T", " ")


class Viewer:
    """A registered run knows its vocabulary and classes. A script's batch is shown as it is.

    `data` is what the examples' numbers count in, by default the training data.
    """

    def __init__(self, setup: Setup, data: Any = None) -> None:
        self._setup, self.places = setup, Places(setup.data if data is None else data)
        self._vocabulary, self._label = setup.vocabulary, getattr(setup.kind, "label", None)
        arrays = arrays_of(setup.kind)
        self._dates = arrays.dates if arrays else {}
        # These only repeat other features, in the form that the model takes.
        self._derived = {"tokens"} if self._vocabulary else set()
        self._derived |= {"attention_mask", "token_type_ids"} if setup.tokenizer else set()
        if (layout := layout_of(self.places.source)) and layout.key:
            self._derived.add(layout.key)
        if arrays and arrays.input_key != arrays.inputs:
            self._derived.add(arrays.input_key)

    def name_of(self, answers: Answers, number: float) -> str:
        """Of a label or an answer."""
        if answers.form == "numbers":
            return written_number(np.float32(number))
        if answers.form == "labels":
            return "yes" if number else "no"
        if answers.form == "tokens" and (pieces := self._pieces([int(number)], answers.classes)):
            return repr(pieces[0])
        return class_name(self._setup, int(number))

    def answered(self, batch: Batch, answers: Answers, at: int) -> Example:
        """A batch of one row, with what the `answers` say of it at that place."""
        loss, position = f"loss {answers.losses[at]:.4g}", answers.positions[at]
        if np.isnan(answers.losses[at]):
            return self.show(batch, 0, "the model gives NaN")
        if np.isnan(position):
            return self.show(batch, 0, loss)
        label, answer = (
            self.name_of(answers, one[at]) for one in (answers.labels, answers.answers)
        )
        said = f"the model answers {answer} ({answers.chances[at]:.2f})"
        said += " by its threshold" * bool(self._setup.thresholds)
        if answers.form == "numbers":
            said = f"labelled {label}, and the model answers {answers.answers[at]:.6g}"
            remark = (
                f"{loss}. It is furthest off where it is {said}" if answers.counts[at] > 1 else said
            )
        elif answers.form == "labels":
            remark = (
                f"{loss}. For {class_name(self._setup, int(position))} it has {label}, and {said}"
            )
        elif answers.form == "class":
            remark = f"labelled {label}, and {said}"
        else:
            remark = f"{loss}. The marked token gets {answers.label_chances[at]:.2g}, and {said}"
        mark = (answers.feature or "", int(position)) if answers.form == "tokens" else None
        return self.show(batch, 0, remark, mark=mark)

    def show(
        self,
        batch: Batch,
        row: int,
        remark: str,
        step: int = 0,
        mark: tuple[str, int] | None = None,
    ) -> Example:
        """`mark` is the labels' feature, and the position in it that is doubted."""
        number = None if batch.examples is None else int(batch.examples[row])
        batch_name = f"the batch of step {step}" if step else "the batch"
        title = f"Row {row} of {batch_name}" if number is None else f"Example {number}"
        if isinstance(self.places.source, Mixture) and number is not None:
            title += f" ({self.places.source.origin(number)[0]})"
        origin = None if number is None else self.places.of(number)
        example = Example(title=title, remark=remark, place=str(origin or ""))
        features = features_of(slice_rows(batch.data, batch.rows, [row]))
        values = {name: _only_row(one) for name, one in features if _has_one_row(one)}
        labels = values.get(mark[0]) if mark else None
        marked = {k for k, v in values.items() if mark and _runs_beside(v, labels)}
        marked = marked & {mark[0]} if mark and self._vocabulary else marked
        if origin and origin.is_own:
            if isinstance(self._setup.kind, Chats):
                values.pop("line", None)
            cells = {
                k: torch.tensor(v, dtype=torch.float64) if isinstance(v, float) else v
                for k, v in origin.cells.items()
            }
            values = {k: v for k, v in cells.items() if k not in values} | values | cells
        for name, value in _unpadded(values).items():
            if name in self._derived or name.startswith(KEYWORD):
                continue
            if not example.picture and (picture := _picture(value)):
                example.picture = picture
            elif mark and name in marked and mark[1] < len(value):
                example.fields[name] = self._marked(name, value, mark[1])
            elif len(example.fields) < _MOST_FIELDS or name == self._label:
                text = self._text(name, value)
                example.fields[name] = text[:_MOST_LETTERS] + "..." * (len(text) > _MOST_LETTERS)
        return example

    def _pieces(self, ids: list[int], classes: int | None = None) -> list[str] | None:
        """A tokenizer's own ids, unless there are too few `classes` for that, as of tags."""
        if self._vocabulary:
            return self._vocabulary._pieces(ids)  # type: ignore[no-any-return]
        tokenizer = self._setup.tokenizer
        if tokenizer is None or (classes or math.inf) < tokenizer.vocab_size:
            return None
        texts = [tokenizer.decode(ids[:end]) for end in range(len(ids) + 1)]
        return [text[len(before) :] for before, text in itertools.pairwise(texts)]

    def _is_text(self, name: str, value: Tensor) -> bool:
        is_sequence = value.ndim == 1 and not value.is_floating_point()
        return is_sequence and bool(
            self._vocabulary or (self._setup.tokenizer and "input_ids" in name)
        )

    def _marked(self, name: str, value: Tensor, position: int) -> Marked:
        is_text, ids = self._is_text(name, value), value.tolist()
        kept = [
            place for place, one in enumerate(ids) if one >= 0 or not is_text or place == position
        ]
        at = kept.index(position)
        first, end = max(0, at - _TOKENS_BEFORE), at + 1 + _TOKENS_AFTER
        near, at = [ids[place] for place in kept[first:end]], at - first
        pieces = (is_text and self._pieces(near)) or [f" {one}" for one in near]
        while at and not pieces[at]:  # It is a later byte of a letter.
            at -= 1
        word = pieces[at].lstrip(" ") or pieces[at]
        before = "".join(pieces[:at]) + pieces[at].removesuffix(word)
        after = "".join(pieces[at + 1 :]) + " ..." * (end < len(kept))
        return Marked("... " * bool(first) + before.lstrip(" "), word, after)

    def _text(self, name: str, value: Any) -> str:
        if not isinstance(value, Tensor):
            return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        wide = value.float() if value.dtype == torch.bfloat16 else value
        numbers = wide.flatten()[:_MOST_LETTERS].numpy()
        if self._is_text(name, value):
            ids = numbers[numbers >= 0].tolist()
            if self._vocabulary:
                return _all_lines(self._vocabulary, ids)
            return str(self._setup.tokenizer.decode(ids, skip_special_tokens=True))
        if name == self._label and (classes := getattr(self._setup.kind, "class_names", ())):
            if value.shape == (len(classes),):  # One entry for each class
                return ", ".join(itertools.compress(classes, value.tolist())) or "none"
            return class_name(self._setup, int(numbers[0]))
        if name in self._dates and not value.ndim:
            return written_date(numbers[0])
        shown = map(written_number, numbers[:_MOST_NUMBERS])
        return " ".join(shown) + " ..." * (len(numbers) > _MOST_NUMBERS)


def _all_lines(vocabulary: Vocabulary, ids: list[int]) -> str:
    """A window of a corpus spans several lines, and `decode` ends with the first."""
    runs = itertools.groupby(ids, lambda number: number == vocabulary.eos_id)
    lines = (vocabulary.decode(run).strip() for _, run in runs)
    return f" {vocabulary.tokens[vocabulary.eos_id]} ".join(filter(None, lines))


def _has_one_row(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.shape[:1] == (1,)
    return not isinstance(value, list | tuple) or len(value) == 1


def _only_row(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value[0].detach().cpu()
    return value[0] if isinstance(value, list | tuple) else value


def _runs_beside(value: Any, labels: Any) -> bool:
    are_tensors = isinstance(value, Tensor) and isinstance(labels, Tensor)
    is_sequence = are_tensors and value.ndim == 1 and not value.is_floating_point()
    return is_sequence and value.shape == labels.shape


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
