"""Builds the live state and the engine from a trainer's options."""

import functools
import math
from dataclasses import replace

import torch
from torch import nn

from glassrun._core.attributes import Attributes
from glassrun._core.generators import Generators
from glassrun._core.snapshot import Stateful
from glassrun._runs.monitor import Monitor
from glassrun._torch import private
from glassrun._torch.devices import resolve_precision
from glassrun._torch.distributed.gradient_sums import DDPGradientSums, GradientSums
from glassrun._torch.distributed.parallel import Forward
from glassrun._torch.modules import named_weights
from glassrun._training.engine import Engine
from glassrun._training.gradients import Backward
from glassrun._training.hooks import unwrapped
from glassrun._training.modes import enter_training
from glassrun._training.moving_average import MovingAverage
from glassrun._training.optimizers import Optimizers
from glassrun._training.options import Options
from glassrun._training.schedulers import Schedulers
from glassrun._training.schedules import Schedule
from glassrun._training.state import LossScale, TrainState
from glassrun._training.stopping import Stopping
from glassrun._training.turns import Turns
from glassrun._training.update import Settings
from glassrun._util.errors import GlassrunError
from glassrun._util.order import derive_seed


def build_stopping(options: Options, steps_per_epoch: float | None) -> Stopping:
    steps = options.steps
    if options.epochs is not None:
        if steps_per_epoch is None:
            raise GlassrunError("`epochs` needs data that has a length. Give `steps` instead.")
        by_epochs = max(1, math.ceil(round(options.epochs * steps_per_epoch, 6)))
        steps = min(by_epochs, steps or by_epochs)
    return Stopping(
        steps=steps,
        seconds=options.seconds,
        tolerance=options.tolerance,
        patience=options.patience,
        monitor=Monitor.parse(options.monitor, options.hooks),
    )


def build_state(
    options: Options, forward: Forward, device: torch.device, stopping: Stopping
) -> TrainState:
    model, schedule = forward.model, options.schedule
    users = {"loss": options.loss, "update": options.update}
    modules = {name: one for name, one in users.items() if isinstance(one, nn.Module)}
    for module in modules.values():
        module.to(device)
    if isinstance(schedule, Schedule) and schedule.steps is None:
        schedule = replace(schedule, steps=stopping.steps)
    built = options.optimizer(model)
    optimizers = Optimizers(built, functools.partial(named_weights, model), schedule)
    if forward.sharded and (optimizers.outside or optimizers.need_closures):
        raise GlassrunError(
            "FSDP2 cannot train weights that are not the model's, nor use LBFGS. Make such "
            "weights a part of the model, or use DDP."
        )
    if forward.processes.size > 1:
        private.broadcast(list(optimizers.outside.values()))
    is_evaluated = stopping.monitor.hook in options.hooks
    scheduler = options.scheduler and options.scheduler(built)
    schedulers = Schedulers(scheduler, optimizers, stopping.monitor, is_evaluated)
    optimizers.note_initial()
    modes_unknown = not model.training
    enter_training(model, {id(weight) for weight in optimizers.weights() if weight.requires_grad})
    scale = LossScale() if options.precision == "float16" else None
    hooks = {f"hooks.{name}": unwrapped(one) for name, one in options.hooks.items()}
    generators = Generators({"model": model, **users, "optimizers": optimizers.all, **hooks})
    return TrainState(
        model=model,
        optimizers=optimizers,
        schedulers=schedulers,
        average=None if options.ema is None else MovingAverage(model, options.ema),
        scale=scale,
        generators=generators,
        parts={
            "generators": generators,
            "attributes": Attributes(model, device, modes_unknown),
            **{f"{k} attributes": Attributes(one, device, False) for k, one in modules.items()},
            "schedulers": schedulers,
            **({"loss_scale": scale} if scale else {}),
            **{name: Stateful(one) for name, one in users.items() if hasattr(one, "state_dict")},
        },
    )


def build_engine(
    options: Options, state: TrainState, forward: Forward, device: torch.device, in_turn: int
) -> Engine:
    """`in_turn` is the number of processes whose work this one does."""
    processes = forward.processes
    custom = options.update is not None or bool(state.optimizers.need_closures)
    sums = (GradientSums if custom else DDPGradientSums)(processes)
    # All processes draw the same input, and each its own dropout.
    seeds = [derive_seed("step", options.seed, processes.rank + turn) for turn in range(in_turn)]
    backward = Backward(
        forward=forward,
        device=device,
        precision=resolve_precision(options.precision, device),
        microbatches=options.microbatches,
        sums=sums if processes.size > 1 and not forward.sharded else None,
        turns=Turns(state, seeds, device) if in_turn > 1 else None,
    )
    settings = Settings(
        loss=options.loss,
        backward=backward,
        clip_norm=options.clip_norm,
        check=options.nonfinite != "ignore" or state.scale is not None,
        custom=custom,
    )
    return Engine(
        state=state,
        rule=options.update,
        settings=settings,
        skip_nonfinite=options.nonfinite != "stop",
        seed=seeds[0],
    )
