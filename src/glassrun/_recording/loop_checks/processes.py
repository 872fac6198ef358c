"""Whether the processes of a data-parallel run have different batches and the same weights."""

import json
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DistributedSampler, Subset

from glassrun._recording.fingerprints import weights_probe
from glassrun._recording.loaders import Pass
from glassrun._recording.loop_checks.loop import Loop, Part, weights_of
from glassrun._recording.source import Site
from glassrun._recording.watcher import Step
from glassrun._torch.private import loops

_NOTED_STEPS, _LAST_LOOK = 4, 16


class Processes(Part):
    """Each leaves a note of its first steps, and reads its neighbour's once that is there."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._batches: list[int | None] = []
        self._weights: list[float | None] = []  # Before the first step, and after the last noted
        self._replicated: set[int] = set()
        self._optimizer = 0
        self._share: dict[str, Any] = {}  # How a DistributedSampler chooses this one's examples
        self._pass: tuple[Pass, Site] | None = None
        self._loop_site = Site(())
        loop.after(DistributedDataParallel, "__init__", self._wrapped)

    def _wrapped(self, wrapper: DistributedDataParallel, *_: Any) -> None:
        if wrapper.process_group.size() == dist.get_world_size():
            self._replicated |= set(map(id, wrapper.parameters()))

    def pass_began(self, run: Pass) -> None:
        if not self.loop.updates and isinstance(_sampler_of(run), DistributedSampler):
            self._pass = run, Site.here()

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        if self.loop.updates or not (dist.is_available() and dist.is_initialized()):
            return
        is_whole = all(type(one) is nn.Parameter for one in weights_of(optimizer))
        if dist.get_world_size() > 1 and is_whole:
            self._optimizer, self._weights = id(optimizer), [self._probe(optimizer)]
            if self._pass and self._pass[0].trains:
                self._share, self._loop_site = _share_of(self._pass[0]), self._pass[1]

    def after_update(self, optimizer: Optimizer, step: Step) -> None:
        if id(optimizer) != self._optimizer or not dist.is_initialized():
            return
        store, rank = loops.shared_store(), dist.get_rank()
        own, other = (f"glassrun/loop/{n % dist.get_world_size()}" for n in (rank, rank + 1))
        self._batches.append(step.data if isinstance(step.data, int) else None)
        if len(self._batches) == _NOTED_STEPS:
            self._weights.append(self._probe(optimizer))
            store.set(own, json.dumps([self._batches, self._weights, self._share]))
        elif len(self._batches) > _NOTED_STEPS and store.check([other]):
            self._judge(optimizer, *json.loads(store.get(other)))
            self._optimizer = 0
        elif len(self._batches) > _LAST_LOOK:
            self._optimizer = 0

    def _probe(self, optimizer: Optimizer) -> float | None:
        probe = weights_probe(optimizer)
        return None if torch.is_tensor(probe) and not self.loop.thorough else float(probe)

    def _judge_shares(self, theirs: dict[str, Any]) -> None:
        ours = self._share
        # Processes that each read a part of their own have data of other lengths, or no sampler.
        if not (ours and theirs and ours["sizes"] == theirs["sizes"] and ours["sizes"][0] > 1):
            return
        if ours["seed"] != theirs["seed"]:
            self.loop.report(
                "duplicated-data",
                f"The DistributedSampler of the loader at {self._loop_site} has another seed or "
                "epoch in each process, so their shares overlap, and each epoch leaves some "
                "examples out. Give it the same seed and epoch everywhere.",
            )
        if ours["subset"] != theirs["subset"]:
            self.loop.report(
                "training-on-held-out",
                f"The processes split the data differently for the loader at {self._loop_site}, "
                "so each trains on examples that another holds out. Split with a generator that "
                "has the same seed in every process.",
            )

    def _judge(
        self, optimizer: Optimizer, batches: list[Any], weights: list[Any], share: dict[str, Any]
    ) -> None:
        loop = self.loop
        loop.has_compared = True
        is_replicated = self._replicated >= {id(one) for one in weights_of(optimizer)}
        if is_replicated:
            self._judge_shares(share)
        if is_replicated and batches == self._batches[:_NOTED_STEPS] and len(set(batches)) > 2:
            loop.report(
                "duplicated-data",
                f"The processes train on the same batches at {Site.here()}, so all but one do "
                "needless work. Give each its share, as with a DistributedSampler.",
            )
        # Without a wrapper, weights that differ from the start may be the parts of one model.
        began_alike = not self._replicated and weights[0] == self._weights[0]
        if (is_replicated or began_alike) and weights[1] != self._weights[1]:
            loop.report(
                "unsynchronised-processes",
                f"The processes have different weights after the update at {Site.here()}, so their "
                "gradients are not averaged. Call the model through DistributedDataParallel, and "
                "take an update's last backward pass outside `no_sync()`.",
                "error" if is_replicated else "warning",
            )


def _sampler_of(run: Pass) -> Any:
    loader: Any = run.loader()
    return None if loader is None else getattr(loader.batch_sampler, "sampler", loader.sampler)


def _share_of(run: Pass) -> dict[str, Any]:
    sampler = _sampler_of(run)
    if type(sampler) is not DistributedSampler:
        return {}
    dataset: Any = sampler.dataset
    return {
        "sizes": [sampler.num_replicas, sampler.total_size],
        "seed": int(sampler.seed + sampler.epoch) if sampler.shuffle else None,
        # A sum, since the order is no part of a split
        "subset": int(torch.as_tensor(dataset.indices).sum()) if type(dataset) is Subset else None,
    }
