"""What a column does to a model's answers, found by giving rows another row's value of it."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from glassrun._data.kinds import Batch, arrays_of, input_widths
from glassrun._data.labelled import Classification, LabelledKind
from glassrun._tasks.tasks import Task
from glassrun._torch.devices import device_of
from glassrun._torch.modules import evaluating
from glassrun._torch.nested import as_tensor, tensors_in
from glassrun._util.errors import GlassrunError, option
from glassrun.records import Records

Tensors = Mapping[str, Tensor]
"""A model's first argument, and then its keywords."""
_REASONS, _USUAL_ROWS = 3, 16


def has_columns(task: Task) -> bool:
    kind = arrays_of(task.data.kind)
    return isinstance(kind, LabelledKind) and len(kind.input_names) > max(1, len(kind.texts))


def called(model: nn.Module, inputs: Tensors) -> Tensor:
    (_, first), *keywords = inputs.items()
    with evaluating(model):
        return tensors_in(model(first, **dict(keywords)))[0].float()


def read_once(model: Any, inputs: Mapping[str, Any]) -> Tensors:
    """On the model's device. A model with an encoder can read each text once for all the trials."""
    moved = {name: as_tensor(one).to(device_of(model)) for name, one in inputs.items()}
    with evaluating(model):
        return model.encoded(moved) if hasattr(model, "encoded") else moved


def each_replaced(task: Task, inputs: Tensors, donors: Tensors) -> Iterator[tuple[str, Tensors]]:
    """For each column, the inputs with the donors' values of it. A model reads all texts as one."""
    kind, first = task.kind, next(iter(inputs))
    widths = input_widths(kind, task.data.features)
    spans: dict[str, list[int]] = {}
    for (name, width), end in zip(
        widths.items(), itertools.accumulate(widths.values()), strict=True
    ):
        title = " and ".join(kind.texts) if name in kind.texts else name
        spans.setdefault(title, []).extend(range(end - width, end))
    for title, span in spans.items():
        joined = inputs[first].clone()
        joined[:, span] = donors[first][:, span]
        yield title, {**(donors if title == " and ".join(kind.texts) else inputs), first: joined}


class Reasons:
    """The columns that move a row's answer most, against the values of some training rows."""

    def __init__(self, model: nn.Module, task: Task, train: Records) -> None:
        if not has_columns(task):
            raise GlassrunError(
                f"{option('reasons')} is for a model of a table with several columns."
            )
        # Evenly spaced rows could keep in step with the file's order.
        rows = np.random.default_rng(0).permutation(len(train))[:_USUAL_ROWS]
        self._model, self._task = model, task
        self._usual = read_once(model, task.model_inputs(train.batch(np.sort(rows))))

    def __call__(self, stored: Batch, classes: Any) -> Batch:
        """`classes` are the answers of a classifier, which a threshold may have chosen."""
        model, kind, count = self._model, self._task.kind, len(next(iter(self._usual.values())))
        inputs = read_once(model, self._task.model_inputs(stored))
        outputs = called(model, inputs)
        rows = len(outputs)
        if isinstance(kind, Classification):
            places = {name: at for at, name in enumerate(kind.class_names)}
            chosen = outputs.new_tensor([places.get(name, 0) for name in classes]).long()
        else:  # Of several labels the likeliest, and of several targets the first
            chosen = outputs.reshape(rows, -1).argmax(1) * hasattr(kind, "class_names")
        repeated = {name: torch.cat([one] * count) for name, one in inputs.items()}
        donors = {name: one.repeat_interleave(rows, 0) for name, one in self._usual.items()}
        own = self._measure(outputs, chosen)
        effects = {
            name: own
            - self._measure(called(model, other), chosen.repeat(count)).view(count, rows).mean(0)
            for name, other in each_replaced(self._task, repeated, donors)
        }
        names, sizes = (
            np.array([*effects], object),
            torch.stack([*effects.values()], 1).cpu().numpy(),
        )
        columns = Batch()
        for rank, at in enumerate(np.argsort(-np.abs(sizes), 1, kind="stable").T[:_REASONS]):
            suffix = f"_{rank + 1}" if rank else ""
            columns |= {f"reason{suffix}": names[at], f"effect{suffix}": sizes[np.arange(rows), at]}
        return columns

    def _measure(self, outputs: Tensor, chosen: Tensor) -> Tensor:
        """A value, or the logarithm of a class's odds, which has no ceiling."""
        outputs = outputs.reshape(len(chosen), -1)
        own = outputs.gather(1, chosen[:, None])[:, 0]
        if not isinstance(self._task.kind, Classification):
            return own
        return own - outputs.scatter(1, chosen[:, None], -torch.inf).logsumexp(1)
