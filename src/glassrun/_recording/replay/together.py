"""A recording of several processes, as one program.

Every process runs the same tool. They are shown the same batches and figures, so they decide
alike, and each takes its own part of a step beside the others.
"""

from collections.abc import Callable
from typing import Any

from glassrun._core.batch import Batch
from glassrun._core.journal import read_journal
from glassrun._core.program import StepResult, Taken
from glassrun._recording.driver import Driver
from glassrun._recording.question import Question
from glassrun._recording.rehearsal.taping import Taper
from glassrun._recording.replay.course import Course
from glassrun._recording.replay.program import RecordedProgram
from glassrun._runs.recorded import folder_of_process, mean_loss
from glassrun._torch.devices import CPU
from glassrun._torch.nested import to_device
from glassrun._torch.private import loops

Gather = Callable[[Any], list[Any]]  # Gives what each process has passed, in their order


class SharedProgram(RecordedProgram):
    def __init__(
        self, driver: Driver, course: Course, taper: Taper, question: Question, gather: Gather
    ) -> None:
        super().__init__(driver, course, taper, question)
        self._gather, self._rank, self._count = gather, question.rank, question.processes
        self.has_company = True

    def batch(self, number: int) -> Batch | None:
        own = super().batch(number)
        assert own
        plain = [
            Batch(to_device(one.data, CPU), one.rows, one.rows, one.examples)
            for one in own.per_process or [own]
        ]
        parts: tuple[Batch, ...] = tuple(part for theirs in self._gather(plain) for part in theirs)
        return parts[0].made_of(parts)

    def step(self, batch: Batch) -> StepResult:
        if parts := batch.per_process:
            # A process that sat out would be waited for, so it repeats another's rows.
            spare, each = max(parts, key=lambda one: one.rows), len(parts) // self._count
            own = parts[self._rank * each :][:each]
            batch = batch._replace(per_process=tuple(one if one.rows else spare for one in own))
        result = super().step(batch)
        self._share_statistics()
        figures = self._gather((float(result.loss), float(result.gradient_norm)))
        loss = float(mean_loss([one[0] for one in figures]))
        return result._replace(loss=loss, gradient_norm=figures[0][1])

    def follow(self, number: int) -> list[Taken] | None:
        if (taken := super().follow(number)) is None:
            return None
        self._share_statistics()
        return self._joined(taken)

    def perform(self, first: int, last: int, debugger: bool) -> list[Taken]:
        return self._joined(super().perform(first, last, debugger and not self._rank))

    def _joined(self, taken: list[Taken]) -> list[Taken]:
        """A process that does not list a step has taken it as its journal says."""
        lists = self._gather({one.number: one for one in taken})
        folders = (folder_of_process(self.run_dir, rank) for rank in range(self._count))
        recorded, joined = [read_journal(one)["loss"] for one in folders], []
        for number in sorted({number for theirs in lists for number in theirs}):
            steps = [theirs[number] for theirs in lists if number in theirs]
            losses = [
                theirs[number].result.loss if number in theirs else journal[number - 1]
                for theirs, journal in zip(lists, recorded, strict=True)
            ]
            result = steps[0].result._replace(loss=float(mean_loss(losses)))
            examples = [example for one in steps for example in one.examples or ()]
            joined.append(steps[0]._replace(result=result, examples=examples or None))
        return joined

    def _share_statistics(self) -> None:
        """Each process has its own until the next forward pass, and the first one's count."""
        norms = (one for one in self.model.modules() if isinstance(one, loops.BatchNorm))
        if buffers := [buffer for one in norms for buffer in one.buffers()]:
            for own, first in zip(buffers, self._gather(to_device(buffers, CPU))[0], strict=True):
                own.copy_(first)
