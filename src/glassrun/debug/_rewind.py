"""`rewind`: the model and the batch of any step."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from glassrun._torch.clock import at_step, clock, stamp
from glassrun._torch.devices import Precision, autocast, device_of, pick_device
from glassrun._torch.distributed.processes import join_processes
from glassrun._torch.nested import cloned
from glassrun._torch.seeding import globals_preserved, seed_globals, step_seed
from glassrun.debug._examples import sources_of
from glassrun.debug._replay.replay import Subject, replaying, trainer_of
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
    """Each row's index in the reader's source, or None if the data is not an `InputReader`."""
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
    _seed: int
    _precision: Precision
    _was_skipped: bool

    @contextmanager
    def seeded(self) -> Iterator[None]:
        """Within the block, dropout draws what it drew in this step, at the step's precision."""
        with globals_preserved(device := device_of(self.model)), at_step(self.step):
            seed_globals(self._seed, device)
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
    trainer = trainer_of(run)
    with replaying(trainer, join_processes(pick_device(trainer.device))) as replay:
        step = replay.check_step(step)
        replay.seek(step - 1)
        share, program = replay.batch(), replay.program
        batch, taken = cloned(share.data), replay.peek()
        loss, norm, reads_step = taken.metrics["loss"], taken.gradient_norm, clock.was_read
        model = program.state.model
        model.zero_grad()
        if model is trainer.model:
            model = copy.deepcopy(model)
    stamp(model, step, reads_it=reads_step)
    entry = replay.journal[step - 1]
    return Moment(
        step=step,
        model=model,
        batch=batch,
        examples=None if share.examples is None else share.examples.tolist(),
        sources=sources_of(trainer, share.examples),
        loss=loss,
        gradient_norm=norm,
        exact=replay.fidelity.exact,
        notes=replay.notes(),
        _seed=step_seed(program.engine.seed, step - 1),
        _precision=program.engine.settings.backward.precision,
        _was_skipped=bool(entry["step"] and not entry["applied"]),
    )
