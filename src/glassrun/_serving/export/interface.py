"""What an exported model takes and gives, and the settings that travel with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from glassrun._data.info import info_to_json
from glassrun._data.kinds import arrays_of
from glassrun._runs.checkpoints import STATE
from glassrun._runs.run import Run, Which
from glassrun._serving.sources import task_of
from glassrun._tasks.tasks import Task
from glassrun._tasks.text import TextTask
from glassrun._torch.nested import as_tensor
from glassrun._util.errors import GlassrunError, option
from glassrun._util.files import read_json
from glassrun._util.redaction import redacted


class Served(nn.Module):
    """The model with one tensor or a tuple as its result, taking images as they are stored.

    The task gets the arguments by their `names`. Without names, the model gets them in order.
    """

    def __init__(self, model: nn.Module, task: Task | None, names: Sequence[str] = ()) -> None:
        super().__init__()
        self.model, self.task, self.names = model, task or task_of(None), names

    def named(self, *inputs: Tensor) -> dict[str, Tensor]:
        arrays = arrays_of(self.task.data.kind)
        if turned := bool(arrays and arrays.channels_first):
            inputs = (inputs[0].movedim(1, -1), *inputs[1:])
        if self.names:
            outputs = self.task.outputs(self.model, dict(zip(self.names, inputs, strict=True)))
        else:
            outputs = self.task._call(self.model, inputs, {})
        if turned and "reconstruction" in outputs:
            outputs["reconstruction"] = outputs["reconstruction"].movedim(-1, 1)
        return outputs

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        first, *others = self.named(*inputs).values()
        return (first, *others) if others else first


@dataclass(frozen=True)
class Example:
    """Inputs by name. The first axis of each is free, and with `free_length` the second too."""

    inputs: dict[str, Tensor]
    free_length: bool = False
    fixed: frozenset[str] = frozenset()
    """The inputs whose second axis stays as it is."""

    def free_axes(self) -> list[dict[int, str]]:
        """For each input, their names. Lengths that are equal in the example share one."""
        lengths: dict[int, str] = {}
        axes = [{0: "batch"} for _ in self.inputs]
        for named, (name, one) in zip(axes, self.inputs.items(), strict=True):
            if self.free_length and one.ndim > 1 and name not in self.fixed:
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


def made_up_example(task: Task, model: nn.Module, length: int | None) -> Example | None:
    if not (arrays := task.example_inputs(model, length)):
        return None
    first, *others = arrays
    kind = arrays_of(task.data.kind)
    shapes = [task.data.features[name].shape for name in kind.input_names[:1]] if kind else []
    if isinstance(task, TextTask) or any(shape[:1] == (None,) for shape in shapes):
        fixed = frozenset[str]()
    elif others:  # Tokens of any length, beside columns of a fixed number.
        fixed = frozenset([first])
    elif length:
        raise GlassrunError(
            f"The inputs of {task.data.name!r} have a fixed shape. Leave out {option('length')}."
        )
    else:
        return Example({first: as_tensor(arrays[first])})
    return Example({k: as_tensor(v) for k, v in arrays.items()}, not length, fixed)


def run_settings(run: Run, task: Task, model: nn.Module, step: Which) -> dict[str, Any]:
    """All that a program needs to prepare the model's input, and to read its output."""
    settings = {name: redacted(run.config[name]) for name in ("problem", "model", "hparams")}
    settings["problem"] = run.data.chosen_problem or settings["problem"]
    number = read_json(run.checkpoint(step) / STATE)["step"]
    return {
        **settings,
        "step": number,
        "data": info_to_json(replace(run.data, hold_out=None)),
        **task.export_settings(model),
    }


def shapes(tensors: Sequence[Tensor]) -> str:
    return ", ".join(str(list(tensor.shape)) for tensor in tensors)
