"""The training loop."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import nn

from glassrun._distributed.parallel import Parallel
from glassrun._evaluation.losses import Loss, check_loss
from glassrun._input.feeds import check_batches
from glassrun._runs.directory import Monitor
from glassrun._runs.run import Run
from glassrun._torch.devices import Precision
from glassrun._training.hooks import Hook, Period, Periodic, Step, Timer, check_hooks
from glassrun._training.progress import Progress
from glassrun._training.session import Session
from glassrun._training.stopping import DATA_RAN_OUT, ENDINGS
from glassrun._util.errors import GlassrunError, log
from glassrun._util.files import StrPath
from glassrun._util.settings import check_fields, plain_fields
from glassrun._util.signals import Interrupted, StopSignals


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters())


@dataclass(eq=False)
class Trainer:
    """Trains `model` on `loss(model, batch)`. Running it again resumes, bit for bit.

        train = InputReader(data, batch_size=64)
        run = Trainer(net, loss, train, run_dir="runs/a", steps=500).run()

    `model` is a module, or a function that builds one. docs/training.md describes each option.
    """

    model: nn.Module | Callable[[], nn.Module]
    loss: Loss
    data: Iterable[Any]
    _: KW_ONLY
    run_dir: StrPath
    seed: int = 0
    hooks: Mapping[str, Hook | Periodic] = field(default_factory=dict)
    hparams: Mapping[str, Any] = field(default_factory=dict)
    # When to stop
    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    seconds: PositiveFloat | None = None
    tolerance: PositiveFloat | None = None
    patience: PositiveInt | None = None
    monitor: str = "loss"
    # The update
    optimizer: Callable[[nn.Module], Any] = _adamw
    schedule: Callable[[int], float] | None = None
    clip_norm: PositiveFloat | None = None
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    nonfinite: Literal["stop", "skip", "ignore"] = "stop"
    # How it is computed
    microbatches: PositiveInt = 1
    precision: Precision = "float32"
    compile: bool = False
    parallel: Parallel = "ddp"
    device: str | torch.device | None = None
    # What is kept
    log_every: PositiveInt = 10
    save_every: Period = timedelta(minutes=5)
    keep: PositiveInt | None = 3
    save_frozen: bool = True
    resume: Literal["auto", "never"] = "auto"
    warm_start: StrPath | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        check_loss(self.loss)
        check_batches(self.data)
        check_hooks(self.hooks)
        if not isinstance(self.hparams, Mapping):
            raise GlassrunError("`hparams` is a dict. For a dataclass, pass dataclasses.asdict.")
        if not callable(self.optimizer) or isinstance(self.optimizer, type):
            raise GlassrunError(
                "`optimizer` is a function of the model, so that the model can be moved and "
                "sharded first: optimizer=lambda model: torch.optim.AdamW(model.parameters())."
            )
        monitored = Monitor.parse(self.monitor, self.hooks).hook
        if self.patience is not None and monitored not in self.hooks:
            raise GlassrunError(
                f"patience needs an evaluation hook named {monitored!r}, and the hooks are "
                f"{list(self.hooks)}. On the command line, --eval-every must not be 0."
            )

    def run(self) -> Run:
        for _ in self.iterate():
            pass
        return Run(self.run_dir)

    def iterate(self) -> Generator[Step]:
        """Train, yielding each step after its hooks. Leaving the loop early saves the last one."""
        with ExitStack() as cleanup:
            signals = cleanup.enter_context(StopSignals())
            session = Session(self, cleanup)
            if session.finished:
                return
            progress = cleanup.enter_context(self._progress(session))
            saving = Timer(self.save_every)
            step, ending, signal = None, 0, 0
            while not (ending or signal):
                if (share := session.next_share()) is None:
                    ending = DATA_RAN_OUT
                    break
                step = session.take_step(share)
                if step.number % self.log_every == 0:
                    session.reporter.log(step, session.updater, session.skipped)
                is_best = session.run_hooks(step)
                progress.show(step)
                try:
                    yield step
                except GeneratorExit:
                    session.save()
                    session.saver.finish()
                    raise
                wants = session.stopping.ending(step, session.seconds), signals.received
                ending, signal, save = session.processes.any((*wants, saving.due(step.number)))
                if (save or is_best) and not (ending or signal):
                    session.save()
                    saving.restart()

            if step is None:
                raise GlassrunError("The data yields no batches.")
            if ending:
                if session.reporter.last_logged != step.number:
                    session.reporter.log(step, session.updater, session.skipped)
                progress.show(step, last=True)
                session.run_hooks(step, last=True)
            session.save(ending)
            session.saver.finish()
            # One that came during the last evaluation or save must still reach the caller.
            if signal or session.processes.any([signals.received])[0]:
                log.info(f"Stopped by a signal. Step {step.number} is saved: run again to go on.")
                raise Interrupted
            log.info(f"Finished at step {step.number}: {ENDINGS[ending]}.")

    def _progress(self, session: Session) -> Progress:
        left = None if self.seconds is None else self.seconds - session.seconds
        return Progress(session.number, session.stopping.steps, left)

    # A run of a registered model extends the rest.

    def _config(self, session: Session) -> dict[str, Any]:
        return {
            "hparams": self.hparams,
            "data": session.feed.settings(),
            "optimizers": [type(one).__name__ for one in session.updater.optimizers.all],
            "trainer": {**plain_fields(self), "hooks": list(self.hooks)},
        }

    def _dashboard_row(self, session: Session) -> Mapping[str, Any]:
        return self.hparams or {
            "optimizer": "+".join(session.config["optimizers"]),
            "learning_rate": session.updater.optimizers.initial[0].get("lr"),
            "batch_size": session.config["data"].get("batch_size"),
            "seed": self.seed,
        }

    def _initialize(self, model: nn.Module) -> None:
        pass

    def _write_assets(self, folder: Path) -> None:
        pass
