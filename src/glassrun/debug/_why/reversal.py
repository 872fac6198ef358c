"""Takes a run's steps backwards, and adds up what each example did to one loss."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from glassrun._core.batch import Batch
from glassrun._core.snapshot import Snapshot
from glassrun._torch.clock import at_step
from glassrun._torch.nested import cloned, tensors_in
from glassrun._util.errors import GlassrunError
from glassrun._util.progress import Progress
from glassrun.debug._replay import Replay
from glassrun.debug._why.response import Responses
from glassrun.debug._why.updates import RULES, Group, Pulls, Update, groups_of

MOST_BYTES_IN_MEMORY, _MOST_BYTES_ON_DISK, _MOST_MARKS = 512 << 20, 4 << 30, 256
_BYTES_OF_A_STEP = 16_000  # For its objects, and the generators' state


class _Step(NamedTuple):
    number: int
    batch: Batch
    seed: Callable[[nn.Module, Snapshot], None]
    updates: list[Update]
    norm: float  # Of its gradient, before clipping


class Reversal:
    """`pulls` is the loss's gradient after the `last` step, for each parameter group.

    Each example gets a sum of *gradient products*, for which those stay as they are, and each step
    counts as plain gradient descent that goes as far as it did. With `differentiates` it gets a
    second score, for which they are taken back through each update.
    """

    def __init__(
        self, replay: Replay, last: int, pulls: list[Tensor], differentiates: bool
    ) -> None:
        self._replay, self._last, self._differentiates = replay, last, differentiates
        self._share = replay.program.setup.share_in_average if differentiates else None
        self._target, self._on_average = pulls, [one.clone() for one in pulls]
        self._pulls = [torch.zeros_like(one) for one in pulls] if self._share else self._on_average
        self._own: list[Pulls] = [{} for _ in pulls]
        self._responses = Responses(replay.program)
        self._scores, self._uses = np.zeros((1 + differentiates, 0)), np.zeros(0, np.int64)
        self.first = last + 1  # The earliest step that has been taken back

    def scores(self, after: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """By example: its scores, and the number of steps since `after` that it was in."""
        replay, self._after = self._replay, after
        replay.seek(after)
        batch = sum(one.nbytes for one in tensors_in(replay.batch().data))
        size = 4 * sum(one.nbytes for one in self._pulls) + batch + _BYTES_OF_A_STEP
        saved = size + sum(one.nbytes for one in replay.program.model.parameters())
        self._held = max(1, MOST_BYTES_IN_MEMORY // size)
        self._parts = min(max(2, _MOST_BYTES_ON_DISK // saved), _MOST_MARKS)
        with Progress(0, self._last - after, doing="going back") as self._progress:
            self._reverse(after, self._last)
        return self._scores, self._uses

    def _reverse(self, after: int, last: int) -> None:
        """Steps that do not fit in memory are cut into parts, with a checkpoint before each."""
        if last - after <= self._held:
            self._take_back(self._taken(after, last))
            return
        stride = max(self._held, -(-(last - after) // self._parts))
        starts = range(after, last, stride)
        for start in starts:
            self._replay.seek(start)
            self._replay.mark()
        for start in reversed(starts):
            if self.first == (end := min(last, start + stride)) + 1:
                self._reverse(start, end)
            if start > after:
                self._replay.unmark(start)

    def _taken(self, after: int, last: int) -> list[_Step]:
        """Only those since the trained weights last became other ones."""
        replay, steps = self._replay, list[_Step]()
        replay.seek(after)
        while replay.number < last:
            batch, program = replay.batch(), replay.program
            if batch.examples is None:
                raise GlassrunError(
                    f"The examples of step {replay.number + 1} have no numbers. That takes an "
                    "InputReader, or a DataLoader over a dataset with a length."
                )
            kept = batch._replace(data=cloned(batch.data))
            seed, groups = program.seeder(quickly=True), groups_of(program)
            updates, norm = self._update(batch, groups)
            program.between_steps()
            steps.append(_Step(replay.number, kept, seed, updates, norm))
            if not self._fits(groups):
                steps.clear()
        return steps if self._fits(groups_of(replay.program)) else []

    def _fits(self, groups: list[Group]) -> bool:
        sizes = [sum(one.numel() for one in group.weights) for group in groups]
        return sizes == [len(one) for one in self._pulls]

    def _update(self, batch: Batch, groups: list[Group]) -> tuple[list[Update], float]:
        """Take the next step. One that is not applied has no updates."""
        before, seen = [group.flat(group.weights) for group in groups], {}

        def note(optimizer: Optimizer, *_: Any) -> None:
            for place, group in enumerate(groups):
                if group.optimizer is optimizer:
                    gradient = group.flat(one.grad for one in group.weights)
                    seen[place] = dict(group.settings), gradient

        with ExitStack() as hooks:
            for optimizer in self._replay.program.optimizers:
                hooks.enter_context(optimizer.register_step_pre_hook(note))
            result = self._replay.update(batch)
        updates = []
        for place, (group, weights) in enumerate(zip(groups, before, strict=True)):
            settings, gradient = seen.get(place) or ({}, torch.zeros_like(weights))
            is_ruled = self._differentiates and settings
            state = RULES[type(group.optimizer)].state(group) if is_ruled else []
            rate = (group.flat(group.weights) - weights).norm() / gradient.norm()
            updates.append(Update(settings, weights, gradient, state, rate.nan_to_num(0, 0, 0)))
        return updates if result.applied else [], float(result.gradient_norm)

    def _take_back(self, steps: list[_Step]) -> None:
        self._replay.diverge()
        program = self._replay.program
        groups, start = groups_of(program), Snapshot.of_forward_pass(program.model)
        examples, slopes = [], []
        while steps:
            step = steps.pop()

            def prepare(step: _Step = step) -> None:
                start.restore()
                step.seed(program.model, Snapshot())

            if step.updates:
                weights = [one.weights for one in step.updates]
                each = zip(self._target, step.updates, strict=True)
                share = self._share_of_products(step.number)
                directions = [[pull * (update.rate * -share) for pull, update in each]]
                directions += [self._on_gradient(step, groups)] if self._differentiates else []
                with at_step(step.number):
                    own, bends = self._responses(step.batch, groups, weights, directions, prepare)
                for pull, bend in zip(self._pulls, bends, strict=False):
                    pull += bend
                examples.append(step.batch.examples)
                slopes.append(own)
            self.first = step.number
            self._progress.show(self._last + 1 - step.number)
        start.restore()
        if slopes:
            self._add(np.concatenate(examples), torch.cat(slopes, 1).cpu().numpy())  # type: ignore[arg-type]

    def _share_of_products(self, number: int) -> float:
        """Beside the scores, they look for what taught the answer first, so early steps weigh more.

        Later, whatever lies near the answer pulls both ways.
        """
        left = (self._last + 1 - number) / (self._last - self._after)
        return left if self._differentiates else 1.0

    def _on_gradient(self, step: _Step, groups: list[Group]) -> list[Tensor]:
        """The pull on the step's gradient, as that was before clipping."""
        share = self._share(step.number) if self._share else 0
        found = []
        each = groups, step.updates, self._pulls, self._on_average, self._own
        for group, update, pull, on_average, own in zip(*each, strict=True):
            if share:
                pull.add_(on_average, alpha=share)
                on_average *= 1 - share
            back = RULES[type(group.optimizer)].back
            found.append(back(group, update, pull, own) if update.settings else pull * 0)
        if not self._replay.program.setup.clips:
            return found
        pairs = [(one, update.gradient) for one, update in zip(found, step.updates, strict=True)]
        norm = sum(float(gradient.dot(gradient)) for _, gradient in pairs) ** 0.5
        if not 0 < norm < 0.999 * step.norm:
            return found
        along = sum(float(one.dot(gradient)) for one, gradient in pairs) / norm**2
        return [one.sub_(gradient, alpha=along).mul_(norm / step.norm) for one, gradient in pairs]

    def _add(self, examples: NDArray[Any], slopes: NDArray[Any]) -> None:
        more = (0, max(0, examples.max() + 1 - len(self._uses)))
        self._scores, self._uses = np.pad(self._scores, ((0, 0), more)), np.pad(self._uses, more)
        np.add.at(self._scores.T, examples, slopes.T)
        np.add.at(self._uses, examples, 1)
