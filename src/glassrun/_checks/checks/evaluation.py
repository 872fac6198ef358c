"""Training and evaluation that disagree."""

import math

import torch
from torch import Tensor

from glassrun._checks.batches import features_of
from glassrun._checks.checks.leaks import changed, predictions
from glassrun._checks.graph import COPIES, DRAWS, Node
from glassrun._checks.lab import Lab, Pass
from glassrun._checks.registry import finds
from glassrun._checks.report import NotRun
from glassrun._checks.watchers import rms


def _is_regulariser(node: Node, seen: Pass) -> bool:
    """Dropout and added noise are. A sample that the model scales itself, as in a VAE, is not."""
    if "dropped" in node.facts:
        return True
    if node.op not in DRAWS or node.module is None or not seen.comparisons:
        return False
    if any(node in one.wanted.ancestors() for one in seen.comparisons):
        return False
    if seen.main.wanted.features <= seen.main.predicted.features:
        return False  # Corrupting the input is the task.
    is_noise = node.op in ("randn", "randn_like", "normal")
    while following := seen.children.get(node):
        meets_data = any(one.features for one in following[0].parents if one is not node)
        if meets_data or following[0].learned:
            return meets_data and following[0].op == ("add" if is_noise else "mul")
        node = following[0]
        if node.op not in {"mul", "div", "gt", "lt", "ge", "le", *COPIES}:
            break
    return False


@finds("random-evaluation")
def random_evaluation(lab: Lab) -> str | None:
    seen = lab.evaluated
    nodes = [node for node in seen.used if node.module is not None and _is_regulariser(node, seen)]
    if not nodes:
        return None
    again = lab.observe(lab.batch, seed=1)
    pairs = zip(predictions(seen), predictions(again), strict=False)
    if seen.loss == again.loss and not any(changed(old, new).any() for old, new in pairs):
        return None
    what = "Dropout" if "dropped" in nodes[0].facts else "Random noise or dropout"
    return (
        f"{what} stays active in evaluation mode, in {nodes[0].place}: after model.eval(), two "
        f"passes over one batch gave different outputs, and losses of {seen.loss:.5g} and "
        f"{again.loss:.5g}. Pass training=self.training to F.dropout, or use nn.Dropout as a "
        "registered submodule, and draw noise only if self.training."
    )


@finds("training-mode")
def training_mode(lab: Lab) -> str | None:
    return _trains_in_evaluation_mode(lab) or _scale_follows_mode(lab) or _poor_batch_norm(lab)


def _trains_in_evaluation_mode(lab: Lab) -> str | None:
    calls = lab.first.graph.calls
    if not calls or any(call.training for call in calls):
        return None
    for path, module in lab.modules.items():
        if hasattr(module, "running_mean") or getattr(module, "p", False):
            return (
                "The model is in evaluation mode during training, so dropout is off and batch "
                f"norm never updates its statistics, as in {path!r}. Something in the loss calls "
                "model.eval(), and not model.train() after it. Take that call out, or call "
                "model.train() before the pass that is trained."
            )
    return None


def _scale_follows_mode(lab: Lab) -> str | None:
    entries = zip(lab.awake.having("entry")[:1], lab.evaluated.having("entry"), strict=False)
    for ours, theirs in entries:
        old, new = ours.facts["entry"].float(), theirs.facts["entry"].float()
        is_augmented = any(
            n.op in DRAWS for n in lab.first.graph.nodes[: lab.awake.graph.nodes.index(ours)]
        )
        if not is_augmented and not 0.6 < (rms(old) + 1e-9) / (rms(new) + 1e-9) < 1 / 0.6:
            return (
                "The inputs are prepared differently in training and evaluation mode: a batch "
                f"reaches {ours.place} at a scale of {rms(old):.3g} in training, and "
                f"{rms(new):.3g} after model.eval(). Normalise them whatever self.training is."
            )
    return None


def _poor_batch_norm(lab: Lab) -> str | None:
    first = lab.first
    for node in first.having("by_batch"):
        if not node.facts["by_batch"]:
            continue
        module = lab.module_of(node)
        momentum = getattr(module, "momentum", None)
        if (
            momentum is not None
            and not 1e-4 < momentum < 0.85
            and getattr(module, "running_mean", None) is not None
        ):
            effect = "hardly move" if momentum < 0.5 else "are those of the last batch alone"
            usual = 1 - momentum if 0.5 < momentum < 0.9999 else 0.1  # Other libraries give 1 - it.
            return (
                f"The batch norm in {node.place} has a momentum of {momentum:g}, so its running "
                f"statistics {effect}, and evaluation will disagree with training. In PyTorch the "
                f"momentum is the weight of the new batch: use momentum={usual:.2g}."
            )
        rows = first.rows // lab.setup.microbatches // lab.processes
        if node.facts["values"] * rows / first.rows < 4 and first.rows >= rows > 0:
            return (
                f"The batch norm in {node.place} takes its statistics from a batch of only {rows} "
                "rows, which is mostly noise, and evaluation will disagree with training. Use "
                "larger batches, or layer or group norm."
            )
    return None


@finds("split-overlap", unless=["identical-rows"])
def split_overlap(lab: Lab) -> str | None:
    held_out, names = lab.eval_sample, lab.first.inputs
    lab.need_rows()
    if not names or not names <= features_of(held_out.batches[0]).keys():
        raise NotRun("the evaluation batches have other features")
    trained = [key for keys in lab.sample.keys(names) for key in keys]
    scored = [key for keys in held_out.keys(names) for key in keys]
    known = set(trained)
    shared = sum(key in known for key in scored)
    # Where few inputs are possible, any two samples share some. The training rows show how many.
    once = sum(count == 1 for count in torch.tensor(trained).unique(return_counts=True)[1].tolist())
    by_chance = 1 - once / len(trained) if lab.sample.is_whole or once else 1
    # Rows of many different real numbers never meet by chance, so their repeats are oversampling.
    rows = (features_of(lab.batch)[name][0] for name in names)
    if any(row.is_floating_point() and len(row.frac().unique()) >= 6 for row in rows):
        by_chance = 0
    if shared < 3 or shared / len(scored) < 0.02 + 2 * by_chance:
        return None
    return (
        f"The training and evaluation data overlap: {shared} of {len(scored)} evaluation examples "
        f"({shared / len(scored):.0%}) are also among the {len(trained)} training examples that "
        "were read. This leak makes the evaluation look better than it is. Remove the "
        "duplicates from the evaluation data, and split the data before any oversampling."
    )


def _entries(passes: list[Pass]) -> Tensor:
    """What the first layer got, as [rows, positions, features]."""
    parts = []
    for seen in passes:
        entries = (node.facts["entry"] for node in seen.having("entry"))
        real = next((one for one in entries if one.is_floating_point()), None)
        if real is None or real.numel() % (seen.rows * real.size(-1)):
            raise NotRun("no layer takes real-valued inputs")
        values = real.float().cpu()
        parts.append(values.reshape(seen.rows, -1, values.size(-1)))
    return torch.cat([one[:, : min(part.size(1) for part in parts)] for one in parts])


def _labels(passes: list[Pass]) -> Tensor | None:
    found = [s.main.per_row(s.rows) if s.comparisons and s.main.classes else None for s in passes]
    return None if any(one is None for one in found) else torch.cat(found).cpu()  # type: ignore[arg-type]


@finds("split-mismatch", unless=["sorted-data", "identical-rows", "constant-labels"])
def split_mismatch(lab: Lab) -> str | None:
    held_out = lab.seen_in_evaluation
    lab.need_rows()
    trained, scored = _entries(lab.seen), _entries(held_out)
    labels, wanted = _labels(lab.seen), _labels(held_out)
    # Evaluation data is often sorted, and then its first rows hold only some of the classes.
    alike = trained if labels is None or wanted is None else trained[torch.isin(labels, wanted)]
    if min(len(alike), len(scored)) < 16:
        raise NotRun("there are too few rows to compare")
    levels = scored.mean((1, 2))
    if wanted is None and levels.diff().std() < 0.6 * levels.std():
        raise NotRun("the evaluation rows follow a series, whose level may drift")
    everything = (alike.flatten(1)[..., None], scored.flatten(1)[..., None], "", 0.75, 1.7)
    is_partial = not lab.eval_sample.is_whole or len(held_out) < len(lab.eval_sample.batches)
    each = (alike, scored, " in feature {}", 3.0 if is_partial else 1.5, 4.0)
    for ours, theirs, which, most_shift, most_ratio in (everything, each):
        if (column := _shifted(ours, theirs, most_shift, most_ratio)) is not None:
            old, new = ours[..., column], theirs[..., column]
            return (
                "The inputs are prepared differently for training and evaluation: at the first "
                f"layer{which.format(column)}, their mean and deviation are {old.mean():.3g} and "
                f"{old.std():.3g} in training, but {new.mean():.3g} and {new.std():.3g} in "
                "evaluation. Apply the same preprocessing and normalisation to both splits."
            )
    if labels is None or wanted is None or trained.shape[1:] != scored.shape[1:]:
        return None
    return _other_labels(trained.flatten(1), labels, scored.flatten(1), wanted)


def _shifted(ours: Tensor, theirs: Tensor, most_shift: float, most_ratio: float) -> int | None:
    """A feature whose mean or spread differs by more than these, and by more than chance."""
    sides = ours, theirs
    means = [one.mean((0, 1)) for one in sides]
    error = sum(one.mean(1).var(0) / len(one) for one in sides) ** 0.5
    deviations = torch.stack([one.std((0, 1)) for one in sides])
    shift = (means[0] - means[1]).abs()
    moved = (shift > most_shift * deviations.mean(0)) & (shift > 6 * error + 1e-6)
    # Outliers change a deviation, and leave the quartiles alone.
    flat = [one.flatten(0, 1)[:: 1 + one.size(0) * one.size(1) // 100_003] for one in sides]
    ranges = torch.stack([one.quantile(0.85, 0) - one.quantile(0.15, 0) for one in flat])
    ratios = [one.amax(0) / one.amin(0) for one in (deviations, ranges)]
    slack = 1 + 3 / min(len(ours), len(theirs)) ** 0.5 / ours.size(1) ** 0.25
    scaled = (torch.minimum(*ratios) > most_ratio * slack**0.5) & (ranges.amin(0) > 0)
    found = (moved | scaled).nonzero().flatten()
    return int(found[0]) if len(found) else None


def _nearest_mean(
    known: Tensor, labels: Tensor, rows: Tensor, truth: Tensor
) -> tuple[float, float]:
    """The balanced accuracy of the nearest class mean, and a bound on its standard error."""
    classes = labels.unique()
    # One wild row would drag its class's mean away, so the far ones are pulled in.
    offsets = known - known.median(0).values
    distances = offsets.norm(dim=1, keepdim=True)
    if limit := 3 * distances.quantile(0.9):
        known = known - offsets * (1 - limit / distances).clamp_min(0)
    centres = torch.stack([known[labels == one].mean(0) for one in classes])
    right = classes[torch.cdist(rows, centres).argmin(1)] == truth
    shares = torch.stack([right[truth == one].float().mean() for one in classes])
    counts = (truth[:, None] == classes).sum(0)
    return float(shares.mean()), float((0.25 / counts).sum().sqrt() / len(classes))


def _other_labels(trained: Tensor, labels: Tensor, scored: Tensor, wanted: Tensor) -> str | None:
    """What is learned from half of one split should hold in its other half and the other split."""
    classes = len(labels.unique())
    if not 2 <= classes <= len(labels) // 12:
        return None
    ours, error = _nearest_mean(trained[::2], labels[::2], trained[1::2], labels[1::2])
    theirs, other_error = _nearest_mean(trained[::2], labels[::2], scored, wanted)
    if ours - theirs > max(0.3, 4 * math.hypot(error, other_error)):
        return (
            "The labels mean something else in evaluation than in training: the nearest class mean "
            f"gets {ours:.0%} of unseen training rows right, and {theirs:.0%} of evaluation rows. "
            "The splits number their classes differently, or their inputs are prepared "
            "differently, as with another order of columns. Use one mapping and one preprocessing."
        )
    alone, other_error = _nearest_mean(scored[::2], wanted[::2], scored[1::2], wanted[1::2])
    if (
        alone - ours > max(0.25, 3.5 * math.hypot(error, other_error))
        and ours < 1 / classes + 3 * error
    ):
        return (
            "The training labels are not aligned with their inputs: the nearest class mean gets "
            f"{ours:.0%} of unseen training rows right, which is chance, and within the evaluation "
            f"data {alone:.0%}. Were inputs and labels shuffled separately, or offset by a row?"
        )
    return None
