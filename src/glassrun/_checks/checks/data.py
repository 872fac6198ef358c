"""Data that is sorted, repeated or constant."""

import itertools
import random
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glassrun._checks import watchers
from glassrun._checks.batches import features_of, training_batches
from glassrun._checks.graph import Graph, Node
from glassrun._checks.lab import Lab
from glassrun._checks.registry import finds
from glassrun._checks.report import NotRun
from glassrun._data.readers.reader import InputReader, reading_of
from glassrun._torch.devices import CPU
from glassrun._torch.seeding import seed_globals


def _labels(lab: Lab) -> tuple[str, list[Tensor]]:
    """The name of the label, and its values in each batch."""
    lab.need_rows()
    main, rows = lab.first.main, lab.first.rows
    name = min(main.wanted.features)
    column = lab.sample.column(name)
    if len(main.wanted.features) == 1 and column[0].numel() == rows:
        return name, [one.flatten() for one in column]
    if main.per_row(rows) is None:
        raise NotRun("the rows have no single target each")
    return name, [seen.main.target.flatten().cpu() for seen in lab.seen]


def _agreement(labels: Tensor) -> float:
    """The chance that two of them are the same."""
    counts = labels.unique(return_counts=True)[1].double()
    return float((counts * (counts - 1)).sum() / max(1, len(labels) * (len(labels) - 1)))


@finds("sorted-data", unless=["identical-rows"])
def sorted_data(lab: Lab) -> str | None:
    name, batches = _labels(lab)
    labels = torch.cat(batches)
    if len(batches) < 2 or len(labels) < 24:
        raise NotRun("an epoch has a single batch, or very few rows")
    mend = "The model will chase whatever it saw last. Shuffle the training data in every epoch."
    if not lab.first.main.classes:
        steps = labels.double().diff()
        if len(labels.unique()) < 3 or ((steps < 0).any() and (steps > 0).any()):
            return None
        return (
            f"The data is sorted by {name} and not shuffled, in all {len(labels)} rows read. {mend}"
        )
    groups = batches if len(batches[0]) >= 4 else labels.split(8)
    within = float(np.mean([_agreement(one) for one in groups if len(one) > 1]))
    overall = _agreement(labels)
    if overall > 0.999 or (within - overall) / (1 - overall) < 0.4:
        return None
    return (
        f"The data is sorted by class and not shuffled: two rows of one batch have the same {name} "
        f"{within:.0%} of the time, and any two rows {overall:.0%}. {mend}"
    )


@finds("constant-labels", unless=["identical-rows"])
def constant_labels(lab: Lab) -> str | None:
    main = lab.first.main
    targets = [seen.main.target[seen.main.counted].flatten().cpu() for seen in lab.seen]
    if len(torch.cat(targets).unique()) > 1:
        return None
    name = min(main.wanted.features)
    if main.per_row(lab.first.rows) is not None:
        name, batches = _labels(lab)
        # The loss may spoil labels that vary, as by a cast, but sorted ones only begin alike.
        if len(torch.cat(batches[: len(targets)]).unique()) == 1:
            targets = batches
    labels = torch.cat(targets)
    if len(labels.unique()) > 1 or len(labels) < 16:
        return None
    perhaps_sorted = (
        "" if lab.sample.is_whole else " Or the data is sorted by class and not shuffled."
    )
    return (
        f"The labels are constant: all {len(labels)} targets that were read from {name} are "
        f"{float(labels[0]):g}, so there is nothing to learn. Look at how they are loaded, cast "
        f"or thresholded.{perhaps_sorted}"
    )


@finds("identical-rows")
def identical_rows(lab: Lab) -> str | None:
    lab.need_rows()
    names, data = lab.first.inputs, lab.setup.data
    if not names:
        raise NotRun("the model reads no tensor of the batch")
    keys, what = lab.sample.keys(names), " and ".join(sorted(names))
    rows, distinct = sum(map(len, keys)), sum(len(set(batch)) for batch in keys)
    # Few different rows are natural where each holds little, or where there are few examples.
    is_rich = any(len(features_of(lab.batch)[name][0].unique()) >= 8 for name in names)
    is_tiny = isinstance(data, InputReader) and reading_of(data).steps_per_epoch() < 1
    are_few = distinct == len(keys) or (is_rich and distinct <= rows / 4)
    if rows >= 4 * len(keys) and are_few and not is_tiny:
        return (
            f"The rows of a batch are identical: {what} holds {len(set(keys[0]))} distinct "
            f"rows among {len(keys[0])}. The dataset returns the same example for different "
            "indices. Look for an ignored index, a reused buffer, or a seed set for each item."
        )
    repeats = sum(old == new for old, new in itertools.pairwise(keys))
    on_purpose = isinstance(data, Sequence) and all(one is data[0] for one in data)
    is_full_batch = not lab.sample.is_whole and len(keys[0]) > 64
    if repeats >= max(2, len(keys) // 3) and not (on_purpose or is_full_batch):
        return (
            f"The same batch is repeated: {repeats} of {len(keys)} batches are identical to the "
            "one before. Look for an iterator that is started anew, a random seed that is reset, "
            "or workers that each yield the whole dataset or share one seed."
        )
    return None


@finds("misaligned-labels", unless=["identical-rows", "constant-labels"])
def misaligned_labels(lab: Lab) -> str | None:
    """An input that comes back in another epoch should bring the same label."""
    name, batches = _labels(lab)
    names = lab.first.inputs
    if not names or name in names or not lab.first.main.classes:
        raise NotRun("the targets are not classes of their own")
    keys = [key for batch in lab.sample.keys(names) for key in batch]
    known = dict(zip(keys, torch.cat(batches).tolist(), strict=False))
    if len(known) < 0.9 * len(keys):
        raise NotRun("many inputs are alike, and may rightly differ in their labels")
    again = lab.second_sample
    keys = [key for batch in again.keys(names) for key in batch]
    labels = torch.cat([one.flatten() for one in again.column(name)]).tolist()
    same = [known[key] == label for key, label in zip(keys, labels, strict=True) if key in known]
    if len(same) < 20 or np.mean(same) > 0.7:
        return None
    return (
        f"The labels are not aligned with the inputs: of {len(same)} inputs that were read twice, "
        f"{1 - np.mean(same):.0%} came with another {name}. Inputs and labels are shuffled "
        "separately. Shuffle them with one permutation."
    )


def _repeat(draws: list[Node], others: list[Node]) -> Node | None:
    """One of the draws, if all of them came out the same twice."""
    pairs = [(a.facts["drawn"], b.facts["drawn"]) for a, b in zip(draws, others, strict=False)]
    varied = sum(old.numel() for old, _ in pairs if len(old.unique()) > 1 or old.numel() == 1)
    same = all(torch.equal(old, new) for old, new in pairs)
    return draws[0] if same and varied >= 16 and len(draws) == len(others) else None


def _reseeds(lab: Lab) -> bool:
    """An InputReader hides what loading an example does to the global generators."""
    reader = lab.setup.data
    if not isinstance(reader, InputReader) or not reading_of(reader).by_example:
        return False
    if len(source := reading_of(reader).source) < 2:
        return False
    next_draws = []
    for number in range(2):
        seed_globals(number, CPU)
        example = source[number]
        if reader.map:
            reader.map(example, np.random.default_rng(number))
        next_draws.append((np.random.random(), random.random(), float(torch.rand(()))))
    return any(old == new for old, new in zip(*next_draws, strict=True))


@finds("repeated-randomness", unless=["identical-rows"])
def repeated_randomness(lab: Lab) -> str | None:
    mend = "A random seed is reset each time. Seed once, at the start of the program."
    if draws := lab.first.having("drawn"):
        again = lab.observe(lab.batch, training=True, awake=False, seed=1).having("drawn")
        if node := _repeat(draws, again):
            return (
                f"Every step draws the same random numbers in {node.place}, so the dropout mask "
                f"or the noise never changes. {mend}"
            )
    if not lab.can_read_again:
        return None
    reads: list[tuple[list[Node], Any, Any]] = []
    with closing(training_batches(lab.setup.data, lab.setup.seed, lab.device)) as batches:
        for _ in range(3):
            graph = Graph({}, {}, [watchers.settings])
            with graph.recording():
                if next(batches, None) is None:
                    return None
            drawn = [node for node in graph.nodes if "drawn" in node.facts]
            reads.append((drawn, np.random.random(), random.random()))
    old, new = reads[1:]  # The first read also shuffles.
    if _repeat(old[0], new[0]) or old[1] == new[1] or old[2] == new[2] or _reseeds(lab):
        return (
            "The augmentation is identical in every batch: reading two batches drew the same "
            f"random numbers. {mend} In an InputReader's transform, draw from context.generator."
        )
    return None
