"""A loss that takes its mean over the batch before a step that belongs to each example.

Not every function of a mean is a fault. A root or a logarithm only rescales the gradient, and a
ratio such as Dice or a correlation is a statistic of the batch by design.
"""

import math
from collections import Counter
from collections.abc import Collection

from glassrun._checks.comparisons import BINARY, DISTANCES, NLL, feeding_layers
from glassrun._checks.graph import COPIES, Node
from glassrun._checks.lab import Lab, Pass
from glassrun._checks.registry import finds
from glassrun._checks.report import NotRun

_REDUCTIONS = {"mean", "sum", *NLL, *BINARY, *DISTANCES}
_BENDS = {
    *("exp", "expm1", "pow", "clamp", "clamp_min", "clamp_max", "relu", "threshold", "hardtanh"),
    *("maximum", "minimum", "softplus", "sigmoid", "log_sigmoid_forward", "tanh", "cosh"),
}
_SCALINGS = {"add", "sub", "rsub", "neg", "mul", "div", "mean", "sum", *COPIES}
_RESCALINGS = {"sqrt", "rsqrt", "log", "log2", "log10", "log1p", "reciprocal"}

Means = dict[Node, set[Node]]


@finds("early-reduction", level="warning", unless=["broadcast", "loss-input"])
def early_reduction(lab: Lab) -> str | None:
    seen = lab.first
    if seen.rows < 2:
        raise NotRun("the batch has a single row")
    means, linear = _means(seen)
    losses = _means_of_losses(seen, means)
    steps = {node: "is weighted" for node in seen.used if _weighs(node, means, linear & losses)}
    bends = _bends(seen, linear)
    # Beside a term for each example, a bent mean of anything but a loss is a penalty by design.
    is_everything = not _has_way_round(seen, bends)
    for node in bends:
        if is_everything or losses.intersection(node.parents):
            steps[node] = f"goes through {node.op!r}"
    repeats = Counter((node.op, node.line) for node in steps)
    for node in (one for one in seen.used if one in steps):
        if repeats[node.op, node.line] < min(seen.rows, 4):  # Or else it loops over the examples.
            mean = min(one.place for parent in node.parents for one in means.get(parent, ()))
            return (
                f"The loss is reduced too early: {mean} makes one number of the whole batch, which "
                f"then {steps[node]} in {node.place}. That treats all examples alike, where a "
                "focal weight, a mask, a margin or a power should tell them apart. Keep a value "
                'for each example, as with reduction="none", and take the mean last.'
            )
    return None


def _varying(node: Node) -> set[Node]:
    return {parent for parent in node.parents if parent.is_activation}


def _rescales(node: Node) -> bool:
    divides = node.op == "div" and len(node.parents) > 1 and node.parents[1].is_activation
    return divides or node.op in _RESCALINGS or node.facts.get("exponent", 1) < 0


def _means(seen: Pass) -> tuple[Means, set[Node]]:
    """The reductions behind each single number, and the numbers that only scale or add them."""
    hidden = feeding_layers(seen.graph, seen.used)
    means: Means = {}
    linear = set()
    for node in seen.used:
        if not node.is_activation or math.prod(node.shape) != 1 or node in hidden:
            continue
        given = _varying(node)
        if node.op in _REDUCTIONS and not given & node.facts.get("numbers", {}).keys():
            means[node] = {node}
            linear.add(node)
        elif given and given <= means.keys() and not _rescales(node):
            means[node] = set().union(*(means[one] for one in given))
            is_product = node.op == "mul" and sum(one in given for one in node.parents) > 1
            if node.op in _SCALINGS and given <= linear and not is_product:
                linear.add(node)
    return means, linear


def _means_of_losses(seen: Pass, means: Means) -> set[Node]:
    """The numbers that come from errors which cannot cancel."""
    compared = {one.node for one in seen.comparisons}
    signed = {node for node in compared if node.op == "sub"}
    found = {
        mean
        for mean in set().union(*means.values())
        if compared & mean.ancestors() and mean.parents[0].source() not in signed
    }
    return {node for node, own in means.items() if own & found}


def _weighs(node: Node, means: Means, losses: Collection[Node]) -> bool:
    """Whether it weighs a mean loss by each example's value, or by a function of that loss."""
    numbers = node.facts.get("numbers", {})
    is_threshold = node.op == "where" and node.parents[0].op in ("gt", "ge", "lt", "le")
    if node.op != "mul" and not is_threshold:
        return False
    for loss in (one for one in node.parents if one in losses and numbers.get(one)):
        for other in (one for one in node.parents if one is not loss and one.features):
            if other not in numbers or means.get(other) == means[loss]:
                return True
    return False


def _bends(seen: Pass, linear: set[Node]) -> list[Node]:
    """The nonlinear steps on one mean, but for those on the way to a root, a log or a divisor."""
    guarded: set[Node] = set()
    for node in seen.used:
        if math.prod(node.shape) == 1 and (_rescales(node) or node.facts.get("exponent", 1) < 1):
            guarded |= node.parents[-1].ancestors(stop=_REDUCTIONS)
    found, trained = [], _with_gradient(seen)
    for node in seen.used:
        given = _varying(node)
        if len(given) != 1 or not given <= linear or node in guarded:
            continue
        is_square = node.op == "mul" and len(node.parents) > len(set(node.parents))
        bends = node.op in _BENDS and node.facts.get("exponent", 2) > 1
        # The size of a mean loss is how flooding works, but that of a mean error lets it cancel.
        cancels = node.op == "abs" and any(
            one.node.op == "sub" and one.node in node.parents[0].parents for one in seen.comparisons
        )
        if node in trained and (bends or is_square or cancels):
            found.append(node)
    return found


def _with_gradient(seen: Pass) -> set[Node]:
    """All but the single numbers that are detached, as a weight for another term is."""
    found = {seen.end}
    for node in reversed(seen.used):
        if node in found:
            found.update(one for one in node.parents if node.facts.get("numbers", {}).get(one, 1))
    return found


def _has_way_round(seen: Pass, steps: Collection[Node]) -> bool:
    """Whether any prediction reaches the loss without passing one of these."""
    reached: set[Node] = set()
    for node in seen.used:
        is_early = math.prod(node.shape) > 1 or reached.intersection(node.parents)
        if node.is_activation and is_early and node not in steps:
            reached.add(node)
    return seen.end in reached
