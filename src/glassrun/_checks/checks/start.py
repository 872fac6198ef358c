"""A bad start: the scale of the inputs, the first loss, and how signals pass through the layers."""

import math
from typing import Any

import torch

from glassrun._checks.comparisons import feeding_layers
from glassrun._checks.graph import COPIES, LAYERS, PRODUCTS, Node
from glassrun._checks.lab import Lab
from glassrun._checks.registry import finds
from glassrun._checks.report import NotRun
from glassrun._checks.trial import trial_of
from glassrun._checks.watchers import rms

_AFFINE = {
    *("addmm", "mm", "bmm", "convolution", "add", "sub", "mul", "div", "mean", "sum", "cat"),
    *("avg_pool2d", "_adaptive_avg_pool2d", "batch_norm", *COPIES),
}
_SCALES = ["input-scale", "first-loss"]


@finds("input-scale")
def input_scale(lab: Lab) -> str | None:
    entries = [n for n in lab.first.having("entry") if n.facts["entry"].is_floating_point()]
    if not entries:
        raise NotRun("no layer takes real-valued inputs")
    for node in entries[:8]:
        # A picture's pixels share one scale, which BatchNorm takes out again.
        users = lab.first.children.get(node, ())
        if node.facts["entry"].ndim == 4 and users and all(k.facts.get("by_batch") for k in users):
            continue
        values = node.facts["entry"].float()
        values = values.reshape(-1, values.size(-1))
        sizes, name = values.square().mean(0).sqrt(), " and ".join(sorted(node.features))
        span = f"from {float(values.min()):.4g} to {float(values.max()):.4g}"
        if sizes.max() > 40 and node.facts["entry_output"] > 5:
            largest, usual = float(sizes.max()), float(sizes.median())
            uneven = f" Feature {int(sizes.argmax())} has a size of {largest:.3g}, and the "
            uneven += f"median feature {usual:.3g}."
            return (
                f"The inputs are not normalised: {name} reaches {node.place} with values {span}."
                f"{uneven * (largest > 10 * usual)} Inputs of this scale swamp the first layer "
                "and make the gradients huge. Standardise each feature, or divide pixels by 255."
            )
        is_faint = node.facts["entry_output"] < 1 and values.any()
        if values.abs().max() < 0.01 and is_faint and len(entries) == 1:
            return (
                f"The scale of the inputs is tiny: {name} reaches {node.place} with values {span}, "
                "so the layer barely responds. Were they normalised twice, as by dividing by 255 "
                "again? Scale them only once, or standardise them to a deviation near 1."
            )
    return None


@finds("first-loss", unless=["input-scale", "loss-input", "broadcast", "target-range"])
def first_loss(lab: Lab) -> str | None:
    first = lab.first
    main = first.main
    mend = (
        "The initial weights are too large, or the activations explode from layer to layer. Use "
        "a smaller initialisation, above all in the last layer, and check any scale or temperature."
    )
    if main.kind == "values":
        size, wanted = rms(main.prediction), rms(main.target)
        if size < 30 * max(1.0, wanted):
            return None
        return (
            f"The first loss is {first.loss:.4g}: the outputs start at a size of {size:.3g}, and "
            f"the targets have {wanted:.3g}. {mend}"
        )
    chance = math.log(main.classes)
    if not main.entropy > 2 * chance + 2:
        return None
    message = (
        f"The initial loss is far above chance: the cross-entropy is {main.entropy:.3g}, where a "
        f"uniform guess among {main.classes} classes gives {chance:.3g}. The logits are large "
        f"and confidently wrong. {mend}"
    )
    heads = [node for node in main.predicted.ancestors(stop=LAYERS) if node.op in PRODUCTS]
    tables = {node.parents[0] for node in first.used if node.op == "embedding"}
    # PyTorch's default embeddings do this to a tied output layer, and training soon recovers.
    if any(parent in tables for head in heads for parent in head.parents):
        lab.notes.append(message)
        return None
    return message


@finds("dead-units", unless=[*_SCALES, "identical-units", "identical-rows"])
def dead_units(lab: Lab) -> str | None:
    nodes = [node for node in lab.first.having("dead") if node.module is not None]
    woken = {(node.module, node.line) for node in trial_of(lab).dead if node.facts["dead"] < 0.5}
    for node in nodes:
        if node.facts["dead"] >= 0.85 and (node.module, node.line) not in woken:
            return (
                f"{node.facts['dead']:.0%} of the ReLU units in {node.place} are dead: they give "
                f"zero for all {lab.first.rows} rows of the first batch, so no gradient passes "
                "them. Look for a negative bias or a bad initialisation in the layer before."
            )
    return None


@finds("saturated-units", unless=[*_SCALES, "identical-units"])
def saturated_units(lab: Lab) -> str | None:
    places: dict[tuple[str, str], list[float]] = {}
    for node in lab.first.having("saturated"):
        places.setdefault((node.op, node.place), []).append(node.facts["saturated"])
    hidden = feeding_layers(lab.first.graph, lab.first.used)
    inner = {(node.op, node.place) for node in lab.first.having("saturated") if node in hidden}
    for (op, place), shares in places.items():
        if (share := sum(shares) / len(shares)) > 0.6 and (op, place) in inner:
            return (
                f"{share:.0%} of the {op} activations in {place} are saturated on the first "
                "batch, so their gradients vanish. The weights before them are initialised too "
                "large, or their inputs need normalising."
            )
    return None


@finds("vanishing-gradients", unless=[*_SCALES, "dead-units", "saturated-units", "zero-gradients"])
def vanishing_gradients(lab: Lab) -> str | None:
    seen = lab.awake
    names: dict[Any, str] = {weight: name for name, weight in lab.weights.items()}
    layers = [w for w, norm in seen.gradients.items() if w in names and w.ndim > 1 and norm]
    # A network beside the last one, as an actor is beside its critic, has a scale of its own.
    users = seen.children.get(seen.graph.weights[layers[-1]], ()) if layers else ()
    before = {one for user in users for one in user.ancestors()}
    norms = [(names[w], seen.gradients[w]) for w in layers if seen.graph.weights[w] in before]
    if len(norms) < 3:
        raise NotRun("fewer than three layers in a row train")
    # Branches may start small on purpose, so long as the gradient gets to the first layers.
    name, small = max(norms[: 1 + (len(norms) > 12)], key=lambda entry: entry[1])
    last, large = norms[-1]
    if small > 1e-4 * large:
        return None
    return (
        f"The gradients vanish on their way back through {len(norms)} layers: their norm is "
        f"{large:.2g} at {last!r} and {small:.2g} at {name!r}, so the early layers hardly learn. "
        "Use ReLU in place of sigmoid, with an initialisation that keeps the signal's size, such "
        "as kaiming_normal_. Or add normalisation layers or residual connections."
    )


@finds(
    "ignored-input",
    unless=[
        *("input-scale", "vanishing-gradients", "identical-units", "identical-rows", "loss-input"),
        *("broadcast", "unused-weights"),
    ],
)
def ignored_input(lab: Lab) -> str | None:
    seen = lab.awake
    main = seen.main
    lab.need_rows()
    if seen.rows < 4 or len(main.prediction) % seen.rows:
        raise NotRun("the predictions cannot be told apart by row")
    # Until BatchNorm has gathered its statistics, a deep model's signal fades in evaluation.
    has_statistics = any(node.facts["by_batch"] for node in seen.having("by_batch"))
    rows = (seen if has_statistics else lab.evaluated).main.prediction.reshape(seen.rows, -1)
    varies = rms(rows - rows[:1]) > 1e-6 * rms(rows)
    if (varies and main.predicted.features) or not main.target.float().std():
        return None
    return (
        f"The model ignores its input: the prediction that reaches {main.node.place} does not "
        f"depend on it, for any of {seen.rows} different rows. Look for an input that is "
        "overwritten, multiplied by zero, or normalised away over an axis of size 1."
    )


@finds("linear-network", level="warning")
def linear_network(lab: Lab) -> str | None:
    seen = lab.evaluated
    squashing = {"_log_softmax", "_softmax", "sigmoid", "log", *COPIES}
    end = seen.main.predicted.source(squashing)
    ancestors = end.ancestors()
    path = [node for node in seen.used if node in ancestors and node.is_activation]
    if any(not _is_affine(node) for node in path):
        return None
    layers = [node for node in path if node.op in PRODUCTS]
    chain = [node for node in layers if node is layers[0] or layers[0] in node.ancestors()]
    frozen = any(not w.requires_grad for w, node in seen.graph.weights.items() if node in ancestors)
    if len(chain) < 2 or frozen or "entry" not in chain[0].facts:
        return None
    widths = [math.prod(node.shape) for node in chain]
    if min(widths[:-1]) < min(chain[0].facts["entry"].numel(), widths[-1]):
        return None  # A bottleneck is a purpose of its own.
    return (
        f"There is no nonlinearity between the {len(chain)} layers from {chain[0].place} to "
        f"{chain[-1].place}, so the network collapses to a single linear map. Put an activation "
        "function, such as ReLU, between them, and make sure that its result is used."
    )


def _is_affine(node: Node) -> bool:
    varying = [parent for parent in node.parents if parent.features]
    return node.op in _AFFINE and (node.op in ("add", "sub", "cat") or len(varying) == 1)


@finds("heavy-dropout", level="warning")
def heavy_dropout(lab: Lab) -> str | None:
    for node in lab.first.having("dropped"):
        multiplies = {one.op for one in lab.first.children.get(node, ())} & {"div", "mul"}
        if (share := node.facts["dropped"]) > 0.85 and (multiplies or node.op != "bernoulli"):
            return (
                f"The dropout in {node.place} zeroes {share:.0%} of the activations, which leaves "
                f"little to learn from. In PyTorch p is the probability to drop, not to keep: "
                f"was p={1 - share:.2g} meant?"
            )
    return None


@finds(
    "cannot-fit",
    unless=[
        *("ignored-input", "first-loss", "zero-gradients", "cut-off-weights", "loss-sign"),
        *("unregistered-weights", "heavy-dropout", "saturated-units"),
    ],
)
def cannot_fit(lab: Lab) -> str | None:
    if lab.first.main.kind == "values" or lab.setup.custom_update:
        raise NotRun("only a classifier with the plain update is sure to fit a few rows")
    if trial_of(lab).loss_after < 0.9 * lab.first.loss:
        return None
    if lab.steps < 50:
        raise NotRun("the model is too costly, or the run too short, to be fitted here")
    few = lab.few
    before, best = lab.observe(few, training=True, awake=False).main.entropy, math.inf
    for rate in (1e-2, 1e-3):
        lab.reset()
        optimizer = torch.optim.Adam(lab.weights.values(), rate)
        for _ in range(lab.steps):
            lab.backward(few)
            optimizer.step()
            optimizer.zero_grad()
        after = lab.observe(few, training=True, reset=False)
        if (best := min(best, after.main.entropy)) < 0.95 * before or before < 0.1:
            return None
    return (
        f"The model cannot overfit one small batch: {lab.steps} steps of Adam on {after.rows} rows "
        f"took the cross-entropy from {before:.3g} only to {best:.3g}. Something between the "
        "input and the loss limits the outputs or loses the signal, or a penalty outweighs it."
    )
