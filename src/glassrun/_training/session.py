"""One sitting of a run: builds its parts, and does what the loop asks of them."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from glassrun._distributed.parallel import Forward, local_part
from glassrun._distributed.processes import join_processes
from glassrun._evaluation.losses import usual_mistakes_named
from glassrun._input.feeds import IterableFeed, ReaderFeed
from glassrun._input.reader import InputReader, Share
from glassrun._runs.directory import Monitor, RunDirectory
from glassrun._runs.run import build_model, warm_start
from glassrun._runs.saver import Saver
from glassrun._runs.tensor_files import pack
from glassrun._runs.weights import (
    MovingAverage,
    evaluating,
)
from glassrun._torch.devices import autocast, pick_device, resolve_precision
from glassrun._torch.seeding import seed_globals, step_seed
from glassrun._training import config, nonfinite, saved_state
from glassrun._training.hooks import Hooks, Step
from glassrun._training.optimizers import Optimizers
from glassrun._training.reporting import Reporter
from glassrun._training.schedules import Schedule
from glassrun._training.stopping import Stopping
from glassrun._training.update import Updater
from glassrun._util.errors import GlassrunError, log, warn
from glassrun._util.order import derive_seed
from glassrun.summary import SummaryWriter
from glassrun.summary._step import current_step

if TYPE_CHECKING:
    from glassrun._training.trainer import Trainer


class Session:
    def __init__(self, trainer: "Trainer", cleanup: ExitStack) -> None:
        self.trainer, self.loss = trainer, trainer.loss
        self.device = pick_device(trainer.device)
        self.precision = resolve_precision(trainer.precision, self.device)
        self.processes = join_processes(self.device)
        if self.processes.rank:
            cleanup.callback(log.setLevel, log.level)
            log.setLevel("WARNING")
        data = trainer.data
        is_reader = isinstance(data, InputReader)
        self.feed = ReaderFeed(data, trainer.seed) if is_reader else IterableFeed(data)  # type: ignore[arg-type]
        self.hooks = cleanup.enter_context(closing(Hooks(trainer.hooks, self.processes)))
        self.stopping = Stopping(
            steps=self._total_steps(),
            seconds=trainer.seconds,
            tolerance=trainer.tolerance,
            patience=trainer.patience,
            monitor=Monitor.parse(trainer.monitor, trainer.hooks),
        )
        self.directory = RunDirectory(trainer.run_dir)
        cleanup.callback(self.directory.release)
        self.number = self.saved_number = self.processes.on_first(self._claim)
        self.skipped, self.earlier_seconds, self.finished = 0, 0.0, False
        self._build()
        self.config = config.as_stored(trainer._config(self))
        self.earlier_config = self.directory.read_config() if self.number else {}
        if self.number:
            config.check_resumable(self.directory.path, self.earlier_config, self.config)
            saved_state.restore(self)
        # State that cannot be saved fails now, and not at the first save.
        pack(self.hooks.state_dict())
        self.reporter = Reporter(self.directory.path, self.number, self.processes.rank == 0)
        cleanup.callback(self.reporter.close)
        self.saver = cleanup.enter_context(Saver(self.processes, self.reporter.flush, self._prune))
        self.processes.on_first(self._prepare_directory)
        self._shares = self.feed.shares(self.number, self.processes, self.device)
        cleanup.callback(self._shares.close)
        cleanup.callback(current_step.set, current_step.get())
        self._first_number, self._started = self.number + 1, time.monotonic()

    @property
    def seconds(self) -> float:
        """Time spent training, over all sittings."""
        return self.earlier_seconds + time.monotonic() - self._started

    def next_share(self) -> Share | None:
        if self._input_draws:
            seed_globals(step_seed(self._input_seed, self.number), self.device)
        started = time.perf_counter()
        share = next(self._shares, None)
        self.reporter.waited += time.perf_counter() - started
        return share

    def take_step(self, share: Share) -> Step:
        current_step.set(self.number + 1)
        self._seed_model()
        with self._first_step(share) if self.number + 1 == self._first_number else nullcontext():
            metrics, finite = self.updater.update(share, self.number)
        if not finite:
            self._meet_nonfinite(share)
        elif self.average is not None:
            self.average.update(self.number)
        self.number += 1
        self.reporter.examples += share.total_rows
        return Step(self, self.number, share.batch, metrics)

    def run_hooks(self, step: Step, *, last: bool = False) -> bool:
        """Returns whether the monitored metric has reached a new best."""
        due = self.hooks.due(step.number, last=last) if self.hooks.hooks else None
        if not due:
            return False
        with self.forward.unsharded():
            results = {name: self.hooks.run(name, step) for name in due}
        monitored = self.stopping.monitor.hook
        return self.stopping.is_new_best(monitored, results.get(monitored))

    def save(self, ending: int = 0) -> None:
        if self.number == self.saved_number:
            return
        state, trees = saved_state.collect(self, ending)
        self.saver.save(self.directory.checkpoints.path(self.number), state, trees)
        self.saved_number = self.number

    def writer(self, folder: str) -> SummaryWriter:
        return self.reporter.writer(folder)

    def autocast(self) -> AbstractContextManager[Any]:
        return autocast(self.precision, self.device)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within a hook, put the moving average in place of the weights."""
        self._swap_average()
        try:
            yield
        finally:
            self._swap_average()

    def _swap_average(self) -> None:
        if self.average is not None:
            self.forward.reshard()
            self.average.swap()
            self.forward.unshard()

    def _total_steps(self) -> int | None:
        steps, epochs = self.trainer.steps, self.trainer.epochs
        if epochs is None:
            return steps
        if self.feed.steps_per_epoch is None:
            raise GlassrunError("`epochs` needs data that has a length. Give `steps` instead.")
        by_epochs = max(1, math.ceil(round(epochs * self.feed.steps_per_epoch, 6)))
        return min(by_epochs, steps or by_epochs)

    def _claim(self) -> int:
        if self.trainer.resume == "never" and self.directory.exists():
            raise GlassrunError(
                f"{self.directory.path} already holds a run, and resume is 'never'. "
                "Choose a new run directory."
            )
        self.directory.claim(self.hooks.hooks)
        return self.directory.checkpoints.newest_sound() or 0

    def _build(self) -> None:
        trainer = self.trainer
        self.model = build_model(trainer.model, trainer.seed)
        # Frozen weights that are left out of checkpoints must come from where they first did.
        if self.number == 0 or not trainer.save_frozen:
            trainer._initialize(self.model)
            if trainer.warm_start is not None:
                warm_start(self.model, trainer.warm_start)
        self.model.to(self.device).train()
        self.forward = Forward(
            self.model, self.loss, self.processes, trainer.parallel, trainer.compile
        )
        schedule = trainer.schedule
        if isinstance(schedule, Schedule) and schedule.steps is None:
            schedule = replace(schedule, steps=self.stopping.steps)
        self.updater = Updater(
            forward=self.forward,
            optimizers=Optimizers(trainer.optimizer(self.model), self.model, schedule),
            device=self.device,
            precision=self.precision,
            microbatches=trainer.microbatches,
            clip_norm=trainer.clip_norm,
            check=trainer.nonfinite != "ignore",
        )
        if self.updater.optimizers.outside and self.processes.size > 1:
            raise GlassrunError(
                "The optimizer trains weights that are not the model's, and only the model's "
                "gradients are shared between processes. Make them a part of the model."
            )
        self.frozen_at_first = saved_state.frozen_names(self.model)
        self.average = None if trainer.ema is None else MovingAverage(self.model, trainer.ema)
        # All processes draw the same input, and each its own dropout.
        self._input_seed = derive_seed("input", trainer.seed)
        self._model_seed = derive_seed("step", trainer.seed, self.processes.rank)
        self._input_draws = not isinstance(trainer.data, InputReader) or trainer.data.transform

    def _prepare_directory(self) -> None:
        directory, restarted = self.directory, self.directory.exists()
        result_folders = {*self.hooks.hooks, self.stopping.monitor.hook} if restarted else ()
        directory.clear_after(self.number, result_folders)
        self._prune()
        if self.finished:
            log.info(
                f"The run in {directory.path} had already finished, at step {self.number}. "
                "Nothing changes unless it is given more steps."
            )
            return
        same_row = self.earlier_config.get("hparams") == self.config["hparams"]
        directory.write_config(self.config)
        if self.number:
            log.info(f"Resuming the run in {directory.path} from step {self.number}.")
        else:
            if restarted:
                log.info(f"The run in {directory.path} has no checkpoint yet, so it starts again.")
            self.trainer._write_assets(directory.assets)
        if not same_row:
            self.reporter.log_hparams(self.trainer._dashboard_row(self))

    def _prune(self) -> None:
        self.directory.prune(self.trainer.keep, self.stopping.monitor)

    def _seed_model(self) -> None:
        seed_globals(step_seed(self._model_seed, self.number), self.device)

    @contextmanager
    def _first_step(self, share: Share) -> Iterator[None]:
        """The checks and the graph that are worth one step's time, and not every step's."""
        draws = self.number == 0 and self.processes.rank == 0 and not self.forward.sharded
        # A hook on the model would be compiled in, so a compiled one gets a pass of its own.
        apart = draws and self.trainer.compile
        graph = self.reporter.graph_of(self.model) if draws else nullcontext()
        with usual_mistakes_named():
            if apart:
                with graph, evaluating(self.model), self.autocast():
                    self.forward.eagerly(share.batch)
                self._seed_model()
            with nullcontext() if apart else graph:
                yield
        # The optimizers have made their state by now.
        self.saver.prepare(saved_state.large_trees(self))

    def _meet_nonfinite(self, share: Share) -> None:
        if self.trainer.nonfinite == "skip":
            self.skipped += 1
            if self.skipped & (self.skipped - 1) == 0 and self.processes.rank == 0:
                warn(f"Step {self.number + 1} is not finite. Skipped so far: {self.skipped}.")
            return
        # The step before may itself have overflowed, and any other feed has moved past the batch.
        spoiled = not all(local_part(one).isfinite().all() for one in self.model.parameters())
        if isinstance(self.feed, ReaderFeed) and not self.processes.any([spoiled])[0]:
            self.save()
        source = getattr(self.trainer.data, "source", None)
        folder = self.directory.path / "nonfinite"
        raise nonfinite.explain(
            self.updater, share, self.number + 1, self._seed_model, source, folder
        )
