"""Cuts a script's data short, so that it soon reaches an epoch's end, and says when to stop it.

A loader keeps its `len`, so schedules are built as for the whole run. A pass for training ends
only where an accumulation does.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from glassrun._recording.loaders import Fetch, Pass
from glassrun._recording.source import frameworks_trainer
from glassrun._recording.watcher import Listener, Step
from glassrun._torch.private import loops
from glassrun._util.patching import Patches

# A pass is cut after so many updates or batches, unless it has taken less than these seconds.
_UPDATES, _UPDATES_IF_SLOW, _BATCHES, _BATCHES_WITHOUT_UPDATE = 6, 3, 4, 260
_QUICK_PASS, _SLOW_PASS = 0.5, 6.0
# The script is stopped after so many epochs or updates, but not before the first of these times,
# nor before the second unless it has trained on after two evaluations.
_EPOCHS, _UPDATES_WITHOUT_EPOCHS = 3, 300
_SOONEST, _WITHOUT_EVALUATION, _LATEST = 4.0, 12.0, 30.0


@dataclass
class _Progress:
    began: float
    updates: int = 0
    accumulation: int = 1
    is_scored: bool = False


class Shortcut(Listener):
    """Calls `stop` in the script's thread once enough has been seen."""

    def __init__(self, patches: Patches, stop: Callable[[], None]) -> None:
        self.epochs = self.updates = 0
        self.was_cut = False
        self._stop = stop
        self._passes: dict[Pass, _Progress] = {}
        self._latest: Pass | None = None
        self._trained: list[Pass] = []
        self._began: float | None = None  # With the first backward pass
        self._updates_in_epoch = self._backwards = 0
        self._evaluated_at: list[int] = []  # The updates before each of the first evaluations
        self._has_optimizer = False
        patches.wrap(Optimizer, "__init__", self._build_optimizer)
        loops.set_global_forward_hook(__name__, self._on_any_module)
        patches.callback(loops.set_global_forward_hook, __name__, None)

    @property
    def epochs_begun(self) -> int:
        return self.epochs + bool(self._trained)

    @property
    def _quick_pass(self) -> float:
        """Later epochs are hurried, since some scripts evaluate only at their end."""
        return 0 if self.was_cut and self.epochs >= _EPOCHS else _QUICK_PASS

    def _build_optimizer(self, original: Any, *arguments: Any, **options: Any) -> None:
        original(*arguments, **options)
        self._has_optimizer = True

    def _on_any_module(self, module: nn.Module, *_: Any) -> None:
        """An evaluation or a rollout with no loader gives no other sign of life."""
        is_new = len(self._evaluated_at) < 2 and self.updates not in (0, *self._evaluated_at)
        if is_new and not (module.training and torch.is_grad_enabled()):
            self._evaluated_at.append(self.updates)
        is_late = self._began is not None and time.monotonic() - self._began > _LATEST
        if is_late and self.updates and not (torch.is_grad_enabled() or _are_several()):
            self._stop()

    def pass_began(self, run: Pass) -> None:
        self._passes = dict(list(self._passes.items())[-15:]) | {run: _Progress(time.monotonic())}

    def pass_ended(self, run: Pass) -> None:
        self.was_cut |= run.limit is not None

    def forward(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        # Before there is an optimizer, a pass may be making the features that training needs.
        if self._latest in self._passes and self._has_optimizer:
            self._passes[self._latest].is_scored = True

    def fetched(self, fetch: Fetch) -> None:
        run = self._latest = fetch.run
        if (progress := self._passes.get(run)) is None or run.limit is not None:
            return
        if run.position == 1:  # Workers take a while to start.
            progress.began = time.monotonic()
        if run.trains:
            is_due = not progress.updates and run.position >= _BATCHES_WITHOUT_UPDATE
        else:
            is_due = progress.is_scored and run.position >= _BATCHES
        if is_due and _since(progress.began) > self._quick_pass:
            run.limit = run.position

    def backward(self, loss: Tensor) -> None:
        self._backwards += 1
        # A loop may leave a pass without asking for its end, so the next one is the sign.
        if (run := self._latest) and run.trains and run not in self._trained:
            if any(one.loader is run.loader or one.has_ended for one in self._trained):
                self.epochs, self._updates_in_epoch = self.epochs + 1, 0
            self._trained = [*self._trained[-3:], run]
        self._began = self._began or time.monotonic()
        if not self.updates and self._backwards > _UPDATES and not _are_several():
            is_enough = self.epochs >= _EPOCHS or self._backwards > 3 * _BATCHES_WITHOUT_UPDATE
            if _since(self._began) > (_SOONEST if is_enough else 4 * _LATEST):
                self._stop()

    def after_update(self, optimizer: Optimizer, step: Step) -> None:
        if step.updates > 1:
            return
        self.updates, self._updates_in_epoch = self.updates + 1, self._updates_in_epoch + 1
        self._began = self._began or time.monotonic()
        for run in {fetch.run for fetch in step.fetches}:
            if (progress := self._passes.get(run)) and run.limit is None and not run.has_ended:
                self._cut_if_due(run, progress, [f for f in step.fetches if f.run is run])
        taken = _since(self._began)
        is_enough = self.epochs >= _EPOCHS and self._updates_in_epoch >= _UPDATES_IF_SLOW
        is_enough |= self.updates >= _UPDATES_WITHOUT_EPOCHS
        is_late = taken > _LATEST and self.updates >= _UPDATES and not _are_several()
        evaluations = sum(self.updates - one >= _UPDATES_IF_SLOW for one in self._evaluated_at)
        soonest = _SOONEST if evaluations > 1 else _WITHOUT_EVALUATION
        if (is_enough and taken > soonest) or is_late:
            self._stop()

    def _cut_if_due(self, run: Pass, progress: _Progress, fetches: list[Fetch]) -> None:
        progress.updates += 1
        progress.accumulation = max(progress.accumulation, len(fetches))
        taken = _since(progress.began)
        needed = _UPDATES_IF_SLOW if _SLOW_PASS < taken < math.inf else _UPDATES
        if progress.updates + 1 < needed or taken < self._quick_pass:
            return
        # One more update, since some loops have fetched its first batch already.
        limit = max(fetches[-1].position + 1 + progress.accumulation, run.position)
        if trainer := frameworks_trainer("lightning"):
            # It validates, and steps an epoch's schedulers, only when its own count is full.
            if limit < trainer.num_training_batches:
                trainer.fit_loop.max_batches, self.was_cut = limit, True
                trainer.val_check_batch = min(trainer.val_check_batch or limit, limit)
        elif trainer := frameworks_trainer("transformers"):
            trainer.control.should_epoch_stop = True
            trainer.control.should_evaluate = trainer.args.eval_strategy == "steps"
            run.limit, self.was_cut = limit, True
        else:
            run.limit = limit


def _are_several() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _since(moment: float) -> float:
    """Processes must decide alike, so with several only the counts matter."""
    return math.inf if _are_several() else time.monotonic() - moment
