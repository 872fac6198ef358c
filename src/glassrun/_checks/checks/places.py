"""A prediction that depends on where in the batch its example stands."""

import functools
from typing import Any

from torch import Tensor

from glassrun._checks import watchers
from glassrun._checks.batches import picked, rows_in
from glassrun._checks.checks.leaks import changed, first_difference, predictions, strays
from glassrun._checks.graph import DRAWS, Graph, Node
from glassrun._checks.lab import Lab
from glassrun._checks.registry import finds
from glassrun._checks.report import NotRun


@finds("row-place", unless=["row-leak", "loss-input", "broadcast"])
def row_place(lab: Lab) -> str | None:
    """Two rows that change places should give the same numbers, in another order."""
    lab.need_repeats()
    if (rows := rows_in(lab.few)) < 3:
        raise NotRun("the batch has fewer than three rows")
    if lab.sample.is_whole and len(lab.sample.batches) == 1:
        raise NotRun("there is one batch, so each example keeps its place")
    swapped = picked(lab.few, [1, 0, *range(2, rows)])
    return _in_mode(lab, swapped, training=False) or _in_mode(lab, swapped, training=True)


def _in_mode(lab: Lab, swapped: Any, training: bool) -> str | None:
    observe = functools.partial(lab.observe, training=training, watch=[_without_chance])
    after, before = observe(swapped), observe(lab.few)
    rows, differ = before.rows, functools.partial(_differ_in_any_order, lab)
    for number, (old, new) in enumerate(zip(predictions(before), predictions(after), strict=False)):
        has_rows = old.shape == new.shape and any(size % rows == 0 for size in old.shape)
        if not has_rows or not differ(old, new):
            continue
        if differ(old, predictions(observe(lab.few, reset=False, seed=1))[number]):
            continue  # Each place has noise of its own, or a state from the batch before.
        watch = [_without_chance, watchers.values]
        one, other = observe(lab.few, watch=watch), observe(swapped, watch=watch)
        if not (found := first_difference(one, other, differ)):
            continue
        node, ours, theirs = found
        if strays(changed(ours, theirs, lab.has_halves), [0, 1], rows):
            continue  # The rows are paired by their places, as in mixup.
        return (
            "A prediction depends on its example's place in the batch: in "
            f"{'training' if training else 'evaluation'} mode, two rows that changed places got "
            f"other predictions. They first differ at {node.op.strip('_')!r} in {node.place}. "
            "Something runs along the batch dimension, as a positional encoding for [time, "
            "batch] does on [batch, time]. Lay it along the time axis, and cut it to the "
            "sequence's length, not to the number of rows."
        )
    return None


def _differ_in_any_order(lab: Lab, old: Tensor, new: Tensor) -> bool:
    old, new = (one.float().nan_to_num(0, 0, 0).flatten().sort().values for one in (old, new))
    # Batch norm sums in another order, so this allows for more rounding than `changed` does.
    slack = (5e-2 if lab.has_halves else 1e-3) * (old.abs().median() + old.abs())
    return bool(((old - new).abs() > slack + 1e-6).any())


def _without_chance(_: Graph, node: Node, args: tuple[Any, ...], output: Tensor) -> None:
    """A watcher that gives every row the same luck."""
    if node.op == "native_dropout":
        output.copy_(args[0])
    elif node.op == "bernoulli":
        output.fill_(1)
    elif node.op in DRAWS and output.is_floating_point():
        output.fill_(0.5)
