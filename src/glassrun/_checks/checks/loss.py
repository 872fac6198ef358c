"""A loss that does not fit the model's output."""

import itertools
import math

import torch

from glassrun._checks.comparisons import LOGARITHMS, NLL, Comparison, feeding_layers
from glassrun._checks.graph import COPIES, LAYERS, SELECTIONS, Node
from glassrun._checks.lab import Lab, Pass
from glassrun._checks.registry import finds
from glassrun._checks.report import NotRun

_RANGES = {"sigmoid": (0, 1), "_softmax": (0, 1), "tanh": (-1, 1), "relu": (0, math.inf)}
_MOVES = COPIES | SELECTIONS | {"cat", "stack"}


@finds("loss-input")
def loss_input(lab: Lab) -> str | None:
    seen = lab.first
    hidden = feeding_layers(seen.graph, seen.used)
    for node in seen.used:
        if node.learned and node not in hidden and (message := _misfit(node, seen)):
            return message
    return next(filter(None, map(_not_log_probabilities, seen.comparisons)), None)


def _misfit(node: Node, seen: Pass) -> str | None:
    given = node.parents[0].source(_MOVES) if node.parents else node
    if node.op in ("_softmax", "_log_softmax"):
        if node.facts.get("size") == 1:
            return (
                f"The softmax in {node.place} runs over an axis of size 1, so its result is "
                "constant and has no gradient. For a single output put a sigmoid in its place, "
                "with binary_cross_entropy, or else give the model one logit for each class."
            )
        if given.op == "_softmax" or node.facts.get("of_probabilities"):
            return (
                f"Softmax is applied twice: {given.place} gives probabilities, and {node.place} "
                "takes them for logits. The loss cannot fall far, and its gradients are weak. "
                "Cross-entropy has its own softmax, so remove the first and pass raw logits."
            )
        if given.op in ("sigmoid", "relu", "tanh") and node.op == "_log_softmax":
            return (
                f"The logits pass through a {given.op} in {given.place} before the softmax of the "
                f"cross-entropy in {node.place}. That limits their range and stops gradients. "
                "Remove the final activation, and pass raw logits."
            )
        masks = [one.source({"div"}) for one in given.parents] if given.op == "mul" else [given]
        if node.op == "_log_softmax" and any("dropped" in one.facts for one in masks):
            return (
                f"Dropout is applied to the logits, in {given.place}, so the score of the right "
                "class is often set to zero. Move the dropout before the last layer."
            )
        from_linear = node.parents[0].op in ("addmm", "mm") and node.parents[0].shape[-1] > 1
        is_scored = any(one.predicted is node for one in seen.comparisons)
        if from_linear and is_scored and node.facts["stride"] != 1 and node.op == "_log_softmax":
            return (
                f"The softmax in {node.place} runs over the wrong dimension: axis "
                f"{node.facts['axis']} of {list(node.shape)}, which is not the one along which "
                f"{node.parents[0].place} put the classes. Set `dim` to the axis of the classes. "
                "Cross-entropy takes axis 1, so give it logits that are flattened to [rows, "
                "classes] or transposed."
            )
    wants_logits = node.op in ("binary_cross_entropy_with_logits", "sigmoid", "log_sigmoid_forward")
    if wants_logits and given.op in ("sigmoid", "_softmax", "relu"):
        twice = "Sigmoid is applied twice: " * (given.op == "sigmoid")
        what = "values that are never negative" if given.op == "relu" else "probabilities"
        return (
            f"{twice}{node.place} expects logits, and gets {what} from the {given.op.strip('_')} "
            f"in {given.place}. No prediction can then fall below 0.5. Remove that activation "
            "and pass raw logits, since BCEWithLogitsLoss has its own sigmoid."
        )
    if node.op == "sub" and [one.op for one in node.parents] == ["xlogy", "mul"]:
        sides = [one for one in node.parents[1].parents if one not in node.parents[0].parents]
        if sides and not _has_logarithm(sides[0]):
            return (
                f"The KL divergence in {node.place} expects log-probabilities as its input, and "
                "gets probabilities or raw logits. Pass log_softmax(logits)."
            )
    return None


def _has_logarithm(node: Node) -> bool:
    return any(one.op in LOGARITHMS for one in node.ancestors(stop=LAYERS))


def _not_log_probabilities(comparison: Comparison) -> str | None:
    node, given = comparison.node, comparison.predicted.source(_MOVES)
    if comparison.kind != "classes":
        return None
    if node.op in NLL and not _has_logarithm(given):
        if comparison.is_normalised and given.op != "_softmax":
            return None
        what, mend = "raw logits", "Apply log_softmax"
        if given.op == "_softmax":
            what, mend = "probabilities, with no log,", "Replace the softmax with log_softmax"
        return (
            f"The negative log-likelihood (NLLLoss) in {node.place} expects log-probabilities, and "
            f"gets {what} from {given.place}. {mend}, or use cross_entropy on logits."
        )
    if given.op in ("_log_softmax", "_softmax") and not comparison.is_normalised:
        return (
            f"The softmax in {given.place} runs over the wrong dimension: axis "
            f"{given.facts['axis']} of {list(given.shape)}. The probabilities of the "
            f"{comparison.classes} classes do not sum to 1. Set `dim` to the axis of the classes."
        )
    return None


@finds("broadcast")
def broadcast(lab: Lab) -> str | None:
    seen = lab.first
    hidden = feeding_layers(seen.graph, seen.used)
    for node in seen.having("crossed"):
        size, shape = node.facts["crossed"]
        if node not in hidden and size % seen.rows == 0:
            return (
                f"A broadcast in {node.place} pairs every row with every other: the shapes "
                f"do not match, as [{size}, 1] and [{size}] do not, so {node.op!r} works on "
                f"{shape}. Predictions meet the wrong targets or weights. Squeeze or reshape one "
                "side, so that both have the same shape."
            )
    return None


@finds("target-range", unless=["broadcast", "loss-input"])
def target_range(lab: Lab) -> str | None:
    for one in lab.first.comparisons or [lab.first.main]:
        target, source = one.target, one.predicted.source(_MOVES)
        span = f"{' and '.join(sorted(one.wanted.features))} runs from {float(target.min()):.4g} "
        span += f"to {float(target.max()):.4g}"
        if one.kind == "binary" and (target.min() < -1e-3 or target.max() > 1.001):
            return (
                f"The binary cross-entropy in {one.node.place} needs targets between 0 and 1, and "
                f"{span}. Such a loss has no lower bound. Map the labels to 0 and 1."
            )
        if one.kind == "values" and source.op in _RANGES:
            low, high = _RANGES[source.op]
            beyond = float(((target < low - 0.1) | (target > high + 0.1)).float().mean())
            if beyond > 0.1:
                return (
                    f"The outputs come from a {source.op.strip('_')} in {source.place}, whose "
                    f"range is {low} to {high}, but {span}: {beyond:.0%} of the targets are out "
                    "of reach. Remove the final activation, or rescale the targets."
                )
        dropped = target[~one.counted]
        is_class = len(dropped) and 0 <= dropped[0] < one.classes
        if is_class and one.per_row(lab.first.rows) is not None and one.classes < 100:
            return (
                f"ignore_index={int(dropped[0])} in {one.node.place} is a real class: "
                f"{len(dropped)} of {len(target)} examples are left out of the loss, so it is "
                "never learned. Remove ignore_index, or give unlabelled examples -100."
            )
        sums = one.soft_target
        if (
            sums is not None
            and source.op == "_log_softmax"
            and (sums > 1.5).float().mean() > 0.2
            and lab.first.children[one.node][0].line == one.node.line == source.line
        ):
            return (
                f"The cross-entropy in {one.node.place} takes its targets for probabilities, "
                f"and they sum to as much as {float(sums.max()):.3g}. For multi-label targets "
                "use binary_cross_entropy_with_logits, and give class numbers as integers."
            )
    return None


@finds("loss-sign", unless=["broadcast", "loss-input", "target-range"])
def loss_sign(lab: Lab) -> str | None:
    seen = lab.first
    main = seen.main
    pulls = [one.pull[one.pull != 0] for one in seen.comparisons if one.pull is not None]
    if not pulls or lab.setup.custom_update:
        raise NotRun("the direction of the loss is not known")
    if all(len(pull) > 3 and (pull < 0).all() for pull in pulls):
        return (
            f"The loss has the wrong sign: its gradient pushes all {len(pulls[0])} predictions in "
            f"{main.node.place} away from their targets, so training maximises the error. Add or "
            "remove a minus sign."
        )
    if main.node.op == "sub" and seen.end.op in ("mean", "sum") and main.node in seen.end.parents:
        return (
            f"The loss in {main.node.place} is the signed difference between predictions and "
            "targets, so errors cancel and it has no lower bound. Square it, or take its abs."
        )
    return None


@finds("term-without-gradient")
def term_without_gradient(lab: Lab) -> str | None:
    """A term that changes with the weights, and yet is a constant to autograd."""
    if not _fixed_terms(lab.first):
        return None
    # Both ways, since a thresholded term stays the same while all outputs lie on one side.
    moved = (zip(_fixed_terms(lab.first), _moved_terms(lab, way), strict=False) for way in (1, -3))
    for node, other in itertools.chain.from_iterable(moved):
        before, after = node.facts["fixed_term"], other.facts["fixed_term"]
        if node.line == other.line and not math.isclose(before, after, rel_tol=1e-4):
            return (
                f"A term that is added in {node.place} has no gradient. It went from {before:.4g} "
                f"to {after:.4g} when the weights were changed, but it is detached from them, so "
                "it shows in the loss and has no effect on training. Look for .item(), .detach(), "
                ".data, float(), an argmax, a threshold or a new torch.tensor(...) in it."
            )
    return None


def _moved_terms(lab: Lab, amount: float) -> list[Node]:
    lab.reset()
    generator = torch.Generator().manual_seed(1)
    for weight in lab.weights.values():
        noise = torch.randn(weight.shape, generator=generator).to(weight)
        weight.detach().add_(amount * noise * (0.01 + weight.detach().abs().mean()))
    return _fixed_terms(lab.observe(lab.batch, training=True, reset=False))


def _fixed_terms(seen: Pass) -> list[Node]:
    """The additions among the last operations of the loss, which only add and scale."""
    found, pending = set(), [seen.end]
    while pending:
        node = pending.pop()
        scales = node.op in ("mul", "div") and math.prod(node.shape) == 1
        adds = node.op in {"add", "sub", "neg", "sum", "mean", "stack", *COPIES}
        if (adds or scales) and node not in found:
            found.add(node)
            pending += node.parents
    return [node for node in seen.having("fixed_term") if node in found]
