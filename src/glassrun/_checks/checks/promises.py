"""What glassrun promises, and a program can break: steps that repeat, split and compile alike."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from glassrun._checks.lab import Lab
from glassrun._checks.registry import described, finds
from glassrun._checks.report import NotRun
from glassrun._core.losses import read_loss
from glassrun._core.snapshot import Snapshot
from glassrun._torch.clock import clock
from glassrun._torch.devices import autocast
from glassrun._torch.seeding import seed_globals


def _second_step(lab: Lab) -> tuple[float, float]:
    with Snapshot.of_forward_pass(lab.model):
        result = lab.program.step(lab.as_batch(lab.sample.batches[1 % len(lab.sample.batches)]))
    return float(result.loss), float(result.gradient_norm)


def _differ(lab: Lab, old: float, new: float) -> bool:
    return not math.isclose(old, new, rel_tol=1e-6 if lab.device.type == "cpu" else 1e-3)


@finds("unrepeatable-step", level="warning", unless=["unregistered-weights", "high-rate"])
def unrepeatable_step(lab: Lab) -> str | None:
    lab.reset()
    if lab.is_bare:  # Someone's own loop promises no resume, so only what no seed controls counts.
        go_back = lab.reset
    else:
        lab.program.step(lab.as_batch(lab.batch))
        state = lab.program.state()
        state.model = {k: one for k, one in state.model.items() if not lab.start.is_constant(one)}
        go_back = functools.partial(lab.program.restore, state.copy())
    first = _second_step(lab)
    go_back()
    for what, old, new in zip(("losses", "gradient norms"), first, _second_step(lab), strict=True):
        if math.isfinite(old) and _differ(lab, old, new):
            return (
                "A step is not reproducible: repeated from the same saved state and seed, it gave "
                f"{what} of {old:.7g} and {new:.7g}, so a resumed run will differ. The model or "
                "the loss has hidden state or randomness, such as a global counter, the clock or "
                "a generator that is made anew without a seed. Use glassrun.step_number() and a "
                "generator that lasts, or give it a state_dict."
            )
    return None


def _in_parts(lab: Lab, parts: int) -> tuple[float, list[Tensor]]:
    lab.reset(awake=True)
    lab.model.eval()  # Dropout and batch norm differ by nature.
    with torch.backends.cudnn.flags(enabled=False):  # Its RNNs have no backward in evaluation.
        loss = lab.backward(lab.batch, parts)
    return loss, [w.grad.to_dense() for w in lab.weights.values() if w.grad is not None]


@finds("split-batch", unless=["row-leak", "broadcast", "loss-input", "early-reduction"])
def split_batch(lab: Lab) -> str | None:
    if (parts := lab.setup.microbatches * lab.processes) == 1:
        raise NotRun("there are no micro-batches or further processes")
    if lab.evaluated.having("drawn"):
        raise NotRun("the loss draws random numbers")
    whole, old = _in_parts(lab, 1)
    try:
        split, new = _in_parts(lab, parts)
    except (IndexError, RuntimeError, ValueError) as error:
        return (
            f"The loss fails when the batch is split into {parts} micro-batches or processes "
            f"({described(error)}). A batch is split along the first axis of its tensors, so "
            "they must have a row for each example, and the loss must take any number of rows."
        )
    size = sum(float(one.float().square().sum()) for one in old) ** 0.5
    pairs = zip(old, new, strict=True)
    apart = sum(float((a - b).float().square().sum()) for a, b in pairs) ** 0.5 / max(size, 1e-30)
    if apart < (0.1 if lab.has_halves else 0.02):
        return None
    return (
        f"The loss changes when the batch is split into {parts} micro-batches or processes: it is "
        f"{whole:.5g} whole and {split:.5g} in parts, and the gradients differ by {apart:.0%}. For "
        "gradient accumulation it must be a mean over rows, not a sum or a statistic of the whole "
        "batch. For a mean over tokens or weights, return glassrun.Mean(total, count). A loss "
        "that compares rows, as a contrastive one does, needs the whole batch at once."
    )


@finds("compiled-differs", unless=["unrepeatable-step"])
def compiled_differs(lab: Lab) -> str | None:
    if not lab.setup.compiled:
        raise NotRun("the program is not compiled")
    if lab.deadline < math.inf:
        raise NotRun("compiling might not end in the time given")
    if lab.evaluated.having("drawn"):
        raise NotRun("the loss draws random numbers")

    def losses(loss: Any) -> list[float]:
        lab.reset(awake=True)
        lab.model.eval()
        found = []
        for number in (1, 2):
            clock.set(number)
            seed_globals(number, lab.device)
            batch = lab.as_batch(lab.batch)
            with autocast(lab.precision, lab.device):
                metrics = read_loss(loss(batch), batch.rows, only_means=True)[1]
            found.append(float(metrics["loss"].compute()))  # type: ignore[arg-type]
        return found

    eager = losses(lab.program.loss)
    with torch.compiler.set_stance("default"):
        compiled = losses(torch.compile(lambda batch: lab.program.loss(batch)))
    for old, new in zip(eager, compiled, strict=True):
        if not math.isclose(old, new, rel_tol=3e-2 if lab.has_halves else 2e-3, abs_tol=1e-6):
            return (
                f"The compiled program differs from the eager one: the loss of one batch is "
                f"{old:.5g} without torch.compile and {new:.5g} with it. Look for Python state or "
                "a branch that compiling froze, or train without compile."
            )
    return None
