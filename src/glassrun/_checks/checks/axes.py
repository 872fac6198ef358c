"""A reshape that stands where a transpose belongs, within each row."""

from glassrun._checks.graph import LAYERS, Node
from glassrun._checks.lab import Lab, Pass
from glassrun._checks.registry import finds

Shape = tuple[int, ...]


@finds("scrambled-axes", unless=["row-leak", "future-leak", "padding-leak", "loss-input"])
def scrambled_axes(lab: Lab) -> str | None:
    seen = lab.observe(lab.few)  # No other axis has the size of this batch.
    attends = any(one.op == "bmm" or one.op.startswith("_scaled_dot") for one in seen.used)
    for node in (one for one in seen.graph.nodes if "reshaped" in one.facts):
        if not node.features or node.parents[0] not in seen.children:
            continue
        old, new = node.facts["reshaped"], node.shape
        if _swaps_axes(node, seen):
            mend = "Use permute or transpose."
        elif attends and (_are_heads(old, new) or _are_heads(new, old)):
            mend = "Go through [batch, time, heads, size], and transpose its axes 1 and 2."
        else:
            continue
        return (
            f"A view or reshape in {node.place} turns {list(old)} into {list(new)}. The sizes "
            "change places and the values do not, so each example's positions and channels are "
            f"scrambled. {mend}"
        )
    return None


def _swaps_axes(node: Node, seen: Pass) -> bool:
    old, new = ([n for n in shape if n > 1] for shape in (node.facts["reshaped"], node.shape))
    if old == new or sorted(old) != sorted(new):
        return False
    # A series cut into patches may have these sizes by chance, but then no channels come first.
    values = node.parents[0]
    around = {one.op for one in (*values.ancestors(stop=LAYERS), *seen.children.get(values, ()))}
    return bool(around & {"convolution", "_log_softmax"})


def _are_heads(whole: Shape, split: Shape) -> bool:
    """Whether `split` has heads before time, and `whole` is `[batch, time, heads * size]`."""
    if len(whole) != 3 or min(whole[1:]) < 2 or not split or split[-1] < 2:
        return False
    (rows, time, width), size = whole, split[-1]
    heads = width // size
    layouts = (rows, heads, time, size), (rows * heads, time, size)
    return heads not in (1, time) and split in layouts
