"""What a backward pass is about to do, read from its graph."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from glassrun._recording.loaders import Pass
from glassrun._recording.source import Site
from glassrun._torch.private import graphs

# Keys of the notes that are left on nodes
SCALED, _ROOT, _CAST, _ALIVE = "glassrun.scaled", "glassrun.root", "glassrun.cast", "glassrun.alive"
_MOST_NODES = 50_000
_KEEP_THE_SCALE = ("MeanBackward0", "ToCopyBackward0", "CloneBackward0", "ViewBackward0")


class _Token:
    """It lives as long as the node that holds it."""


@dataclass(eq=False)
class Backward:
    site: Site
    number: int
    update: int  # How many came before it
    source: Pass | None  # Of the latest batch
    retains_graph: bool
    in_eval_mode: bool = False
    weights: set[int] = field(default_factory=set)
    nodes: int = 0
    reaches_inputs: bool = False  # As an attack or a saliency map does
    is_scaled: bool = False
    has_float16: bool = False
    has_stale_casts: bool = False
    repeats: int | None = None  # The number of an earlier pass whose loss is part of this one's
    factor: float | None = None  # By which a mean over the batch has been multiplied
    token: "weakref.ref[_Token] | None" = None
    has_orphans: bool = False  # It reaches parameters that no optimizer holds.
    weights_then: float = 0.0  # A figure that changes when the weights do
    users: set[int] = field(default_factory=set)  # The optimizers that have applied it

    def read(self, losses: list[Tensor], held: set[int]) -> None:
        roots = [one.grad_fn for one in losses if one.grad_fn is not None]
        nodes: list[Any] = list(roots)
        seen = set(nodes)
        for node in nodes:
            if (weight := getattr(node, "variable", None)) is not None:
                self._reach(weight, held)
            elif len(nodes) < _MOST_NODES:
                for earlier, _ in node.next_functions:
                    if earlier is not None and earlier not in seen:
                        seen.add(earlier)
                        nodes.append(earlier)
                if node.name() == "ToCopyBackward0":
                    self._read_cast(node)
        self.nodes = len(nodes)
        self.is_scaled = any(SCALED in node.metadata for node in nodes[:8])
        if len(roots) == 1 and losses[0].numel() == 1:
            self._read_loss(roots[0])

    def _reach(self, weight: Tensor, held: set[int]) -> None:
        self.weights.add(id(weight))
        if id(weight) not in held:
            self.has_orphans |= isinstance(weight, nn.Parameter)
            self.reaches_inputs |= not isinstance(weight, nn.Parameter)

    def _read_cast(self, node: Any) -> None:
        if hasattr(node.next_functions[0][0], "variable"):
            self.has_float16 |= graphs.gives_float16(node)
            self.has_stale_casts |= node.metadata.setdefault(_CAST, self.update) != self.update

    def _read_loss(self, root: Any) -> None:
        self.factor = _factor_of_mean(root)
        while SCALED in root.metadata or graphs.constant_factor(root) is not None:
            root = root.next_functions[0][0]
        terms = [root]
        for term in terms:
            self.repeats = term.metadata.get(_ROOT, self.repeats)
            if term.name() == "AddBackward0" and len(terms) < 16:
                terms += [earlier for earlier, _ in term.next_functions if earlier is not None]
        if not hasattr(root, "variable"):
            root.metadata[_ROOT] = self.number
            self.token = weakref.ref(root.metadata.setdefault(_ALIVE, _Token()))


def _factor_of_mean(node: Any, depth: int = 8) -> float | None:
    """Of a sum of terms, the largest."""
    factor, is_mean = 1.0, False
    while node is not None and not hasattr(node, "variable"):
        if node.name() == "AddBackward0" and depth and not is_mean:
            terms = [_factor_of_mean(earlier, depth - 1) for earlier, _ in node.next_functions]
            return factor * max(filter(None, terms)) if any(terms) else None
        is_mean = is_mean or graphs.takes_mean(node)
        if SCALED not in node.metadata and node.name() not in _KEEP_THE_SCALE:
            if (more := graphs.constant_factor(node)) is None:
                if node.name() in ("MulBackward0", "DivBackward0") and not is_mean:
                    return None
                break
            factor *= more
        node = node.next_functions[0][0]
    return factor if is_mean else None
