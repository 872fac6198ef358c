"""Lets one process take a step of several: each one's part of the batch in turn."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from glassrun._core.batch import Batch
from glassrun._core.snapshot import Snapshot
from glassrun._torch.digests import content_digest
from glassrun._torch.nested import cloned
from glassrun._torch.seeding import global_states, seed_globals, set_global_states, step_seed
from glassrun._training.state import TrainState

# The parts that a pass may change, and that so come to differ from process to process.
_LOCAL = ("attributes", "loss attributes", "loss", "generators")


class Turns:
    """The live objects are the first process's. Each other's state is put in for its own pass.

    Hooks and the update rule's own code run once, and what they change holds for all.
    """

    def __init__(self, state: TrainState, seeds: Sequence[int], device: torch.device) -> None:
        self._state, self._seeds, self._device = state, seeds, device
        self._local: dict[int, dict[str, Any]] = {}  # By rank, as its last pass left it
        self._random: dict[int, Any] = {}

    def begin_step(self, undo: Snapshot) -> None:
        undo.add_container(self._local)
        for rank, seed in enumerate(self._seeds):
            seed_globals(step_seed(seed, self._state.number), self._device)
            self._random[rank] = global_states(self._device)
        for rank, own in self._local.items():  # Each step begins with the first's buffers.
            self._local[rank] = own | {"buffers": {}}

    def each(self, batch: Batch, weights: Sequence[Tensor]) -> Iterator[Batch]:
        """The caller takes each part's gradients. The first's comes last, and leaves their sum."""
        first, random, sums = self._read(), global_states(self._device), dict[Tensor, Tensor]()
        for rank, part in list(enumerate(batch.per_process))[1:]:
            with self._state.snapshot(deep=False):
                self._write(self._of(rank, first))
                set_global_states(self._random[rank], self._device)
                yield part
                self._local[rank], self._random[rank] = self._read(), global_states(self._device)
            self._write(first)
            _move_gradients(weights, sums)
        set_global_states(random, self._device)
        yield batch.per_process[0]
        self._local[0] = self._read()
        _move_gradients(weights, sums)
        for weight, total in sums.items():
            weight.grad = total

    def of_others(self, parts: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The parts of each process but the first, given those of the first."""
        first = {name: parts[name] for name in _LOCAL if name in parts}
        return [{**parts, **self._of(rank, first)} for rank in range(1, len(self._seeds))]

    def restore(self, parts: Mapping[str, list[Any]]) -> None:
        saved = {name: parts[name] for name in _LOCAL if name in parts}
        for rank in range(len(self._seeds)):
            self._local[rank] = {k: cloned(each[rank % len(each)]) for k, each in saved.items()}

    def _of(self, rank: int, first: dict[str, Any]) -> dict[str, Any]:
        merged = _merged(self._local.get(0, {}), first, self._local.get(rank, {}))
        return {name: merged[name] for name in first}

    def _read(self) -> dict[str, Any]:
        parts = self._state.parts
        own = {name: parts[name].state_dict() for name in _LOCAL if name in parts}
        return dict(cloned(own | {"buffers": dict(self._state.model.named_buffers())}))

    def _write(self, local: Mapping[str, Any]) -> None:
        for name in (name for name in _LOCAL if name in local):
            self._state.parts[name].load_state_dict(cloned(local[name]))
        for name, buffer in self._state.model.named_buffers():
            values = local["buffers"].get(name, buffer)
            if values.shape == buffer.shape and not torch.equal(buffer, values):
                buffer.detach().copy_(values)


def _merged(before: Any, now: Any, own: Any) -> Any:
    """`own`, with whatever has changed on the first process between `before` and `now`."""
    if not all(isinstance(side, dict) for side in (before, now, own)):
        return own if content_digest(before) == content_digest(now) else now
    merged = {key: value for key, value in own.items() if key not in before} | now
    return merged | {k: _merged(before[k], now[k], own[k]) for k in now if k in before and k in own}


def _move_gradients(weights: Sequence[Tensor], sums: dict[Tensor, Tensor]) -> None:
    for weight in weights:
        if (gradient := weight.grad) is not None:
            gradient = gradient.coalesce() if gradient.is_sparse else gradient
            sums[weight] = sums[weight] + gradient if weight in sums else gradient
            weight.grad = None
