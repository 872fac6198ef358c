"""Finds where a loss compares predictions with targets, be it PyTorch's or written by hand."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from glassrun._checks.graph import COPIES, LAYERS, Graph, Node, sketch

LOGARITHMS = {"_log_softmax", "log", "log_sigmoid_forward", "log1p", "logsumexp", "softplus"}
NLL = {"nll_loss_forward", "nll_loss2d_forward"}
BINARY = {"binary_cross_entropy", "binary_cross_entropy_with_logits"}
DISTANCES = {"mse_loss", "smooth_l1_loss", "huber_loss"}
_BY_HAND = {"sub", "gather", "index", "mul"}
_SIZES = {"pow", "abs", "mul", "linalg_vector_norm", "mean", "sum"}


@dataclass(eq=False, repr=False)
class Comparison:
    """For classes, `prediction` is [positions, classes] and `target` is [positions].

    Otherwise they have one shape. `pull`, in the target's shape, is positive where the gradient
    draws the prediction towards the target, and is known only after a backward pass.
    """

    kind: Literal["classes", "binary", "values"]
    node: Node
    predicted: Node
    wanted: Node
    prediction: Tensor
    target: Tensor
    counted: Tensor
    classes: int = 0
    entropy: float = 0.0  # The mean cross-entropy
    is_normalised: bool = True
    soft_target: Tensor | None = None
    pull: Tensor | None = None

    def per_row(self, rows: int) -> Tensor | None:
        """The target, if each row has a single one."""
        return self.target.flatten() if self.target.numel() == rows else None


def keep_operands(graph: Graph, node: Node, args: tuple[Any, ...], _: Tensor) -> None:
    """A watcher that holds on to both sides of what may be a comparison."""
    if node.op not in NLL | BINARY | DISTANCES | _BY_HAND or len(args) < 2:
        return
    second = args[2] if node.op == "gather" else args[1][-1] if node.op == "index" else args[1]
    if not (torch.is_tensor(args[0]) and torch.is_tensor(second)):
        return
    sides = [(one, graph.node_of(one)) for one in (args[0], second)]
    if node.op in {"sub", "mul", *DISTANCES} and sides[1][1].learned:
        sides.reverse()
    (prediction, predicted), (target, wanted) = sides
    is_logarithm = predicted.source().op in LOGARITHMS
    if predicted.learned and wanted.is_data and (node.op != "mul" or is_logarithm):
        setting = args[4] if node.op in NLL else args[1] if node.op == "gather" else None
        node.facts["operands"] = prediction, target, predicted, wanted, setting


def comparisons_in(
    graph: Graph, used: Collection[Node], children: Mapping[Node, list[Node]]
) -> list[Comparison]:
    """Those that the loss depends on, and that no further layer follows."""
    before_layers = feeding_layers(graph, used)
    found = []
    for node in graph.nodes:
        operands = node.facts.pop("operands", None)
        if operands and node in used and node not in before_layers:
            found.append(_comparison(node, children, *operands))
    return [one for one in found if one and one.target.numel()]


def feeding_layers(graph: Graph, used: Collection[Node]) -> set[Node]:
    """The nodes whose values go on into a layer."""
    feeding: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in feeding or (node.op in LAYERS and node in used):
            feeding.update(node.parents)
    return feeding


def _comparison(
    node: Node,
    children: Mapping[Node, list[Node]],
    prediction: Tensor,
    target: Tensor,
    predicted: Node,
    wanted: Node,
    setting: Any,
) -> Comparison | None:
    op, source, nodes = node.op, predicted.source(), (node, predicted, wanted)
    if op in NLL:
        return _of_classes(nodes, prediction, target, min(1, prediction.ndim - 1), setting)
    if op in ("gather", "index"):
        summed = any(child.op == "logsumexp" for child in children.get(predicted, ()))
        axis = setting if op == "gather" else -1
        fits = target.numel() * prediction.size(axis) == prediction.numel()
        scores = summed or source.op in {"_softmax", *LOGARITHMS}
        is_class = scores and fits and target.dtype == torch.int64
        return _of_classes(nodes, prediction, target, axis, None) if is_class else None
    if op == "mul":
        recent = {one.op for one in predicted.ancestors(stop=LAYERS)}
        is_positive = not {wanted.op, *recent} & {"rsub", "sub", "neg"}
        if recent & {"sigmoid", "log_sigmoid_forward"} and is_positive:  # y log p, by hand
            return _of_values(nodes, prediction, target, "binary")
        if prediction.shape != target.shape or prediction.ndim < 2:
            return None
        if not recent & {"_softmax", "_log_softmax"}:
            return None
        axis = source.facts.get("axis", -1)
        axis = axis if source.shape == prediction.shape else -1
        comparison = _of_classes(nodes, prediction, target.float().argmax(axis), axis, None)
        comparison.soft_target = target.detach().float().sum(axis)
        return comparison
    following = {child.op for child in children.get(node, ())} - COPIES
    is_distance = op != "sub" or (following & _SIZES and target.is_floating_point())
    if not is_distance or not prediction.ndim or target.numel() < prediction.size(0):
        return None
    return _of_values(nodes, prediction, target, "binary" if op in BINARY else "values")


def _of_classes(
    nodes: tuple[Node, Node, Node], live: Tensor, target: Tensor, axis: int, ignored: int | None
) -> Comparison:
    def flat(tensor: Tensor) -> Tensor:
        return tensor.detach().movedim(axis, -1).reshape(-1, tensor.size(axis))

    scores, target = flat(live).float(), target.detach().flatten().long().clone()
    counted = target >= 0 if ignored is None else target != ignored
    index = (target * counted)[:, None]
    if nodes[1].source().op == "_softmax":
        scores = scores.clamp_min(1e-30).log()
    totals = torch.cat(
        [part.logsumexp(1) for part in scores.split(32 if len(scores.T) > 1024 else 8192)]
    )
    entropy = float((totals - scores.gather(1, index)[:, 0])[counted].mean())
    comparison = Comparison(
        "classes", *nodes, sketch(scores), target, counted, scores.size(1), entropy
    )
    comparison.is_normalised = bool(totals.abs().max() < 0.1)

    def note_pull(gradient: Tensor) -> None:
        comparison.pull = -flat(gradient).gather(1, index)[:, 0]

    if live.requires_grad:
        live.register_hook(note_pull)
    return comparison


def _of_values(
    nodes: tuple[Node, Node, Node], live: Tensor, target: Tensor, kind: Literal["binary", "values"]
) -> Comparison:
    both = torch.broadcast_tensors(live.detach().float(), target.detach().float())
    prediction, target = (one.clone() for one in both)
    prediction = prediction.exp() if nodes[0].op == "mul" else prediction
    counted = torch.ones_like(target, dtype=torch.bool)
    comparison = Comparison(kind, *nodes, prediction, target, counted)
    is_logit = nodes[0].op == "binary_cross_entropy_with_logits"
    estimate = prediction.sigmoid() if is_logit else prediction
    if kind == "binary":
        logits = prediction if is_logit else prediction.logit(1e-7)
        entropy = torch.nn.functional.binary_cross_entropy_with_logits(logits, target)
        comparison.classes, comparison.entropy = 2, float(entropy)

    def note_pull(gradient: Tensor) -> None:
        comparison.pull = gradient * (estimate - target).sign()

    if live.requires_grad:
        live.register_hook(note_pull)
    return comparison
