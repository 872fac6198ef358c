"""For the command `eval`: the slices of a registered model, or all the results of a script's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from glassrun._core.batch import Batch
from glassrun._core.program import Setup, ask
from glassrun._torch.nested import count_rows
from glassrun.debug._answers import Answers, graded, joined, mean_of, watched
from glassrun.debug._errors.columns import columns_in
from glassrun.debug._errors.held_out import answers_of, become_answering, held_out_of
from glassrun.debug._replay import Subject, replaying


@dataclass
class Listening:
    """A loss that notes each example's answer on the way, so that evaluation takes one pass."""

    loss: Callable[[nn.Module, Any], Any]
    setup: Setup
    _parts: list[Answers] = field(default_factory=list)
    _seen: int = 0

    def __call__(self, model: nn.Module, data: Any) -> Any:
        rows = count_rows(data)
        batch = Batch(data, rows, rows, self._seen + np.arange(rows))
        result, call = watched(batch, lambda copy: self.loss(model, copy.data))
        if call:
            self._parts.append(part := graded(call, batch, self.setup))
            part.columns = columns_in(batch, self.setup, part.feature)
        self._seen += rows
        return result

    @property
    def answers(self) -> Answers | None:
        return joined(self._parts) if self._parts else None


def scored(run: Subject) -> tuple[int, Answers, Setup]:
    """The step of the run's model, its held-out answers, and what is needed to word them."""
    return ask(run, _scored)


def _scored(run: Subject) -> tuple[int, Answers, Setup]:
    with replaying(run) as replay:
        step, setup = become_answering(replay), replay.program.setup
        return step, answers_of(replay.program, held_out_of(setup)), Setup(kind=setup.kind)


def results_of(answers: Answers) -> dict[str, Any]:
    """Under the names that an Evaluator's would have."""
    error = mean_of(answers.errors, answers.counts)
    own = {"numbers": {"mae": error}, "loss": {}}.get(answers.form, {"accuracy": 1 - error})
    loss = mean_of(answers.losses, answers.counts)
    return {"examples": len(answers.examples), "loss": loss, **own}
