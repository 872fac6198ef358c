"""`rewind`: the model and the batch of any step."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from glassrun._distributed.processes import join_processes
from glassrun._torch.clock import at_step, clock, stamp
from glassrun._torch.devices import Precision, autocast, device_of, pick_device
from glassrun._torch.nested import cloned
from glassrun._torch.seeding import globals_preserved, seed_globals, step_seed
from glassrun.debug._examples import sources_of
from glassrun.debug._replay.replay import Subject, replaying, trainer_of
from glassrun.debug._shown import Result


@dataclass(kw_only=True, eq=False, repr=False)
class Moment(Result):
    """A step of a run. `model` is as it entered the step, in training mode, and is yours to keep.

    `sources` names each row's source, if the data is a `Mixture`.
    `exact` says whether every replayed step matched the journal, and is None if there was none.
    """

    step: int
    model: nn.Module
    batch: Any
    examples: list[int] | None
    sources: list[str] | None
    loss: float
    gradient_norm: float
    exact: bool | None
    notes: list[str]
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
        more = f" and {len(examples) - 16} more" * (len(examples) > 16)
        counts = [f"{count} from {name}" for name, count in Counter(self.sources).most_common()]
        return [
            f"Step {self.step}: {figures}." + " The replay matches the journal." * bool(self.exact),
            *["The run made no update in this step."] * self._was_skipped,
            *[f"Examples: {', '.join(map(str, examples[:16]))}{more}"] * bool(examples),
            *[f"Sources: {', '.join(counts)}"] * bool(counts),
            *self.notes,
        ]


def rewind(run: Subject, step: int) -> Moment:
    """Replay a run from its nearest checkpoint up to `step`, which counts from 1.

        moment = rewind(trainer, 1234)
        with capture(moment.model, "blocks.*") as seen, moment.seeded():
            loss(moment.model, moment.batch)

    `run` is a Trainer, built as for training, or the Run of a registered model.
    """
    trainer = trainer_of(run)
    with replaying(trainer, join_processes(pick_device(trainer.device))) as replay:
        step = replay.check_step(step)
        replay.seek(step - 1)
        share, program = replay.share(), replay.program
        batch, taken = cloned(share.batch), replay.peek()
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
