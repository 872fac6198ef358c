"""Whether a schedule was written in the unit in which the loop steps it: epochs or updates."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim import lr_scheduler as kinds

from glassrun._recording.loaders import Pass
from glassrun._recording.source import epoch_loop, frameworks_trainer, running_loops

_PER_EPOCH = "Step it once an epoch, or give its length in updates."
_PER_UPDATE = "Step it after each update, or give its length in epochs."


@dataclass(frozen=True)
class Plan:
    """How long the script means to train."""

    epochs: int | None
    batches: int | None  # In an epoch
    is_certain: bool


def plan_of(run: Pass | None) -> Plan:
    """From the loops that are running, or else from the framework's own count."""
    loops = running_loops()
    outer = epoch_loop(loops) or (loops[1] if len(loops) > 1 else None)
    batches = loops[0].length if loops and outer is not loops[0] else None
    if run and (loader := run.loader()) is not None:
        try:
            batches = len(loader)
        except TypeError:
            batches = None
    if trainer := frameworks_trainer("lightning"):
        epochs, batches = trainer.max_epochs, trainer.num_training_batches
        if (epochs or 0) > 0 and math.isfinite(batches):
            return Plan(epochs, batches, trainer.max_steps < 0)
        return Plan(None, None, False)
    if trainer := frameworks_trainer("transformers"):
        return Plan(trainer.state.num_train_epochs, batches, trainer.args.max_steps < 0)
    if outer:
        return Plan(outer.length, batches, not outer.may_end_early)
    return Plan(None, batches, False)


def length_of(scheduler: Any) -> int | None:
    """The number of steps that the schedule was written for."""
    if isinstance(scheduler, kinds.SequentialLR):
        state = vars(scheduler)
        last = length_of(state["_schedulers"][-1])
        return last and last + state["_milestones"][-1]
    if isinstance(scheduler, kinds.MultiStepLR):
        return max(scheduler.milestones, default=None)
    if isinstance(scheduler, kinds.LinearLR) and scheduler.end_factor >= scheduler.start_factor:
        return None
    if isinstance(scheduler, kinds.ConstantLR):
        return None
    lengths = (getattr(scheduler, name, None) for name in ("T_max", "total_steps", "total_iters"))
    return next((int(one) for one in lengths if isinstance(one, int | float)), None)


def curve_of(scheduler: Any, may_call: bool) -> Callable[[int], float] | None:
    """The factor of the rate after so many steps. `may_call` the user's function for it."""
    match scheduler:
        case kinds.StepLR(gamma=gamma, step_size=size) if gamma < 1:
            return lambda n: float(gamma ** (n // size))
        case kinds.ExponentialLR(gamma=gamma) if gamma < 1:
            return lambda n: float(gamma**n)
        case kinds.LinearLR(start_factor=start, end_factor=end, total_iters=length):
            return lambda n: float(start + (end - start) * min(1, n / max(1, length)))
        case kinds.PolynomialLR(total_iters=length, power=power):
            return lambda n: float(max(0, 1 - n / max(1, length)) ** power)
        case kinds.LambdaLR(lr_lambdas=[function, *_]) if may_call:
            return lambda n: _called(function, n)
    return None


def _called(function: Callable[[int], float], step: int) -> float:
    try:
        return float(function(step))
    except Exception:  # A table may end where the run does.
        return math.nan


def too_fast(scheduler: Any, plan: Plan, accumulation: int, each: int, may_call: bool) -> str:
    """For one that moves `each` times for an update of `accumulation` batches."""
    per_epoch = (plan.batches or 0) // accumulation * each
    if per_epoch < 3:
        return ""
    epochs, length, curve = plan.epochs, length_of(scheduler), curve_of(scheduler, may_call)
    total, pace = per_epoch * (epochs or 1), f"is stepped {per_epoch} times an epoch"
    if isinstance(scheduler, kinds.ReduceLROnPlateau):
        is_hasty = scheduler.patience < per_epoch and scheduler.patience <= 20
        return f"{pace}, so it takes noise for a plateau. Step it once an epoch." * is_hasty
    if each > 1 and epochs:
        ends = length and length <= 1.2 * total / each
        if ends or (curve and curve(math.ceil(1.2 * total / each)) <= 0 < curve(1)):
            return (
                f"is stepped {each} times for each update, so it is over after 1/{each} of the "
                "run. Step it only when the optimizer steps."
            )
    if length and epochs and epochs > 1:
        is_milestone = isinstance(scheduler, kinds.MultiStepLR) and length <= epochs
        if is_milestone or (abs(length - epochs) <= 1 and length != per_epoch):
            return f"{pace}, but is written for {length} steps of {epochs} epochs. {_PER_EPOCH}"
    if length and plan.is_certain and length < per_epoch / 2:
        return f"{pace}, but is over after {length} steps. {_PER_EPOCH}"
    if curve is None:
        return ""
    peak = max(curve(n) for n in (0, 1, 2, 5, 10, total // 100, total // 10, total // 4))
    left = max(curve(round(share * total)) for share in (0.55, 0.63, 0.8, 0.97)) / (peak or 1)
    # A decay of a hundredth or more at a time is one that people write for epochs.
    size = getattr(scheduler, "step_size", 1)
    is_coarse = getattr(scheduler, "gamma", 1) <= 0.99 and size <= (epochs or 1)
    is_coarse |= isinstance(scheduler, kinds.LambdaLR) and 0 < curve(1) <= 0.99 * curve(0)
    if (plan.is_certain and left < 1e-4) or (is_coarse and left < 0.05):
        return (
            f"{pace}, so for about half of the {total} steps the rate is at most {left:.1g} of "
            f"its peak. {_PER_EPOCH if is_coarse else 'Give its length as that of the whole run.'}"
        )
    return ""


def too_slow(scheduler: Any, plan: Plan, accumulation: int, may_call: bool) -> str:
    """For one that moves once an epoch."""
    epochs, per_epoch = plan.epochs, (plan.batches or 0) / accumulation
    if not epochs or per_epoch < 3:
        return ""
    length, curve = length_of(scheduler), curve_of(scheduler, may_call)
    total, pace = epochs * per_epoch, f"is stepped once in each of {epochs} epochs"
    if isinstance(scheduler, kinds.CyclicLR) and scheduler.total_size > 4 * epochs:
        length = total = int(scheduler.total_size)
    if length and length > 2 * epochs:
        fits = any(abs(length - one) <= epochs for one in (total, total * accumulation))
        if fits or isinstance(scheduler, kinds.OneCycleLR):
            return f"{pace}, but is written for {length} steps. {_PER_UPDATE}"
    if curve and not hasattr(scheduler, "gamma"):
        peak = max(curve(round(total * share)) for share in (0.05, 0.1, 0.2, 0.5, 1))
        if curve(0) < curve(epochs) < 0.5 * peak and curve(max(10, 2 * epochs)) < 0.95 * peak:
            return f"{pace}, so the run ends early in its warm-up. {_PER_UPDATE}"
        if curve(math.ceil(total) + epochs) <= 0.01 * peak < curve(int(0.8 * total)):
            return f"{pace}, but is written for {total:.0f} steps. {_PER_UPDATE}"
    return ""
