"""The training loop."""

import time
import warnings
from collections.abc import Generator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass

from glassrun._core.batch import Batch
from glassrun._core.losses import usual_mistakes_named
from glassrun._runs.run import Run
from glassrun._runs.store import Store
from glassrun._torch.devices import pick_device
from glassrun._torch.distributed.processes import join_processes
from glassrun._torch.distributed.stalls import StallWatch
from glassrun._training import nonfinite
from glassrun._training.checkpointer import Keeper, claim
from glassrun._training.engine import StepNotFiniteError
from glassrun._training.findings import IdleWeights, check_before_training
from glassrun._training.hooks import Timer
from glassrun._training.options import Options
from glassrun._training.program import assemble
from glassrun._training.progress import Progress
from glassrun._training.reporting import Reporter
from glassrun._training.step import Step
from glassrun._training.stopping import ENDINGS
from glassrun._training.takeover import on_start
from glassrun._util.errors import GlassrunError, log, warn
from glassrun._util.signals import StopSignals
from glassrun.summary._step import current_step


@dataclass(eq=False)
class Trainer(Options):
    """Trains `model` on `loss(model, batch)`. Running it again resumes, bit for bit.

        train = InputReader(data, batch_size=64)
        run = Trainer(net, loss, train, run_dir="runs/a", steps=500).run()

    `model` is a module, or a function that builds one. docs/training.md describes each option.
    """

    def run(self) -> Run:
        """Train to the end, from the newest checkpoint if there is one."""
        for _ in self.iterate():
            pass
        return Run(self.run_dir)

    def iterate(self) -> Generator[Step]:
        """Train, yielding each step after its hooks. Leaving the loop early saves the last one."""
        if take_over := on_start.get():
            take_over(self)
        if self.check:
            check_before_training(self)
        with ExitStack() as cleanup:
            signals = cleanup.enter_context(StopSignals())
            keeper = self._open(cleanup, signals)
            if keeper.finished:
                keeper.finish()
                return
            program, saving = keeper.program, Timer(self.save_every)
            state, stopping = program.state, program.stopping
            progress = cleanup.enter_context(Progress(state.number, stopping))
            cleanup.callback((idle := IdleWeights(state)).report)
            with keeper.saving_after_trouble():
                step, left = keeper.unfinished_step() or _next_step(keeper), 0
                while True:
                    idle.look()
                    if step and not keeper.is_yielded:
                        program.hooks.run_owed(step)
                        keeper.store.confirm_restart()
                        progress.show(step)
                        keeper.is_yielded = True
                        try:
                            yield step
                        except GeneratorExit:
                            left = 1
                        program.scene.mode.settle()
                    is_best = stopping.state.best_step == state.number
                    wishes = stopping.ending(state.number), is_best or saving.due(state.number)
                    ending, save, signal, anyone_left = keeper.processes.any(
                        (*wishes, signals.received, left)
                    )
                    if ending or signal or anyone_left:
                        break
                    if save:
                        keeper.save()
                        saving.restart()
                    step = _next_step(keeper)
                if ending := 0 if anyone_left else ending:
                    _end(keeper, progress)
            keeper.save(ending)
            keeper.finish()
            keeper.reporter.has_ended = bool(ending)
            # A signal during the last hooks or the save must still reach the caller.
            if keeper.processes.any([signals.received])[0] and not left:
                raise keeper.interrupted()
            if ending:
                log.info(f"Finished at step {state.number}: {ENDINGS[ending]}.")

    def _open(self, cleanup: ExitStack, signals: StopSignals) -> Keeper:
        """Claim the run, build the program, and put it back as the run left it."""
        with warnings.catch_warnings():  # Python forgets what it has shown, so a rerun warns too.
            device = pick_device(self.device)
        processes = join_processes(device)
        if processes.rank:
            cleanup.callback(log.setLevel, log.level)
            log.setLevel("WARNING")
        watch = cleanup.enter_context(StallWatch(processes))
        cleanup.callback(current_step.set, current_step.get())
        store = Store(self.run_dir, training=True)
        cleanup.callback(store.release)
        checkpoint = claim(self, store, processes)
        reporter = Reporter(
            store, checkpoint.state["step"] if checkpoint else 0, processes.rank == 0
        )
        cleanup.push(reporter.close)
        program = assemble(
            self,
            cleanup,
            processes=processes,
            device=device,
            outlet=reporter,
            checkpoint=checkpoint,
        )
        keeper = Keeper(self, program, store, checkpoint, reporter, cleanup)
        watch.progress = lambda: (program.state.number, len(program.hooks.owed))
        watch.is_saving = lambda: (
            keeper.saver.is_busy() or (keeper.is_finishing and bool(store.mirror))
        )

        def is_interrupted() -> bool:
            watch.beat()
            return bool(signals.received)

        program.scene.is_interrupted = is_interrupted
        return keeper


def _next_step(keeper: Keeper) -> Step | None:
    """Take a step and log it, unless the data has run out."""
    program, reporter, state = keeper.program, keeper.reporter, keeper.state
    number, skipped, started = state.number + 1, state.skipped, time.perf_counter()
    keeper.store.check_claim()
    share = program.feed.batch(number)
    reporter.waited += time.perf_counter() - started
    if share is None:
        if not state.number:
            raise GlassrunError("The data yields no batches.")
        program.stopping.state.ran_out = True
        return None
    current_step.set(number)
    try:
        if number == reporter.resumed_step + 1:
            step = _first_step(keeper, share)
        else:
            keeper.note(step := program.step(share))
    except StepNotFiniteError:
        keeper.store.confirm_restart()  # The error points to the new run's files.
        folder = keeper.store.path / "nonfinite"
        raise nonfinite.explain(program.engine, share, program.feed.source, folder) from None
    if state.skipped > skipped and state.skipped.bit_count() == 1 and reporter.writes:
        warn(f"Step {number} is not finite. Skipped so far: {state.skipped}.")
    reporter.examples += share.total_rows
    if number % keeper.options.log_every == 0:
        _log(keeper, step)
    return step


def _first_step(keeper: Keeper, share: Batch) -> Step:
    """Some checks, and the graph, are worth the time of a sitting's first step and of no other."""
    engine = keeper.program.engine
    draws = not (engine.state.number or engine.forward.sharded)
    with (
        usual_mistakes_named(),
        keeper.reporter.graph_of_next_step(engine, share) if draws else nullcontext(),
    ):
        keeper.note(step := keeper.program.step(share))
    keeper.prepare_saving()
    return step


def _log(keeper: Keeper, step: Step) -> None:
    after = max(0, step.number - keeper.options.log_every)
    keeper.reporter.log(step, keeper.program.feed.figures(after, step.number))


def _end(keeper: Keeper, progress: Progress) -> None:
    """Show the last step to the curves and the hooks that have not seen it."""
    if step := keeper.step:
        if keeper.reporter.last_logged != step.number:
            _log(keeper, step)
        progress.show(step, last=True)
        keeper.is_saved = False
        keeper.program.hooks.run_at_end(step)
