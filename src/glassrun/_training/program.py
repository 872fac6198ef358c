"""Builds the state, engine, feed and hooks from a Trainer's options, and writes nothing."""

import functools
import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from glassrun._core.attributes import Attributes
from glassrun._core.batch import Batch
from glassrun._core.snapshot import Stateful
from glassrun._data.readers.feeds import Feed, feed_for
from glassrun._runs.building import Origin, Rebuildable, construct, fill
from glassrun._runs.checkpoints import Checkpoint
from glassrun._runs.run import checkpoint_of
from glassrun._runs.store import Monitor
from glassrun._torch import private
from glassrun._torch.clock import at_step, clock, stamp, steps_trained
from glassrun._torch.devices import resolve_precision
from glassrun._torch.distributed.blocks import activations_recomputed
from glassrun._torch.distributed.gradient_sums import DDPGradientSums, GradientSums
from glassrun._torch.distributed.parallel import Forward
from glassrun._torch.distributed.processes import Processes
from glassrun._torch.kernels import kernels_chosen, recurrent_layers_outside_autocast
from glassrun._torch.modules import named_weights
from glassrun._training import structure
from glassrun._training.engine import Engine
from glassrun._training.gradients import Backward
from glassrun._training.hooks import Hooks
from glassrun._training.modes import WholeModelMode, enter_training
from glassrun._training.moving_average import MovingAverage
from glassrun._training.optimizers import Optimizers
from glassrun._training.options import Options
from glassrun._training.schedulers import Schedulers
from glassrun._training.schedules import Schedule
from glassrun._training.state import LossScale, State
from glassrun._training.step import Outlet, Scene, Step
from glassrun._training.stopping import Stopping
from glassrun._training.update import Settings, plain_rule
from glassrun._util.errors import GlassrunError, log
from glassrun._util.order import derive_seed


@dataclass(kw_only=True)
class Program:
    """All that it takes to go from step to step, with or without a run directory."""

    state: State
    engine: Engine
    feed: Feed
    hooks: Hooks
    stopping: Stopping
    scene: Scene
    rebuildable: Rebuildable
    structure: dict[str, Any]  # The model as it was built

    def step(self, share: Batch) -> Step:
        """Take the next step. Its hooks are then owed."""
        outcome = self.engine.step(share)
        self.stopping.note_loss(self.state.number, outcome.metrics["loss"])
        if self.hooks.hooks:
            self.hooks.note_due(self.state.number)
        return Step(self.scene, share, outcome)


def assemble(
    options: Options,
    cleanup: ExitStack,
    *,
    processes: Processes,
    device: torch.device,
    outlet: Outlet,
    checkpoint: Checkpoint | None = None,
) -> Program:
    """With a `checkpoint`, the model has its weights. `restoring.restore` puts back the rest."""
    cleanup.enter_context(at_step(checkpoint.state["step"] if checkpoint else 0))
    clock.was_read = bool(checkpoint and checkpoint.state.get("reads_step"))
    cleanup.enter_context(
        kernels_chosen(
            device, deterministic=options.deterministic, cudnn_benchmark=options.cudnn_benchmark
        )
    )
    feed = feed_for(options.data, options.seed, processes, device)
    cleanup.callback(feed.close)
    stopping = Stopping(
        steps=_total_steps(options, feed),
        seconds=options.seconds,
        tolerance=options.tolerance,
        patience=options.patience,
        monitor=Monitor.parse(options.monitor, options.hooks),
    )
    model = construct(options.model, options.seed)
    if options.resume == "restart" and not checkpoint and (trained := steps_trained(model)):
        log.warning(
            f"The model is a module with the weights of step {trained}, and the new run starts "
            "from those. For fresh ones, build it again, or give the function that builds it."
        )
    stamp(model, None)
    as_built = structure.describe(model, options.loss)
    forward = Forward(model, processes, options.parallel, options.compile)
    origin = Origin(
        seed=options.seed,
        checkpoint=checkpoint,
        initialize=options._initialize,
        warm_start=None if (warm := options.warm_start) is None else lambda: checkpoint_of(warm),
    )
    rebuildable = fill(model, origin, device, forward)
    if options.recompute:
        cleanup.enter_context(activations_recomputed(model))
    if device.type != "cpu" and resolve_precision(options.precision, device) == "bfloat16":
        cleanup.enter_context(recurrent_layers_outside_autocast(model))
    state = _state(options, forward, device, stopping)
    cleanup.callback(lambda: stamp(model, state.number))

    def on_results(name: str, results: Mapping[str, Any], is_extra: bool) -> None:
        if name == stopping.monitor.hook:
            stopping.note_results(state.number, results)
            outlet.record_monitored(name, state.number, results)
            if not is_extra:  # A run that is then given more steps must not depend on it.
                state.schedulers.after_evaluation(results[stopping.monitor.metric])

    hooks = Hooks(options.hooks, processes, options.seed, on_results)
    cleanup.callback(hooks.close)
    state.parts |= {"hooks": hooks, "stopping": stopping}
    engine, mode = _engine(options, state, forward, device), WholeModelMode(model)
    cleanup.enter_context(mode.watched())
    scene = Scene(
        engine=engine, mode=mode, stopping=stopping, results=lambda: hooks.results, outlet=outlet
    )
    return Program(
        state=state,
        engine=engine,
        feed=feed,
        hooks=hooks,
        stopping=stopping,
        scene=scene,
        rebuildable=rebuildable,
        structure=as_built,
    )


def _total_steps(options: Options, feed: Feed) -> int | None:
    if options.epochs is None:
        return options.steps
    if feed.steps_per_epoch is None:
        raise GlassrunError("`epochs` needs data that has a length. Give `steps` instead.")
    by_epochs = max(1, math.ceil(round(options.epochs * feed.steps_per_epoch, 6)))
    return min(by_epochs, options.steps or by_epochs)


def _state(options: Options, forward: Forward, device: torch.device, stopping: Stopping) -> State:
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
    return State(
        model=model,
        optimizers=optimizers,
        schedulers=schedulers,
        average=None if options.ema is None else MovingAverage(model, options.ema),
        scale=scale,
        parts={
            "attributes": Attributes(model, device, modes_unknown),
            **{f"{k} attributes": Attributes(one, device, False) for k, one in modules.items()},
            "schedulers": schedulers,
            **({"loss_scale": scale} if scale else {}),
            **{name: Stateful(one) for name, one in users.items() if hasattr(one, "state_dict")},
        },
    )


def _engine(options: Options, state: State, forward: Forward, device: torch.device) -> Engine:
    custom = options.update is not None or bool(state.optimizers.need_closures)
    sums = (GradientSums if custom else DDPGradientSums)(forward.processes)
    backward = Backward(
        forward=forward,
        device=device,
        precision=resolve_precision(options.precision, device),
        microbatches=options.microbatches,
        sums=sums if forward.processes.size > 1 and not forward.sharded else None,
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
        rule=options.update or plain_rule,
        settings=settings,
        skip_nonfinite=options.nonfinite != "stop",
        # All processes draw the same input, and each its own dropout.
        seed=derive_seed("step", options.seed, forward.processes.rank),
    )
