"""A Trainer as the tools see it when they experiment: outside any run, and given back unchanged."""

import copy
import functools
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from glassrun._core.program import Setup
from glassrun._core.snapshot import Snapshot
from glassrun._runs.building import construct
from glassrun._runs.monitor import Monitor
from glassrun._torch.clock import stamp_restorer
from glassrun._torch.devices import resolve_precision
from glassrun._torch.distributed.processes import ALONE
from glassrun._torch.modules import is_on_meta
from glassrun._training.evaluation.evaluator import Evaluator
from glassrun._training.hooks import unwrapped
from glassrun._training.moving_average import share_in_average
from glassrun._training.options import Options, assembly_of
from glassrun._training.program import TrainingProgram
from glassrun._training.step import Silent


class TrialProgram(TrainingProgram):
    """It is not compiled, runs no hooks, and skips a step that is not finite."""

    def __init__(self, options: Options, device: torch.device) -> None:
        super().__init__(copy.copy(options), ALONE, device, Silent())
        self._given, self.setup = options, setup_of(options, device)
        self._live: dict[str, Any] = {}

    def objects(self) -> dict[str, Any]:
        return users_objects(self._given) | self._live

    @contextmanager
    def opened(self, original: Snapshot) -> Iterator[None]:
        options = self.options
        if "data" in original.iterators():
            self._given.data, options.data = itertools.tee(options.data)
        options.hooks = dict.fromkeys(options.hooks, lambda step: None)
        options.compile, options.recompute, options.nonfinite = False, False, "skip"
        options.model = model = construct(options.model, options.seed)
        # Weights that have yet to be made cannot be unmade, so such a model is copied.
        is_unmade = is_on_meta(model) or any(map(nn.parameter.is_lazy, model.parameters()))
        if is_unmade and id(model) in original.paths:
            options.model = copy.deepcopy(model)
        original.add_callback(stamp_restorer(model))
        with ExitStack() as cleanup:
            self.build(cleanup)
            state = self.train_state
            self._live = {
                "model": self.model,
                "state": [vars(state), self.optimizers, state.schedulers.all, state.scale],
            }
            self.setup = replace(
                self.setup,
                data=options.data,
                steps=self.stopping.steps,
                warmup=getattr(state.optimizers.schedule, "warmup", 0),
                planned_rates=self._planned_rates
                if options.schedule or options.scheduler
                else None,
            )
            yield

    def _planned_rates(self, count: int) -> list[float]:
        state, rates = self.train_state, []
        for number in range(1, count + 1):
            rates.append(max(map(float, state.optimizers.rates(number))))
            state.schedulers.after_step(applied=True)
        return rates


def users_objects(options: Options) -> dict[str, Any]:
    names = ("model", "loss", "update", "optimizer", "schedule", "scheduler", "data")
    return {name: getattr(options, name) for name in names}


def setup_of(options: Options, device: torch.device) -> Setup:
    hooks = {name: unwrapped(one) for name, one in options.hooks.items()}
    evaluators = {name: hook for name, hook in hooks.items() if isinstance(hook, Evaluator)}
    monitored = Monitor.parse(options.monitor, options.hooks).hook
    evaluator = evaluators.get(monitored, next(iter(evaluators.values()), None))
    return Setup(
        seed=options.seed,
        precision=resolve_precision(options.precision, device),
        microbatches=1 if options.microbatches == "auto" else options.microbatches,
        compiled=options.compile,
        clips=options.clip_norm is not None,
        custom_update=options.update is not None,
        share_in_average=functools.partial(share_in_average, options.ema) if options.ema else None,
        data=options.data,
        held_out=evaluator.data if evaluator else None,
        held_out_batches=evaluator.max_batches if evaluator else None,
        **assembly_of(options).about_examples(),
    )
