"""What an exported model takes and gives, and the settings that travel with it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from glassrun._datasets.info import DataInfo, info_to_json
from glassrun._datasets.kinds import ArrayKind, Classification, Kind
from glassrun._runs.checkpoints import STATE
from glassrun._runs.run import Run, Which
from glassrun._serving.outputs import named_outputs
from glassrun._text.kinds import TextKind, TextToText
from glassrun._text.tasks import give_context
from glassrun._text.vocabulary import FILE_NAME, Vocabulary
from glassrun._torch.nested import as_tensor
from glassrun._util.errors import GlassrunError
from glassrun._util.files import read_json

ROWS = 37
_MOST_TOKENS = 64
_TIME_STEPS = 4


class Served(nn.Module):
    """The model with one tensor or a tuple as its result, taking images as they are stored."""

    def __init__(self, model: nn.Module, kind: Kind | None) -> None:
        super().__init__()
        self.model, self.kind = model, kind

    def named(self, *inputs: Tensor) -> dict[str, Tensor]:
        if not (isinstance(self.kind, ArrayKind) and self.kind.channels_first):
            return named_outputs(self.model, self.kind, inputs)
        outputs = named_outputs(self.model, self.kind, [inputs[0].movedim(1, -1)])
        return {k: v.movedim(-1, 1) if k == "reconstruction" else v for k, v in outputs.items()}

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        first, *others = self.named(*inputs).values()
        return (first, *others) if others else first


@dataclass(frozen=True)
class Example:
    """Inputs by name. The first axis of each is free, and with `free_length` the second too."""

    inputs: dict[str, Tensor]
    free_length: bool = False

    def free_axes(self) -> list[dict[int, str]]:
        """For each input, their names. Lengths that are equal in the example share one."""
        lengths: dict[int, str] = {}
        axes = [{0: "batch"} for _ in self.inputs]
        for named, (name, one) in zip(axes, self.inputs.items(), strict=True):
            if self.free_length and one.ndim > 1:
                named[1] = lengths.setdefault(one.shape[1], f"{name}_time" if lengths else "time")
        return axes

    def sized(self, rows: int, share: float = 1) -> tuple[Tensor, ...]:
        """With that many rows, and that share of each free length, but at least 1."""
        tensors = [one[torch.arange(rows) % len(one)] for one in self.inputs.values()]
        return tuple(
            one[:, : max(1, int(one.shape[1] * share))].contiguous() if 1 in axes else one
            for one, axes in zip(tensors, self.free_axes(), strict=True)
        )


def given_example(example: Any, free_length: bool) -> Example:
    tensors = list(map(as_tensor, example if isinstance(example, tuple | list) else [example]))
    if not tensors or not all(isinstance(t, Tensor) and t.ndim and len(t) for t in tensors):
        raise GlassrunError(
            "`example` is a batch of the model's input: a tensor or array with at least one row, "
            f"or a tuple of those. Found {example!r:.60}."
        )
    if free_length and not any(one.ndim > 1 and one.shape[1] > 1 for one in tensors):
        raise GlassrunError("`free_length` needs an example whose second axis is 2 or longer.")
    names = ["input", *(f"input_{number}" for number in range(2, len(tensors) + 1))]
    return Example({k: v.detach().cpu() for k, v in zip(names, tensors, strict=True)}, free_length)


def made_up_example(run: Run, model: nn.Module, length: int | None) -> Example | None:
    """Random inputs like the training data, since a run may have moved away from its data."""
    data, kind, random = run.data, run.data.kind, np.random.default_rng(0)
    if isinstance(kind, TextKind):
        give_context(model, run.recipe().hparams)
        context: Any = model.context
        time, size = (
            length or min(context or math.inf, _MOST_TOKENS),
            len(Vocabulary.load(data.assets)),
        )
        arrays = {"tokens": random.integers(size, size=(ROWS, int(time)))}
        if isinstance(kind, TextToText):
            source = int(length or max(2, time - 1))
            arrays["inputs"] = random.integers(size, size=(ROWS, source))
            arrays["inputs_length"] = random.integers(1, source + 1, ROWS)
        varies = True
    elif isinstance(kind, ArrayKind):
        arrays = {kind.input_key: _made_up_rows(data, kind, length or _TIME_STEPS, random)}
        varies = data.features[kind.input_names[0]].shape[:1] == (None,)
    else:
        return None
    if length and not varies:
        raise GlassrunError(f"The inputs of {data.name!r} have a fixed shape. Leave out --length.")
    return Example({k: as_tensor(v) for k, v in arrays.items()}, varies and not length)


def _made_up_rows(
    data: DataInfo, kind: ArrayKind, length: int, random: np.random.Generator
) -> NDArray[Any]:
    stored: dict[str, Any] = {}
    for name in kind.input_names:
        feature = data.features[name]
        shape = (ROWS, *(size or length for size in feature.shape))
        if name in kind.categories:
            stored[name] = random.choice([*kind.categories[name], "\0unseen"], shape)
        else:
            stored[name] = np.zeros(shape, feature.dtype)
    rows = kind.model_input(stored)
    noise = random.standard_normal(rows.shape) * (data.std or 1) + (data.mean or 0)
    if rows.dtype.kind in "iu":
        noise = noise.round().clip(np.iinfo(rows.dtype).min, np.iinfo(rows.dtype).max)
    if kind.categories:
        is_category = [name in kind.categories for name in kind.input_names]
        widths = [stored[name][0].size for name in kind.input_names]
        noise = np.where(np.repeat(is_category, widths), rows, noise)
    rows = noise.astype(rows.dtype)
    return np.moveaxis(rows, -1, 1) if kind.channels_first else rows


def run_settings(run: Run, model: nn.Module, step: Which) -> dict[str, Any]:
    """All that a program needs to prepare the model's input, and to read its output."""
    data, kind = run.data, run.data.kind
    settings = {name: run.config[name] for name in ("problem", "model", "hparams")}
    settings |= {
        "step": read_json(run.checkpoint(step) / STATE)["step"],
        "data": info_to_json(data),
    }
    if isinstance(kind, ArrayKind):
        settings |= {"columns": kind.input_names, "categories": dict(kind.categories)}
    if isinstance(kind, Classification):
        settings["class_names"] = kind.class_names
    if isinstance(kind, TextKind):
        ids = Vocabulary.load(data.assets)
        reserved = {name: getattr(ids, name) for name in ("eos_id", "pad_id", "unk_id")}
        settings["vocabulary"] = read_json(data.assets / FILE_NAME) | reserved
        settings["context"] = model.context
    return settings


def shapes(tensors: Sequence[Tensor]) -> str:
    return ", ".join(str(list(tensor.shape)) for tensor in tensors)
