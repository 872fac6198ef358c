"""The training loop."""

import time
from collections.abc import Generator
from contextlib import closing, nullcontext
from typing import Any

from glassrun._core.batch import Batch
from glassrun._core.journal import hook_bits
from glassrun._core.journal_writer import JournalWriter
from glassrun._core.losses import usual_mistakes_named
from glassrun._training import nonfinite
from glassrun._training.checkpointer import Checkpointer
from glassrun._training.engine import StepNotFiniteError
from glassrun._training.hooks import Timer
from glassrun._training.idle_weights import IdleWeights
from glassrun._training.program import TrainingProgram
from glassrun._training.reporting import Reporter
from glassrun._training.step import Step
from glassrun._training.stopping import ENDINGS
from glassrun._util.errors import GlassrunError, log, warn
from glassrun._util.progress import Progress
from glassrun._util.signals import StopSignals


class Loop:
    def __init__(
        self,
        program: TrainingProgram,
        checkpointer: Checkpointer,
        reporter: Reporter,
        journal: JournalWriter,
    ) -> None:
        self._program, self._checkpointer = program, checkpointer
        self._reporter, self._journal = reporter, journal
        self._hook_bits = hook_bits(list(program.hooks.hooks))

    def steps(self, signals: StopSignals, pauses: bool) -> Generator[Step]:
        """Each step after its hooks. With `pauses`, Ctrl-C between them is the caller's own."""
        program, checkpointer = self._program, self._checkpointer
        stopping, saving, left = program.stopping, Timer(program.options.save_every), 0
        seconds = stopping.seconds and stopping.seconds - stopping.elapsed
        with (
            Progress(program.number, stopping.steps, seconds) as progress,
            closing(IdleWeights(program.train_state)) as idle,
        ):
            with checkpointer.saving_after_trouble():
                program.recall_last_step(always=bool(stopping.ending(program.number)))
                if program.last_step is None:
                    self.take_step()
                while True:
                    idle.look()
                    if step := program.between_steps():
                        self._reporter.store.confirm_restart()
                        self._show(progress)
                        try:
                            signals.is_paused = pauses
                            yield step
                        except GeneratorExit:
                            left = 1
                        signals.is_paused = False
                        program.context.mode.settle()
                    number = program.number
                    wants_save = stopping.state.best_step == number or saving.due(number)
                    ending, save, signal, anyone_left = program.processes.any(
                        (stopping.ending(number), wants_save, signals.received, left)
                    )
                    if ending or signal or anyone_left:
                        break
                    if save:
                        checkpointer.save()
                        saving.restart()
                    self.take_step()
                if ending := 0 if anyone_left else ending:
                    self._end(progress)
            finished = {"because": ENDINGS[ending], "limits": limits_of(program)}
            checkpointer.save(finished if ending else None)
            checkpointer.finish()
            if ending:
                self._reporter.note_end()
            # A signal during the last hooks or the save must still reach the caller.
            if program.processes.any([signals.received])[0] and not left:
                raise checkpointer.interrupted()
            if ending:
                log.info(f"Finished at step {program.number}: {ENDINGS[ending]}.")

    def take_step(self) -> None:
        """Take the next step and write down its figures, unless the data has run out."""
        program, reporter, state = self._program, self._reporter, self._program.train_state
        number, skipped, started = state.number + 1, state.skipped, time.perf_counter()
        reporter.store.check_claim()
        if (batch := program.batch(number)) is None:
            if not state.number:
                raise GlassrunError("The data yields no batches.")
            program.stopping.state.ran_out = True
            return
        reporter.note_batch(batch.total_rows, time.perf_counter() - started)
        try:
            if number == reporter.resumed_step + 1:
                self._first_step(batch)
            else:
                self._step(batch)
        except StepNotFiniteError:
            reporter.store.confirm_restart()  # The error points to the new run's files.
            folder = reporter.run_dir / "nonfinite"
            raise nonfinite.explain(program.engine, batch, program.options.data, folder) from None
        if state.skipped > skipped and state.skipped.bit_count() == 1 and reporter.writes:
            warn(f"Step {number} is not finite. Skipped so far: {state.skipped}.")
        if number % program.options.log_every == 0:
            self._log()

    def _step(self, batch: Batch) -> None:
        program, state = self._program, self._program.train_state
        result = program.step(batch)
        if self._reporter.writes:
            pending = program.hooks.pending
            due = sum(self._hook_bits.get(name, 0) for name in pending) if pending else 0
            self._journal.add(state.number, result, state.optimizers.factor(state.number), due)

    def _first_step(self, batch: Batch) -> None:
        """Some checks, and the graph, are worth the time of an attempt's first step alone."""
        engine = self._program.engine
        draws = not (engine.state.number or engine.forward.sharded)
        with (
            usual_mistakes_named(),
            self._reporter.graph_of_next_step(engine, batch) if draws else nullcontext(),
        ):
            self._step(batch)
        self._checkpointer.prepare()

    def _log(self) -> None:
        program, number = self._program, self._program.number
        assert program.last_result
        of_the_data = program.feed.figures(max(0, number - program.options.log_every), number)
        self._reporter.log(program.engine, program.last_result, of_the_data)

    def _show(self, progress: Progress, last: bool = False) -> None:
        assert self._program.last_result
        progress.show(self._program.number, self._program.last_result.loss, last=last)

    def _end(self, progress: Progress) -> None:
        """Show the last step to the curves and the hooks that have not seen it."""
        if step := self._program.last_step:
            if self._reporter.last_logged != step.number:
                self._log()
            self._show(progress, last=True)
            self._program.hooks.run_at_end(step)


def limits_of(program: TrainingProgram) -> dict[str, Any]:
    """A run that ended early stays finished for as long as these stay the same."""
    return {**program.stopping.limits(), "hooks": sorted(program.options.hooks)}
