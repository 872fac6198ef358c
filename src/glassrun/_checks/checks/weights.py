"""Weights that never learn, because nothing connects them to the optimizer or the loss."""

from collections import Counter

import torch
from torch import Tensor, nn

from glassrun._checks.graph import LAYERS, PRODUCTS
from glassrun._checks.lab import Lab, Pass
from glassrun._checks.registry import finds, listed
from glassrun._checks.report import NotRun
from glassrun._checks.trial import trial_of
from glassrun._core.reachable import is_users
from glassrun._torch.clock import clock
from glassrun._torch.modules import named_weights

_ROUTING = {"topk", "argmax", "max", "sort", "multinomial"}
_STEPS = {"round", "sign", "floor", "ceil", "trunc"}


def _optimized(lab: Lab) -> set[Tensor]:
    return set(lab.optimized)


@finds("unregistered-weights")
def unregistered_weights(lab: Lab) -> str | None:
    known, paths = set(lab.model.parameters()) | _optimized(lab), lab.start.paths
    strays = [weight for weight in lab.first.gradients if weight not in known]
    if held := [paths[id(w)] for w in strays if paths.get(id(w), "").startswith("model.")]:
        return (
            f"{listed([name.removeprefix('model.') for name in held])} get a gradient but are not "
            "registered as parameters of the model, so the optimizer never updates them and no "
            "checkpoint holds them. Keep layers in an nn.ModuleList or nn.ModuleDict, not a plain "
            "Python list or dict, and wrap tensors in nn.Parameter."
        )
    strays = [weight for weight in strays if isinstance(weight, nn.Parameter)]
    if fresh := [weight for weight in strays if weight not in lab.awake.graph.weights]:
        return (
            f"A weight of shape {list(fresh[0].shape)} is created anew in every forward pass, in "
            f"{lab.first.graph.weights[fresh[0]].place}. It is not registered, so it stays random "
            "and is never trained. Create the layer once, in __init__."
        )
    # A second model in evaluation mode, such as a teacher, is meant to stay as it is.
    modules = (one for one in lab.start.objects if isinstance(one, nn.Module))
    resting = {w for part in modules if not part.training for w in part.parameters()}
    if lab.knows_optimizer and (outside := [weight for weight in strays if weight not in resting]):
        weight = outside[0]
        return (
            f"{paths.get(id(weight), 'A parameter')!r}, of shape {list(weight.shape)} and used in "
            f"{lab.first.graph.weights[weight].place}, gets a gradient but is neither registered "
            "in the model nor in the optimizer, so it is never updated. Make it a part of the "
            "model, give it to the optimizer, or freeze it."
        )
    return None


@finds("not-in-optimizer")
def not_in_optimizer(lab: Lab) -> str | None:
    if not lab.knows_optimizer:
        raise NotRun("no optimizer was given")
    trial, optimized = trial_of(lab), _optimized(lab)
    left_out = [k for k, w in lab.weights.items() if w not in optimized and k in trial.reached]
    if not (names := [name for name in left_out if not trial.moved[name]]):
        return None
    stale = any(w not in lab.first.graph.weights for w in optimized - set(lab.model.parameters()))
    replaced = "The optimizer holds weights that the model no longer has: was a layer replaced? "
    return (
        f"Some weights get a gradient but are not in any optimizer, and were not updated in "
        f"{len(trial.losses)} steps: {listed(names)}. "
        f"{replaced if stale else ''}"
        "Build the optimizer from all of model.parameters(), or freeze them with "
        "requires_grad_(False) if they should stay as they are."
    )


@finds("updated-twice")
def updated_twice(lab: Lab) -> str | None:
    if lab.setup.custom_update:
        raise NotRun("an update rule decides which optimizer steps")
    counts = Counter(lab.optimized)
    if not (names := [name for name, weight in lab.weights.items() if counts[weight] > 1]):
        return None
    return (
        f"{listed(names)} are in the optimizers more than once, so each step updates them twice. "
        "Remove the duplicates from the parameter lists."
    )


@finds("frozen-output", level="warning")
def frozen_output(lab: Lab) -> str | None:
    """A frozen backbone is usual. The reverse is what a wrong name or condition gives."""
    first = lab.first
    heads = [node for node in first.main.predicted.ancestors(stop=LAYERS) if node.op in PRODUCTS]
    weights = named_weights(lab.model).items()
    frozen = {
        k: first.graph.weights.get(w) for k, w in weights if w.ndim > 1 and not w.requires_grad
    }
    if len(heads) != 1 or len(frozen) != 1:
        return None
    ((name, node),) = frozen.items()
    if node is None or first.children.get(node) != heads:
        return None
    return (
        f"The output layer is frozen, while all the layers before it train: {name!r} has "
        "requires_grad=False, and is never updated. Unfreeze it, and if the wrong weights were "
        "frozen, freeze the layers before it."
    )


def _idle(lab: Lab) -> list[str]:
    """Weights that an optimizer holds, and that got no gradient in the trial."""
    trial, optimized = trial_of(lab), _optimized(lab)
    names = [k for k, w in lab.weights.items() if w in optimized and k not in trial.reached]
    return [name for name in names if not trial.moved[name]]


def _is_copy(lab: Lab, name: str) -> bool:
    """Whether it starts as the twin of a weight that trains, as a target network's does."""
    value = lab.start.value_of(lab.weights[name])
    others = (lab.start.value_of(lab.weights[other]) for other in trial_of(lab).reached)
    return any(one.shape == value.shape and torch.equal(one, value) for one in others)


@finds("cut-off-weights", unless=["term-without-gradient"])
def cut_off_weights(lab: Lab) -> str | None:
    first = lab.first
    nodes, needed = first.graph.weights, first.end.ancestors()
    names = [name for name in _idle(lab) if nodes.get(lab.weights[name]) in needed]
    if not names or all(_is_copy(lab, name) for name in names):
        return None
    cut = {lab.weights[name] for name in names}
    last = [weight for weight in nodes if weight in cut][-1]
    return (
        f"The loss depends on {listed(names)}, but no gradient reached them in "
        f"{len(trial_of(lab).losses)} steps, so they never learn. The graph is cut after "
        f"{nodes[last].place}: look for .detach(), .data, no_grad(), an argmax, a trip through "
        "NumPy, or activation checkpointing with use_reentrant=True. If they should be frozen, "
        "say so with requires_grad_(False)."
    )


@finds("unused-weights", unless=["cut-off-weights"])
def unused_weights(lab: Lab) -> str | None:
    first = lab.first
    nodes, needed = first.graph.weights, first.end.ancestors()
    names = [name for name in _idle(lab) if nodes.get(lab.weights[name]) not in needed]
    routes = any(
        node.op in _ROUTING and node.is_activation and node.module is not None
        for node in first.graph.nodes
    )
    trained = {_pattern(name) for name in trial_of(lab).reached}
    # An expert may wait for its turn, and a library's model may have parts for other tasks.
    excused = [k for k in names if (routes and _pattern(k) in trained) or _in_library(lab, k)]
    excused = names if clock.was_read else excused
    if excused:
        lab.notes.append(f"{listed(excused)} got no gradient in {len(trial_of(lab).losses)} steps.")
    if not (names := [name for name in names if name not in excused and not _is_copy(lab, name)]):
        return None
    use = next((nodes[lab.weights[name]] for name in names if lab.weights[name] in nodes), None)
    what = (
        f"They are used in {use.place}, but the result is thrown away or leaves the graph, as "
        "through .item() or NumPy."
        if use
        else "The forward pass never uses them: is a layer skipped, or another called in its place?"
    )
    if first.comparisons and not first.main.predicted.features:
        what += " The graph is cut there, and the prediction ignores the input or is detached."
    return (
        f"{listed(names)} got no gradient in {len(trial_of(lab).losses)} steps, so they never "
        f"learn. {what} Connect these unused weights to the loss, or remove them."
    )


def _pattern(name: str) -> str:
    return "".join(character for character in name if not character.isdigit())


def _in_library(lab: Lab, name: str) -> bool:
    """Whether the nearest module around a weight that is not PyTorch's own is a library's."""
    while name:
        name = name.rpartition(".")[0]
        home = type(lab.modules.get(name, lab.model)).__module__
        if not home.startswith("torch."):
            return not is_users(home)
    return False


@finds("identical-units")
def identical_units(lab: Lab) -> str | None:
    trial = trial_of(lab)
    matrices = {k: lab.start.value_of(w) for k, w in lab.weights.items() if w.ndim > 1}
    constant = [k for k, one in matrices.items() if one.numel() > 1 and one.min() == one.max()]
    stuck = [k for k in constant if k in trial.reached - trial.pushed and not matrices[k].any()]
    alike = [name for name in trial.alike if name in constant]
    # One layer of zeros is harmless, unless something else holds its gradient at zero.
    if not alike and not any(lab.awake.gradients.get(lab.weights[name]) for name in stuck):
        return None
    names = alike or stuck
    return (
        f"{listed(names)} are initialised to the constant {float(matrices[names[0]].max()):g}, and "
        f"after {len(trial.losses)} steps their units are still identical: each gets the same "
        "gradient, or zero, so nothing breaks the symmetry. Use a random initialisation. Of two "
        "factors, as in an adapter, only one may start at zero."
    )


def _waits_for_its_case(weight: Tensor, seen: Pass) -> bool:
    """As the embedding of a missing value does, where no value is missing."""
    users = seen.children.get(seen.graph.node_of(weight), ())
    return any(one.op == "where" and one.parents[0].is_data for one in users)


@finds(
    "zero-gradients",
    unless=["identical-units", "dead-units", "saturated-units", "loss-input", "early-reduction"],
)
def zero_gradients(lab: Lab) -> str | None:
    trial, awake = trial_of(lab), lab.awake
    idle = trial.reached - trial.pushed
    names = [k for k, w in lab.weights.items() if k in idle and w.ndim > 1]
    working = {_pattern(name) for name in trial.pushed}
    if any(node.op in _ROUTING for node in awake.used):
        names = [name for name in names if _pattern(name) not in working]
    names = [name for name in names if not awake.gradients.get(lab.weights[name])]
    names = [name for name in names if not _waits_for_its_case(lab.weights[name], awake)]
    if not names or clock.was_read or not trial.is_finite:
        return None
    steps = [node for node in awake.used if node.op in _STEPS and node.is_activation]
    cause = (
        f"The operation {steps[0].op!r} in {steps[0].place} is not differentiable: its gradient "
        "is zero everywhere. Use a smooth function, or a straight-through estimator."
        if steps
        else "Look for a factor or a mask of zero, inputs that are all zero, or a clamp."
    )
    return (
        f"The gradient of {listed(names)} was exactly zero in each of {len(trial.losses)} steps, "
        f"so they never learn. {cause}"
    )
