"""Whether a step can be taken at all."""

import math

import torch

from glassrun._checks import watchers
from glassrun._checks.batches import features_of
from glassrun._checks.lab import Lab
from glassrun._checks.registry import described, finds, listed
from glassrun._checks.report import NotRun


@finds("failing-step")
def failing_step(lab: Lab) -> str | None:
    try:
        _ = lab.sample
    except Exception as error:
        return f"The data cannot be read: {described(error)}"
    try:
        first = lab.first
    except NotRun:
        raise
    except Exception as error:
        return f"The loss fails on the first batch, with nothing changed: {described(error)}"
    precision = lab.setup.precision
    if lab.has_autocast and not lab.has_halves and (failure := lab.failure_in(precision)):
        return f"The loss works in float32, and fails in {precision}: {described(failure)}"
    if first.has_gradient:
        return None
    return (
        "The loss has no gradient, so no weight can learn: it is detached from the model, or "
        "every weight is frozen. Look for .detach(), .item(), no_grad(), an argmax or a new "
        "torch.tensor(...) between the weights and the loss."
    )


@finds("not-finite", unless=["failing-step", "empty-answers"])
def not_finite(lab: Lab) -> str | None:
    first = lab.first
    for number, batch in enumerate(lab.sample.batches, 1):
        spoiled = {
            name: int((~one.isfinite()).sum())
            for name, one in features_of(batch).items()
            if name in first.end.features and not one.is_sparse and not one.isfinite().all()
        }
        if spoiled:
            seen = lab.observe(batch, training=True, backward=True)
            if all(map(math.isfinite, [seen.loss, *seen.gradients.values()])):
                break  # The program knows about them.
            name, count = next(iter(spoiled.items()))
            return (
                f"{name} holds {count} NaN or infinite values in batch {number}, and the loss or "
                "its gradient is then not finite. Fill in or drop the missing values, and look "
                "for a division by a zero deviation where the data is normalised."
            )
    if not math.isfinite(first.loss):
        seen = lab.observe(lab.batch, training=True, awake=False, watch=[watchers.values])
        nodes = seen.having("value")
        # Masks hold infinities on purpose, so follow the bad values back from the loss.
        bad = {node for node in nodes if not torch.isfinite(node.facts["value"]).all()}
        node = seen.end
        while parents := [parent for parent in node.parents if parent in bad]:
            node = parents[0]
        return (
            f"The first loss is {first.loss}. Values stop being finite at the operation "
            f"{node.op!r} in {node.place}. Look for the log of zero or of a negative number, a "
            "division by zero, an overflow in exp, or a row that is wholly masked or ignored."
        )
    names = [k for k, w in lab.weights.items() if not math.isfinite(first.gradients.get(w, 0))]
    if not names:
        return None
    return (
        f"The first loss is {first.loss:.4g}, but the gradient of {listed(names)} is NaN or "
        "infinite. Look for a square root, norm or log at zero, or for a torch.where whose unused "
        "branch is not finite, and add a small epsilon there."
    )
