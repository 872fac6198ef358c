"""The model that a run gives its user, and its answers to the held-out examples."""

import itertools
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from glassrun._core.batch import Batch
from glassrun._core.program import Program, Setup
from glassrun._data.readers.examples import examples_of
from glassrun._data.readers.feeds import batches_once
from glassrun._runs.recorded import is_recording
from glassrun._runs.run import best_step_of
from glassrun._runs.store import Store
from glassrun._runs.weights import load_fitting
from glassrun._torch.distributed.processes import ALONE
from glassrun._torch.modules import GradientsOnDemand
from glassrun._torch.nested import cloned, tensors_in
from glassrun._torch.seeding import seed_globals
from glassrun._util.errors import GlassrunError
from glassrun.debug._answers import Answers, answers_to, joined, look_at, refuse_contrast
from glassrun.debug._errors.columns import columns_in
from glassrun.debug._measure import looking
from glassrun.debug._replay import Replay

_DRAWS = 6


def answering_step(store: Store, last: int) -> int:
    """The step of the weights that the run gives its user, of those that held examples out."""
    if is_recording(config := store.read_config()):
        return int(config["recording"].get("went_back_to") or last)
    return best_step_of(store, config) or max(store.checkpoints.steps(), default=0) or last


def become_answering(replay: Replay, step: int | None = None) -> int:
    """Give the program those weights, or with a `step`, finish the ones that it has."""
    if step is None:
        replay.seek(step := answering_step(replay.store, replay.last))
    replay.diverge()
    if replay.store.read_config().get("recording", {}).get("went_back_to") == 0:
        replay.remarks.add(
            "The script ended with weights that no step had, such as an average. This is about "
            "those of its last step."
        )
    if replay.program.setup.share_in_average:
        load_fitting(replay.program.model, replay.program.state().average or {})
    return step


def held_out_of(setup: Setup) -> Iterable[Any]:
    data = setup.held_out
    if data is None and setup.plain_held_out:
        data = setup.plain_held_out()
    if data is None:
        raise GlassrunError(
            "The run has no held-out data. A Trainer needs an Evaluator among its hooks, and a "
            "recorded script a second DataLoader, with val, eval, dev or test in its name."
        )
    return data


def numbered(data: Iterable[Any], device: torch.device) -> Generator[Batch]:
    """Examples that have no numbers are counted as they come."""
    if examples := examples_of(data):
        yield from examples.once(device)
        return
    first = 0
    with closing(batches_once(data, ALONE, device)) as batches:
        for batch in batches:
            yield Batch(batch.data, batch.rows, batch.rows, first + np.arange(batch.rows))
            first += batch.rows


def alone(data: Iterable[Any], numbers: list[int], device: torch.device) -> dict[int, Batch]:
    """Each as a batch of one row. Those that the data lacks are left out."""
    if examples := examples_of(data):
        batches = examples.alone([one for one in numbers if 0 <= one < examples.count], device)
        return {int(one.examples[0]): one for one in batches if one.examples is not None}
    found, last = dict[int, Batch](), max(numbers, default=-1)
    with closing(numbered(data, device)) as batches:
        for batch in batches:
            assert batch.drawn is not None
            found |= rows_of(batch, numbers)
            if batch.drawn[-1] >= last:
                break
    return found


def rows_of(batch: Batch, numbers: Iterable[int]) -> dict[int, Batch]:
    """Those of the examples that it holds, each as a batch of one row."""
    examples, wanted = [] if batch.examples is None else batch.examples.tolist(), set(numbers)
    return {
        number: batch.picked([row])._replace(drawn=np.array([number]))
        for row, number in enumerate(examples)
        if number in wanted
    }


def refuse_augmentation(program: Program, batch: Batch) -> None:
    """A script's held-out examples go through its training step, which must leave them alone."""
    given: dict[int, list[Tensor]] = {}
    for seed in range(_DRAWS if program.setup.loss_is_of_training else 0):

        def note(module: nn.Module, inputs: Any, seed: int = seed) -> None:
            given.setdefault(seed, cloned(tensors_in(inputs)))

        with register_module_forward_pre_hook(note), looking(program, lambda module: False):
            seed_globals(seed, program.device)
            GradientsOnDemand()(lambda: program.loss(batch._replace(data=cloned(batch.data))))
        if seed in given and not all(map(_are_same, given[0], given[seed])):
            raise GlassrunError(
                "The script's step changes each batch at random before the model sees it, so it "
                "cannot score held-out examples. Put those lines under `if model.training:`. The "
                "recording stays valid."
            )


def _are_same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(a.isclose(b, equal_nan=True).all())


def answers_of(program: Program, data: Iterable[Any], most: int | None = None) -> Answers:
    """To the first `most` batches of the data."""
    parts: list[Answers] = []
    with closing(numbered(data, program.device)) as batches:
        for batch in itertools.islice(batches, most):
            loss, call = look_at(program, batch)
            if not parts:
                refuse_contrast(program, batch, call)
                refuse_augmentation(program, batch)
            parts.append(part := answers_to(program, batch, loss, call))
            part.columns = columns_in(batch, program.setup, part.feature)
    if not parts:
        raise GlassrunError("The held-out data yields no batches.")
    return joined(parts)
