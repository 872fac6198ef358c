"""Information that leaks between the rows of a batch, or from the target into the input."""

from collections.abc import Callable

import torch
from torch import Tensor

from glassrun._checks import watchers
from glassrun._checks.batches import features_of, picked, rows_in, with_tensors
from glassrun._checks.comparisons import LOGARITHMS
from glassrun._checks.graph import COPIES, LAYERS, SELECTIONS, Node
from glassrun._checks.lab import Lab, Pass
from glassrun._checks.registry import finds
from glassrun._checks.report import NotRun

# Graphs, routers and mixup bring rows together with these, on purpose.
_DELIBERATE = {
    *("index_add", "scatter", "scatter_add", "scatter_reduce", "index_put", "_sparse_addmm"),
    *("cumsum", "sort", "topk", "nonzero", "_pack_padded_sequence", *SELECTIONS),
}


def changed(before: Tensor, after: Tensor, halves: bool = False) -> Tensor:
    """Where two results differ by more than rounding."""
    before, after = (one.float().nan_to_num(0, 0, 0) for one in (before, after))
    size = before.abs().median().clamp_min(1e-12)
    return (before - after).abs() > (3e-2 if halves else 2e-5) * (size + before.abs())


def predictions(seen: Pass) -> list[Tensor]:
    """What the loss compares, or if that has lost its rows, what the model returns."""
    through = {"_softmax", *LOGARITHMS, *COPIES}
    whole = [c for c in seen.comparisons if c.predicted.source(through).op not in SELECTIONS]
    returned = [one for call in seen.graph.calls for one in call.outputs if len(one) == seen.rows]
    return [one.prediction for one in whole] or returned


def strays(difference: Tensor, chosen: list[int], rows: int) -> bool:
    """Whether changes lie in other rows, whichever axis holds the rows, alone or with another."""
    layouts = []
    for axis, size in enumerate(difference.shape):
        if size and size % rows == 0:
            along = difference.movedim(axis, 0).reshape(size, -1).any(1)
            layouts += [along.view(rows, -1).any(1), along.view(-1, rows).any(0)]
    return bool(layouts) and all(one.sum() > one[chosen].sum() for one in layouts)


def first_difference(
    before: Pass, after: Pass, counts: Callable[[Tensor, Tensor], bool]
) -> tuple[Node, Tensor, Tensor] | None:
    """The first operation that differs in this way, and its values, which both passes kept."""
    for node, twin in zip(before.graph.nodes, after.graph.nodes, strict=False):
        old, new = node.facts.get("value"), twin.facts.get("value")
        if not node.features or old is None or new is None or old.shape != new.shape:
            continue
        is_used_view = node.facts["is_view"] and node.parents[0] in before.children
        if (node in before.used or is_used_view) and counts(old, new):
            return node, old, new
    return None


@finds("row-leak", unless=["loss-input", "broadcast"])
def row_leak(lab: Lab) -> str | None:
    lab.need_repeats()
    few = lab.few
    if (rows := rows_in(few)) < 3:
        raise NotRun("the batch has fewer than three rows")
    if any(one.shape == (rows, rows) for one in features_of(few).values()):
        raise NotRun("an input links the rows, as in a graph")
    before, compared = lab.observe(few), False
    for row in {1, rows - 2}:
        other = picked(few, [rows - 1 if n == row else n for n in range(rows)])
        after = lab.observe(other)
        targets = zip(before.comparisons, after.comparisons, strict=False)
        if any(
            strays(a.target != b.target, [row], rows)
            for a, b in targets
            if a.target.shape == b.target.shape
        ):
            raise NotRun("the loss mixes the targets of the rows too")
        for old, new in zip(predictions(before), predictions(after), strict=False):
            pairwise = old.ndim == 2 and old.size(0) == old.size(1)
            if old.shape != new.shape or pairwise:
                continue
            compared = True
            if strays(changed(old, new, lab.has_halves), [row], rows):
                return _mixing(lab, few, other, row, float((old - new).abs().max()))
    if not compared:
        raise NotRun("the predictions cannot be told apart by row")
    return None


def _mixing(lab: Lab, few: object, other: object, row: int, change: float) -> str:
    before, after = (lab.observe(one, watch=[watchers.values]) for one in (few, other))
    rows = before.rows
    found = first_difference(
        before, after, lambda old, new: strays(changed(old, new, lab.has_halves), [row], rows)
    )
    culprit = found[0] if found else None
    if culprit and _is_deliberate(culprit, rows):
        raise NotRun(f"{culprit.place} brings rows together, seemingly on purpose")
    return (
        f"Information leaks between the examples of a batch: in evaluation mode, replacing row "
        f"{row} of {rows} changed the predictions for other rows (the largest change was "
        f"{change:.2g}). " + _cause(lab, culprit)
    )


def _is_deliberate(node: Node, rows: int) -> bool:
    adjacency = node.op in ("mm", "addmm") and any(
        not one.learned and one.shape == (rows, rows) for one in node.parents
    )
    return adjacency or node.op in _DELIBERATE


def _cause(lab: Lab, node: Node | None) -> str:
    if node is None:
        return "Look for a view or reshape in place of a transpose, or a reduction over axis 0."
    where = f"The rows first mix at {node.op.strip('_')!r} in {node.place}. "
    if getattr(lab.module_of(node), "batch_first", True) is False:
        return where + "It takes the batch dimension for time: set batch_first=True."
    if "by_batch" in node.facts:
        return where + (
            "This batch norm uses the batch's statistics in evaluation too: track running "
            "statistics, and pass training=self.training."
        )
    if node.facts["is_view"]:
        return where + "A view or reshape scrambles the batch dimension: use transpose or permute."
    return where + "Check its `dim`: it works across the batch dimension, not within each row."


@finds("target-leak", unless=["identical-rows", "broadcast"])
def target_leak(lab: Lab) -> str | None:
    first = lab.first
    main = first.main
    if main.per_row(first.rows) is None:
        raise NotRun("the rows have no single target each")
    sizes = {name: one.numel() for name, one in features_of(lab.batch).items()}
    labels = {name for name in main.wanted.features if sizes[name] == first.rows}
    layers = [node for node in main.predicted.ancestors() if node.op in LAYERS]
    has_inputs = len(main.wanted.features) == 1 < len(main.predicted.features)
    if (
        has_inputs
        and any(labels & node.features for node in layers)
        and (change := _effect_of_label(lab, next(iter(labels))))
    ):
        return (
            f"The target leaks into the input: the model is given {next(iter(labels))}, and "
            f"changing only that label changed the prediction by {change:.2g}. The loss will "
            "fall, and the model will be useless without labels. Keep them out of the model."
        )
    target = torch.cat([seen.main.target.flatten() for seen in lab.seen]).cpu().double()
    if len(target) < 24 or not target.std() or not first.graph.calls:
        raise NotRun("there are too few different targets to go by")
    for index, given in enumerate(first.graph.calls[0].inputs):
        parts = [seen.graph.calls[0].inputs[index] for seen in lab.seen]
        if given.shape[:1] != (first.rows,) or given.is_sparse:
            continue
        parts = [one.reshape(len(one), -1)[:, :4096].cpu() for one in parts]
        width = min(one.size(1) for one in parts)
        columns = torch.cat([one[:, :width] for one in parts]).double()
        search = _copy_of_value if main.kind == "values" else _copy_of_class
        if width > 1 and (found := search(columns, target, given.is_floating_point())):
            return (
                f"The target leaks into the input: feature {found[0]} of the model's input gives "
                f"the label away, explaining {found[1]:.2%} of the variance over {len(target)} "
                "rows. The scores will be too good to be true. Drop that feature, or whatever is "
                "computed from the label, from the inputs."
            )
    return None


def _effect_of_label(lab: Lab, label: str) -> float:
    lab.need_repeats()
    rolled = with_tensors(lab.batch, lambda name, one: one.roll(1, 0) if name == label else one)
    before, after = lab.awake.main.prediction, lab.observe(rolled, training=True).main.prediction
    return float((before - after).abs().max()) if changed(before, after).any() else 0.0


def _copy_of_value(columns: Tensor, target: Tensor, is_real: bool) -> tuple[int, float] | None:
    centred, wanted = columns - columns.mean(0), target - target.mean()
    explained = (
        (wanted @ centred) ** 2 / (centred.square().sum(0) * wanted.square().sum())
    ).nan_to_num()
    (best, second), (column, _) = explained.topk(2)
    error = float((columns[:, column] - target).square().mean() / target.var())
    if second > 0.9:  # A smooth series: its past is like its future, and a period repeats it.
        is_copy = float((columns[:, -1] - target).square().mean() / target.var()) < 1e-10
        return (columns.size(1) - 1, 1.0) if is_copy else None
    # One feature may rightly decide the target, but then the others have nothing to tell.
    is_redundant = best > 0.98 and second > 0.05 + 16 / len(target)
    is_copy = best > 0.9995 or error < 0.01 or is_redundant
    return (int(column), float(best)) if is_copy and is_real and columns.size(1) > 2 else None


def _copy_of_class(columns: Tensor, target: Tensor, is_real: bool) -> tuple[int, float] | None:
    classes, index, counts = target.unique(return_inverse=True, return_counts=True)
    if len(target) < 6 * len(classes) or counts.topk(2).values[1] < 5:
        return None
    means = columns.new_zeros(len(classes), columns.size(1)).index_add_(0, index, columns)
    within = (columns - (means / counts[:, None])[index]).square().mean(0)
    spread = columns.var(0, correction=0)
    explained = torch.where(spread > 1e-12, 1 - within / spread, 0)
    best, column = explained.max(0)
    telling, others = int((explained > 0.8).sum()), columns.size(1) - 1
    if not is_real:  # A task may well ask for one of its tokens, but not for a token of its own.
        rest = torch.cat([columns[:, :column], columns[:, column + 1 :]], 1)
        is_copy = best > 0.9999 and not torch.isin(columns[:, column], rest).all()
    elif best > 0.9999:
        is_copy = telling <= len(classes) and telling < others
    else:
        is_copy = best > 0.95 and telling <= (1 if len(classes) < 3 else len(classes)) < others / 2
        is_label = (means[:, column] / counts - classes).abs().max() < 0.15
        is_copy |= best > 0.7 and is_label and telling <= 1 < others
    return (int(column), float(best)) if is_copy else None
