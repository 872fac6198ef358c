"""From a request's inputs to its results, as `predict` or `decode` would give them."""

import functools
from datetime import datetime, timedelta
from typing import Any

import numpy as np
from torch import nn

from glassrun._data.images.pictures import read_picture
from glassrun._data.kinds import Batch, input_widths, positions
from glassrun._data.notation import Notation
from glassrun._data.rows import FieldError
from glassrun._serving.predict.inputs import Inputs
from glassrun._serving.predict.results import results_of
from glassrun._serving.predict.writing import as_objects
from glassrun._serving.writers import ChatWriter
from glassrun._tasks.chats import ChatTask
from glassrun._tasks.decoding.options import DecodeOptions
from glassrun._tasks.tasks import Task
from glassrun._util.errors import GlassrunError
from glassrun.records._images import decode_image

LONGEST_PROMPT = 100_000
Result = dict[str, Any]


class Predictions:
    """An input is a dict, a bare value for a model of one feature, or a picture's bytes."""

    numbered = True

    def __init__(self, model: nn.Module, task: Task, top: int) -> None:
        self._model, self._task, self._top = model, task, top
        self._reading = Inputs.of(task)
        self.picture = self._reading.picture()

    def __call__(self, inputs: list[Any]) -> list[Result]:
        stored = self._stored(inputs)
        results = as_objects(results_of(self._model, self._task, stored, self._top))
        for name, known in self._reading.layout.categories.items():
            unseen = (positions(stored[name], known) < 0).reshape(len(inputs), -1).any(axis=1)
            for row in np.flatnonzero(unseen):
                results[row].setdefault("unseen", []).append(name)
        return results

    def _stored(self, inputs: list[Any]) -> Batch:
        if self.picture is None:
            return self._reading.of_rows(inputs)
        rows = [self._pixels(one, row) for row, one in enumerate(inputs)]
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}

    def _pixels(self, given: Any, row: int) -> Batch:
        if not isinstance(given, bytes) or self.picture is None:
            return self._reading.of_rows([given], row)
        try:
            pixels = decode_image(read_picture(given), self.picture)
        except GlassrunError as error:
            raise GlassrunError(f"The body {error}") from None
        return self._reading.of_pixels(pixels[None])

    def schema(self) -> dict[str, Any]:
        """Of one input, with an example."""
        features, layout, data = self._reading.features, self._reading.layout, self._task.data
        starts = np.cumsum([0, *input_widths(layout, features).values()]).tolist()
        fields: dict[str, dict[str, Any]] = {}
        for start, (name, feature) in zip(starts, features.items(), strict=False):
            if feature.shape:
                about = f"{feature.dtype} of shape {list(feature.shape)}"
                example = (
                    [] if self.picture else np.zeros([n or 1 for n in feature.shape], int).tolist()
                )
                fields[name] = {"type": "array", "description": about, "examples": [example]}
            elif name in layout.dates:
                moment = datetime(1970, 1, 1) + timedelta(
                    seconds=data.medians.get(name, layout.dates[name].origin)
                )
                written = f"{moment:%Y-%m-%d %H:%M}".removesuffix(" 00:00")
                fields[name] = {"type": ["string", "null"], "examples": [written]}
            elif name in layout.categories:
                known = [*filter(None, layout.categories[name])] or [""]
                fields[name] = {"type": ["string", "number", "boolean", "null"], "examples": known}
            elif feature.dtype in ("string", "bytes"):
                fields[name] = {
                    "type": ["string", "null"],
                    "format": "textarea",
                    "examples": ["Some text"],
                }
            else:
                mean = (
                    data.mean[start] if start < len(data.mean) else 0
                )  # Formats 1 and 2 have no more.
                fields[name] = _number(
                    data.medians.get(name, round(mean)), self._reading.notations[name]
                )
        example = {name: field["examples"][0] for name, field in fields.items()}
        whole = {
            "type": "object",
            "properties": fields,
            "required": [*fields],
            "examples": [example],
        }
        only, *others = fields.values()
        return whole if others else {"anyOf": [only, whole], "examples": only["examples"][:1]}


def _number(usual: float, notation: Notation) -> dict[str, Any]:
    """`default` is the same number as the training data would write it, to start a form with."""
    number = int(usual) if float(usual).is_integer() and abs(usual) < 1e15 else usual
    written = f"{str(number).replace('.', notation.decimal or '.')} {notation.unit}".strip()
    notes = [f"in {notation.unit}"] * bool(notation.unit) + ["with a decimal comma"] * (
        notation.decimal == ","
    )
    return {
        "type": ["number", "string", "null"],
        "examples": [written if notation.unit else number],
        "default": written,
        **({"description": ", ".join(notes)} if notes else {}),
    }


class Continuations:
    """An input is a line for a language model to continue, or for another model to answer."""

    numbered = False
    picture = None

    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder

    def __call__(self, inputs: list[Any]) -> list[Result]:
        for row, line in enumerate(inputs):
            if not isinstance(line, str):
                raise FieldError(row, "", "it must be a string.")
            if len(line) > LONGEST_PROMPT:
                raise FieldError(row, "", f"it is past the limit of {LONGEST_PROMPT:,} characters.")
        lines = [line.encode(errors="replace").decode() for line in inputs]
        return [{"text": text} for text in self._decoder(lines)]

    def schema(self) -> dict[str, Any]:
        return {"type": "string", "maxLength": LONGEST_PROMPT, "examples": ["The"]}


Answers = Predictions | Continuations


def _replies(writer: ChatWriter, options: DecodeOptions, questions: list[str]) -> list[str]:
    prompts = list(map(writer.of_question, questions))
    return [one.text for one in writer.write(prompts, options)]


def answers_of(model: nn.Module, task: Task, top: int) -> Answers:
    if isinstance(task, ChatTask):
        return Continuations(functools.partial(_replies, ChatWriter(model, task), task.options))
    decoder = task.decoder(model)
    return Predictions(model, task, top) if decoder is None else Continuations(decoder)
