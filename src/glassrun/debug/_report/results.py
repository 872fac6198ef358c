"""What the model makes of held-out data: its confusion matrix, or some of its text."""

import itertools
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from glassrun._data.readers.feeds import batches_once
from glassrun._runs.past import all_checkpoints
from glassrun._runs.weights import load_fitting
from glassrun._torch.distributed.processes import ALONE
from glassrun._torch.modules import evaluating
from glassrun._torch.seeding import seed_globals
from glassrun.debug._examples import Viewer
from glassrun.debug._measure import class_probabilities
from glassrun.debug._replay import Replay

_MOST_CLASSES_DRAWN, _MOST_CLASSES = 20, 5000


@dataclass
class Results:
    samples: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    counts: list[list[int]] = field(default_factory=list)  # [label][prediction]
    caption: str = ""


def results_of(replay: Replay) -> Results:
    """At the newest checkpoint, with the moving average if there is one."""
    replay.seek(max(all_checkpoints(replay.store), default=replay.last))
    replay.diverge()
    program, setup = replay.program, replay.program.setup
    if average := program.state().average:
        load_fitting(program.model, average)
    if setup.write_samples:
        seed_globals(0, program.device)
        with evaluating(program.model):
            return Results(samples=setup.write_samples(program.model))
    if setup.held_out is None:
        return Results()
    counts: Any = None
    with closing(batches_once(setup.held_out, ALONE, program.device)) as batches:
        for batch in itertools.islice(batches, setup.held_out_batches):
            found = class_probabilities(program, batch)
            if found is None or (size := found[0].size(1)) > _MOST_CLASSES:
                return Results()
            counts = np.zeros((size, size), np.int64) if counts is None else counts
            known = (found[1] >= 0) & (found[1] < size)
            np.add.at(counts, (found[1][known].numpy(), found[0][known].argmax(1).numpy()), 1)
    right, total = counts.trace(), counts.sum()
    caption = f"At step {replay.number:,}, {right:,} of {total:,} held-out examples are right."
    mistakes = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
    drawn = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES_DRAWN])
    if len(drawn) < len(counts):
        caption += f" These are the {len(drawn)} most confused of {len(counts)} classes."
    names = list(map(Viewer(setup).class_name, drawn.tolist()))
    return Results(classes=names, counts=counts[np.ix_(drawn, drawn)].tolist(), caption=caption)
