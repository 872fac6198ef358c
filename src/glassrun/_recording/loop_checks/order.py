"""Whether the batches change from step to step, from epoch to epoch and between workers."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from glassrun._checks.report import Finding
from glassrun._recording.fingerprints import digest_of
from glassrun._recording.loaders import Fetch, Pass
from glassrun._recording.loop_checks.loop import Loop, Part
from glassrun._recording.source import ForLoop, Site, epoch_loop, running_loops
from glassrun._recording.watcher import Step
from glassrun._torch.nested import tensors_in

_FIRST_BATCHES, _SAME_STEPS = 3, 5


@dataclass(eq=False)
class _Start:
    """The first batches of a pass."""

    site: Site
    shuffles: bool
    length: int
    workers: int  # Those that each run through an iterable dataset
    keys: list[Any] = field(default_factory=list)
    digests: list[int] = field(default_factory=list)  # Of those that steps have used
    given: list[int] = field(default_factory=list)  # The digests of the workers' batches
    rows: dict[int, int] = field(default_factory=dict)  # The worker that gave each
    shared_rows: int = 0
    has_twins: bool = False  # One worker gave the same row twice.


class Order(Part):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._starts: dict[Pass, _Start] = {}
        self._previous: dict[Site, tuple[int, Pass, _Start]] = {}
        self._restarts = 0
        self._inputs: int | None = None  # Of the model, in this step
        self._is_slice = False
        self._steps = deque[tuple[int | None, Any]](maxlen=_SAME_STEPS)  # Inputs, and batches
        self._first_inputs: list[int | None] = []
        self._tensors: dict[int, None] = {}  # The digests of those that loaders gave
        self._latest: _Start | None = None
        self._epochs: tuple[ForLoop, Site] | None = None
        self._has_moved_on = False

    def pass_began(self, run: Pass) -> None:
        if (loader := run.loader()) is not None:
            workers = loader.num_workers if isinstance(loader.dataset, IterableDataset) else 0
            start = _Start(Site.here(), _shuffles(loader), _length(loader), workers)
            self._starts = dict(list(self._starts.items())[-7:]) | {run: start}

    def fetched(self, fetch: Fetch) -> None:
        thorough = self.loop.thorough
        if (fetch.position > 8 and not thorough) or not (start := self._starts.get(fetch.run)):
            return
        if fetch.position < _FIRST_BATCHES and isinstance(fetch.keys, list):
            start.keys += fetch.keys
        if start.workers > 1:
            self._duplicates(fetch, start)
        if thorough and len(self._tensors) < 4096:
            self._tensors |= dict.fromkeys(map(digest_of, tensors_in(fetch.data)))

    def _duplicates(self, fetch: Fetch, start: _Start) -> None:
        """Workers take turns, so a batch's position tells which one made it."""
        tensors = [one for one in tensors_in(fetch.data) if one.ndim and one.is_cpu]
        if not tensors or len(start.rows) > 4096:
            return
        worker = fetch.position % start.workers
        for row in max(tensors, key=Tensor.numel)[:256]:
            if (key := digest_of(row)) in start.rows:
                start.has_twins |= start.rows[key] == worker
                start.shared_rows += 1
            start.rows[key] = worker
        start.given.append(fetch.digest)
        first = start.given[: 2 * start.workers]
        in_pairs = (
            len(first) == 2 * start.workers and first[0] == first[1] != first[-1] == first[-2]
        )
        if in_pairs or (start.shared_rows >= 6 and not start.has_twins and fetch.position > 3):
            self.loop.report(
                "duplicated-data",
                f"The {start.workers} workers of the loader at {start.site} give the same "
                "examples, since each runs through the whole iterable dataset. Have `__iter__` "
                "take its share by `get_worker_info()`.",
            )

    def forward(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if self.loop.thorough and torch.is_grad_enabled() and self._inputs is None:
            tensors = [one.detach() for one in tensors_in(inputs) if one.layout is torch.strided]
            if tensors and not tensors[0].is_nested:
                self._inputs = digest_of(tensors[0].cpu())
                self._is_slice = tensors[0].untyped_storage().nbytes() >= 4 * tensors[0].nbytes

    def backward(self, loss: Tensor) -> None:
        if not self.loop.thorough or self._has_moved_on:
            return
        if epochs := epoch_loop(running_loops()):
            self._epochs = self._epochs or (epochs, Site.here())
            self._has_moved_on = epochs != self._epochs[0] or epochs.turn is None

    def after_update(self, optimizer: Optimizer, step: Step) -> None:
        if step.updates > 1:
            return
        for fetch in step.fetches:
            if fetch.position < _FIRST_BATCHES and (start := self._starts.get(fetch.run)):
                self._latest = start
                self._compare(fetch, start)
            elif self._restarts:
                self._restarts = 0
        if self.loop.thorough:
            self._same_inputs(step)

    def _compare(self, fetch: Fetch, start: _Start) -> None:
        loop = self.loop
        lineage, run, earlier = self._previous.get(start.site, (None, None, start))
        is_last = fetch.position + 1 == min(_FIRST_BATCHES, start.length or _FIRST_BATCHES)
        if fetch.position == 0:
            start.digests.append(fetch.digest)
            is_same = lineage == loop.lineage and earlier.digests[-1:] == [fetch.digest]
            is_same &= str(earlier.keys) == str(start.keys)
            is_unread = bool(run and run.position == 1 and not run.has_ended and start.length != 1)
            self._restarts = self._restarts + 1 if is_same and is_unread else 0
            if self._restarts == _SAME_STEPS:
                loop.report(
                    "same-batch",
                    f"Every step trains on the same batch, since the loader is started anew at "
                    f"{start.site} and gives its first batch again. Make the iterator once.",
                )
            if run is None or run.position == 1:
                self._previous[start.site] = loop.lineage, fetch.run, start
        if not is_last:
            return
        self._previous[start.site] = loop.lineage, fetch.run, start
        is_same = (
            earlier is not start and len(start.keys) >= 8 and str(earlier.keys) == str(start.keys)
        )
        if is_same and start.shuffles and lineage == loop.lineage and start.length != 1:
            loop.report(
                "same-order",
                f"The loader at {start.site} shuffles, but every epoch has the same order. Call "
                "`sampler.set_epoch(epoch)` for a DistributedSampler, and seed a generator only "
                "once, before the loop.",
            )

    def _same_inputs(self, step: Step) -> None:
        loop, inputs, self._inputs = self.loop, self._inputs, None
        self._steps.append((inputs, step.data if step.fetches else None))
        if len(self._first_inputs) < _SAME_STEPS:
            self._first_inputs.append(inputs)
            return
        seen, batches = [one for one, _ in self._steps], {one for _, one in self._steps}
        if inputs is not None and len(set(seen)) == 1:
            is_ignored = len(batches) == _SAME_STEPS and inputs in self._tensors
            if is_ignored or (not loop.fetch and self._is_slice and _is_within_epoch()):
                where = self._latest.site if self._latest else Site.here()
                loop.report(
                    "same-batch",
                    f"The loop at {where} moves on, but the model is given the same batch at every "
                    "step. See that the step uses the loop's own variables.",
                )
        is_cached = seen == self._first_inputs and batches == {None} and len(set(seen)) == len(seen)
        if is_cached and self._latest and self._latest.shuffles:
            loop.report(
                "same-order",
                f"The batches that the loader at {self._latest.site} gave in its first epoch come "
                f"again at {Site.here()}, in the same order and with the same augmentation. "
                "`itertools.cycle` and lists keep them: iterate over the loader anew.",
                "warning",
            )

    def conclude(self) -> list[Finding]:
        if not (self.loop.has_ended and self._epochs) or self._has_moved_on:
            return []
        epochs, site = self._epochs
        if epochs.may_end_early or (epochs.length or 0) < 2:
            return []
        message = (
            f"Of the {epochs.length} epochs of the loop at {Site((epochs.place,))}, only the first "
            f"reaches the backward pass at {site}. An iterator, a generator or a `zip` gives its "
            "batches only once: make it inside the loop."
        )
        return [Finding("spent-iterator", "error", message)]


def _is_within_epoch() -> bool:
    running = running_loops()
    return bool(epoch_loop(running[1:])) and (running[0].length or 0) > 1


def _length(loader: DataLoader[Any]) -> int:
    """Zero if it is not known. An iterable dataset's own `len` could make the loader warn."""
    try:
        return len(loader.batch_sampler)  # type: ignore[arg-type]
    except TypeError:
        return 0


def _shuffles(loader: DataLoader[Any]) -> bool:
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    for _ in range(4):
        if hasattr(sampler, "shuffle") or hasattr(sampler, "generator"):
            return getattr(sampler, "shuffle", True) is True
        sampler = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))
    return False
