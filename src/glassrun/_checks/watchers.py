"""What is noted about operations as they happen, in each node's `facts`."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from glassrun._checks.graph import DRAWS, LAYERS, PRODUCTS, Graph, Node

_PAIRED = {"add", "sub", "mul", "div", "mse_loss", "smooth_l1_loss", "huber_loss"}
Arguments = tuple[Any, ...]


def rms(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach().float())) / math.sqrt(tensor.numel() or 1)


def settings(graph: Graph, node: Node, args: Arguments, output: Tensor) -> None:
    """Facts that cost next to nothing."""
    op, facts = node.op, node.facts
    if op in ("_softmax", "_log_softmax") and output.ndim:
        axis = args[1] % output.ndim
        facts |= {"axis": axis, "size": output.size(axis), "stride": args[0].stride(axis)}
    elif op == "native_dropout" and args[2] is not False:
        facts["dropped"] = args[1]
    elif op == "bernoulli" and len(args) == 1 and node.parents[0].op == "empty_like":
        facts["dropped"] = 0.5  # An argument at its default is left out.
    elif op == "bernoulli" and len(args) > 1 and isinstance(args[1], float):
        facts["dropped"] = 1 - args[1]
    elif op.startswith("_scaled_dot_product"):
        if shares := [one for one in args[3:] if isinstance(one, float) and one]:
            facts["dropped"] = shares[0]
    elif op == "rnn":  # Its dropout is its only real number, and whether it trains comes next.
        for share, trains in itertools.pairwise(args):
            if isinstance(share, float) and share and trains:
                facts["dropped"] = share
    elif op == "batch_norm":
        facts |= {"by_batch": args[5], "values": args[0].numel() // max(1, args[0].size(1))}
    elif op in ("view", "_unsafe_view") and not output.is_nested and not args[0].is_nested:
        facts["reshaped"] = tuple(args[0].shape)
    elif op in PRODUCTS:
        inner = (
            args[1][0].numel() if op == "convolution" else args[1 if "add" in op else 0].size(-1)
        )
        facts["work"] = output.numel() * inner
    elif op == "pow" and isinstance(args[1], int | float):
        facts["exponent"] = args[1]
    if not node.facts["is_view"] and node.is_activation:
        operands = [one for one in args if torch.is_tensor(one)]
        # A view is no node of its own, so only here can a detached or single number be told.
        facts["numbers"] = {graph.node_of(x): x.requires_grad for x in operands if x.numel() == 1}
    if op in DRAWS:
        facts["drawn"] = output.detach().flatten()[:64].clone()
    if op in _PAIRED and len(args) > 1:
        _note_pair(graph, node, args[0], args[1])
    if (
        op in ("add", "sub", "stack")
        and output.is_floating_point()
        and (output.numel() == 1 or (output.ndim == 1 and op != "sub"))
    ):
        _note_terms(node, args[0] if op == "stack" else args[:2])
    if op in LAYERS and node.is_activation:
        _note_entry(graph, node, args, output)


def _note_terms(node: Node, terms: Any) -> None:
    """The sum of those without a gradient, if others have one."""
    fixed = [one for one in terms if not getattr(one, "requires_grad", False)]
    if 0 < len(fixed) < len(terms):
        node.facts["fixed_term"] = sum(float(torch.as_tensor(one).sum()) for one in fixed)


def _note_pair(graph: Graph, node: Node, left: Any, right: Any) -> None:
    if not (torch.is_tensor(left) and torch.is_tensor(right)) or left.is_sparse or right.is_sparse:
        return
    sides = graph.node_of(left), graph.node_of(right)
    if any(one.is_activation for one in sides) and any(one.is_data for one in sides):
        pair = torch.broadcast_tensors(left, right)
        spread = [[n for n in range(t.ndim) if not t.stride(n) and t.size(n) > 1] for t in pair]
        sizes = pair[0].shape
        crossed = [
            sizes[a] for a, b in itertools.product(*spread) if a != b and sizes[a] == sizes[b]
        ]
        if crossed and (left.ndim != right.ndim or left.shape == right.shape):
            node.facts["crossed"] = crossed[0], list(sizes)


def _note_entry(graph: Graph, node: Node, args: Arguments, output: Tensor) -> None:
    """The data as the first layer gets it, after whatever prepares it."""
    for operand in args[:3]:
        if torch.is_tensor(operand) and graph.node_of(operand).is_data and not operand.is_sparse:
            by_channel = node.op == "convolution"
            values = operand.detach().movedim(1, -1) if by_channel else operand.detach()
            node.facts |= {"entry": values, "entry_output": rms(output)}
            return


def activations(_: Graph, node: Node, args: Arguments, output: Tensor) -> None:
    """Facts that need a look at the values."""
    if not node.learned or not output.numel() or not output.ndim:
        return
    values = output.detach()
    if node.op == "relu" and values.ndim > 1:
        by_channel = values.ndim > 3 or node.parents[0].op == "convolution"
        others = [n for n in range(values.ndim) if n != (1 if by_channel else values.ndim - 1)]
        alive = values.amax(others) > 0
        if values.numel() >= 8 * len(alive) and len(alive) > 3:
            node.facts["dead"] = 1 - float(alive.float().mean())
    elif node.op in ("tanh", "sigmoid"):
        centred = values if node.op == "tanh" else 2 * values - 1
        node.facts["saturated"] = float((centred.abs() > 0.99).float().mean())
    elif node.op in ("_softmax", "_log_softmax") and node.facts["size"] > 1:
        scores = args[0].detach()
        if scores.min() >= 0:
            totals = scores.sum(node.facts["axis"]).float()
            node.facts["of_probabilities"] = bool((totals - 1).abs().max() < 0.01)


def values(_: Graph, node: Node, args: Arguments, output: Tensor) -> None:
    """Every result, for a second look at a fault that is already known."""
    if output.layout is torch.strided and not output.is_nested:
        node.facts["value"] = output.detach().clone()
