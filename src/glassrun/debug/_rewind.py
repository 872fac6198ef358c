"""`rewind`: the model and the batch of any step."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from glassrun._core.snapshot import Snapshot
from glassrun._torch.clock import at_step, clock, stamp
from glassrun._torch.devices import Precision, autocast, device_of
from glassrun._torch.nested import cloned
from glassrun._torch.seeding import globals_preserved
from glassrun.debug._examples import sources_of
from glassrun.debug._replay import Subject, replaying
from glassrun.debug._shown import Result, first_few


@dataclass(kw_only=True, eq=False, repr=False)
class Moment(Result):
    """One step of a run, as `rewind` found it again."""

    step: int
    """The step's number, counted from 1."""
    model: nn.Module
    """The model as it entered the step, in training mode. You may keep it and change it."""
    batch: Any
    """The step's batch, as the loss was given it."""
    examples: list[int] | None
    """Each row's index in the data set, or None if the data does not number its examples."""
    sources: list[str] | None
    """The name of each row's source, if the data is a `Mixture`."""
    loss: float
    """The step's loss in the replay."""
    gradient_norm: float
    """The norm of the step's gradients in the replay."""
    exact: bool | None
    """Whether every replayed step matched the run's journal, or None if that is not known."""
    notes: list[str]
    """Anything that casts doubt on the replay."""
    _seed: Callable[[nn.Module, Snapshot], None]
    _precision: Precision
    _was_skipped: bool

    @contextmanager
    def seeded(self) -> Iterator[None]:
        """Within the block, dropout draws what it drew in this step, at the step's precision."""
        device = device_of(self.model)
        with globals_preserved(device), at_step(self.step), Snapshot() as undo:
            self._seed(self.model, undo)
            with autocast(self._precision, device):
                yield

    def _lines(self) -> list[str]:
        figures = f"loss {self.loss:.6g}, gradient norm {self.gradient_norm:.6g}"
        examples = self.examples or []
        counts = [f"{count} from {name}" for name, count in Counter(self.sources).most_common()]
        return [
            f"Step {self.step}: {figures}." + " The replay matches the journal." * bool(self.exact),
            *["The run made no update in this step."] * self._was_skipped,
            *[f"Examples: {first_few(examples, 16)}"] * bool(examples),
            *[f"Sources: {', '.join(counts)}"] * bool(counts),
            *self.notes,
        ]


def rewind(run: Subject, step: int) -> Moment:
    """Go back to a step of a run, and return its model, batch and loss.

        moment = rewind(trainer, 1234)
        with capture(moment.model, "blocks.*") as seen, moment.seeded():
            loss(moment.model, moment.batch)

    `run` is a Trainer, built as for training, or the Run of a registered model. `step` counts
    from 1. The run is replayed from its nearest checkpoint, and its directory is left as it is.
    """
    with replaying(run, together=True) as replay:
        step, program = replay.check_step(step), replay.program
        replay.seek(step - 1)
        batch, seed = replay.batch(), program.seeder()
        data, result = cloned(batch.data), replay.peek()
        model, setup, reads_step = program.model, program.setup, clock.was_read
        model.zero_grad()
        if id(model) in replay.original.paths:  # It is the user's own, and is given back.
            model = copy.deepcopy(model)
    stamp(model, step, reads_it=reads_step)
    entry = replay.journal[step - 1]
    return Moment(
        step=step,
        model=model,
        batch=data,
        examples=None if batch.examples is None else batch.examples.tolist(),
        sources=sources_of(setup, batch.examples),
        loss=float(result.loss),
        gradient_norm=float(result.gradient_norm),
        exact=replay.fidelity.exact,
        notes=replay.notes,
        _seed=seed,
        _precision=setup.precision,
        _was_skipped=bool(entry["step"] and not entry["applied"]),
    )
