"""Whether the data that is scored is other than the data that is trained on."""

import ast
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

from glassrun._checks.report import Finding
from glassrun._recording.fingerprints import digest_of
from glassrun._recording.loaders import Fetch, Pass
from glassrun._recording.loop_checks.loop import Loop, Part, weights_of
from glassrun._recording.loop_checks.modes import HELD_OUT
from glassrun._recording.source import Site, names_of, variables, words_in
from glassrun._recording.watcher import Step
from glassrun._torch.nested import tensors_in

_MOST_EXAMPLES = 2_000_000


@dataclass(eq=False)
class _Split:
    dataset: Any  # Beneath any subsets
    examples: frozenset[int] | None
    name: str | None  # Its variable, if that calls it held out
    site: Site
    first_batch: tuple[Any, int] | None = None
    trainers: set[int] = field(default_factory=set)
    weights: set[int] = field(default_factory=set)  # Theirs
    scorings: int = 0


class Splits(Part):
    """Only for thorough checks: it reads the script's variables, and keeps its datasets."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._splits = dict[weakref.ref[DataLoader[Any]], _Split]()
        self._trained: list[_Split] = []  # By the present weights, in their order
        self._lineage = 0
        self._scored: Pass | None = None
        self._unread: dict[int, str] = {}  # The names of held-out loaders
        self._has_scored_other = False
        self._rescored: Site | None = None

    def pass_began(self, run: Pass) -> None:
        if (loader := run.loader()) is not None and run.loader not in self._splits:
            self._unread.pop(id(loader), None)
            names = names_of(loader)
            held_out = [name for name in names if words_in(name) & HELD_OUT]
            is_both = any("train" in name.lower() for name in names[-1:] + held_out)
            name = held_out[0] if held_out and not is_both else None
            split = _Split(*_examples_of(loader), name, Site.here())
            self._splits = dict(list(self._splits.items())[-31:]) | {run.loader: split}

    def _split_of(self, run: Pass) -> _Split | None:
        return next((one for key, one in self._splits.items() if key is run.loader), None)

    def after_update(self, optimizer: Optimizer, step: Step) -> None:
        loop = self.loop
        if self._lineage != loop.lineage:
            self._lineage, self._trained = loop.lineage, []
        # The batches of an evaluation that takes gradients, as for an attack, may be among them.
        runs = {one.run for one in step.fetches if not one.run.has_ended or one is loop.fetch}
        for split in filter(None, map(self._split_of, runs)):
            split.trainers.add(id(optimizer))
            split.weights.update(map(id, weights_of(optimizer)))
            if split not in self._trained:
                self._trained = [*self._trained[-15:], split]
            # Another optimizer may be meant for it, as for a temperature or an architecture.
            is_shared = any(id(optimizer) in o.trainers for o in self._trained if not o.name)
            is_main = is_shared or len(loop.stepped) == 1
            if split.name and is_main and loop.recurs("named", split.site, times=2):
                loop.report(
                    "training-on-held-out",
                    f"The update at {Site.here()} trains on batches of `{split.name}`, from "
                    f"{split.site}, so scores on that data say nothing of new data. Train on the "
                    "training split alone.",
                )

    def fetched(self, fetch: Fetch) -> None:
        split = self._split_of(fetch.run)
        if not split or fetch.position or split.trainers or not (split.name and split.examples):
            return
        reals = [one for one in tensors_in(fetch.data) if one.is_floating_point()]
        before, split.first_batch = split.first_batch, (fetch.keys, digest_of(reals))
        if not before or str(before[0]) != str(fetch.keys) or before[1] == split.first_batch[1]:
            return
        transform = getattr(split.dataset, "transform", None)
        if any(
            one.dataset is split.dataset
            or (transform and transform is getattr(one.dataset, "transform", None))
            for one in self._trained
        ):
            self.loop.report(
                "augmented-evaluation",
                f"The same examples of `{split.name}` differ from one pass at {split.site} to the "
                "next, since they share the training data's random augmentation. Give the held-out "
                "split a dataset of its own, without it.",
                "warning",
            )

    def forward(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        fetch = self.loop.fetch
        if not fetch or fetch.run is self._scored or fetch.run.trains or module.training:
            return
        self._scored = fetch.run
        if torch.is_grad_enabled() or not (split := self._split_of(fetch.run)):
            return
        split.scorings += 1
        if split.trainers:
            self._rescored = Site.here() if split.scorings > 1 else None
            for name, value in variables():
                is_held_out = isinstance(value, DataLoader) and words_in(name) & HELD_OUT
                if is_held_out and weakref.ref(value) not in self._splits:
                    self._unread[id(value)] = name
            return
        self._has_scored_other |= bool(self._trained)
        if split.examples and self._trained:
            self._overlap(split, split.examples, module)

    def _overlap(self, split: _Split, examples: frozenset[int], model: nn.Module) -> None:
        same = [one for one in self._trained if one.dataset is split.dataset and one.examples]
        if len(self.loop.stepped) > 1:  # Folds may take turns, each with a model of its own.
            same = [one for one in same if not one.weights.isdisjoint(map(id, model.parameters()))]
        shared = [len(examples & (one.examples or set())) for one in same]
        if shared and shared[-1] and split.name:
            self.loop.report(
                "evaluation-on-training-data",
                f"{shared[-1]} of the {len(examples)} examples of `{split.name}`, scored at "
                f"{Site.here()}, are also trained on at {same[-1].site}. Split the data once, into "
                "parts that share nothing.",
            )
        elif any(shared) and not shared[-1]:
            self.loop.report(
                "training-on-held-out",
                f"{max(shared)} of the {len(examples)} examples that are scored at {Site.here()} "
                "were trained on earlier, under another split of the data. Split once, or start "
                "each fold with a fresh model and optimizer.",
            )

    def conclude(self) -> list[Finding]:
        if not self._rescored or self._has_scored_other:
            return []
        nodes = self._rescored.nodes()
        used = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
        for name in self._unread.values():
            # A test set is rightly left until the end.
            if (self.loop.has_ended and not self.loop.was_cut) or name not in used:
                message = (
                    f"The evaluation at {self._rescored} scores the training data, and `{name}` is "
                    "never read. Evaluate on the held-out data."
                )
                return [Finding("evaluation-on-training-data", "error", message)]
        return []


def _examples_of(loader: DataLoader[Any]) -> tuple[Any, frozenset[int] | None]:
    dataset: Any = loader.dataset
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    try:
        numbers: Any = range(len(dataset))
        if isinstance(sampler, SubsetRandomSampler):
            numbers = sampler.indices
        elif len(sampler) != len(dataset):  # type: ignore[arg-type]
            return dataset, None
    except TypeError:
        return dataset, None
    if len(numbers) > _MOST_EXAMPLES:
        return dataset, None
    while type(dataset) is Subset:
        numbers, dataset = [dataset.indices[number] for number in numbers], dataset.dataset
    return dataset, frozenset(map(int, numbers))
