"""A run's problems, one or several: their names, their data together, and which is meant."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from glassrun._data.info import DataInfo, Dataset
from glassrun._data.kinds import Batch
from glassrun._data.split_records import SplitRecords, problem_key
from glassrun._util.errors import GlassrunError, option, unknown_name, which_problem
from glassrun._util.files import StrPath
from glassrun.records import Records


def problem_names(given: str | Sequence[str], is_known: Callable[[str], bool]) -> list[str]:
    """Those of `a,b`, or of tensor2tensor's `a-b` where that is not itself a name."""
    names = [name.strip() for name in (given.split(",") if isinstance(given, str) else given)]
    # Asking what is known imports PyTorch, which a plain name can do without.
    if len(names) == 1 and "-" in names[0] and "=" not in names[0] and not is_known(names[0]):
        pieces = names[0].split("-")
        names = pieces if any(map(is_known, pieces)) else names
    if not (names and all(names)):
        raise GlassrunError(f"Cannot read the problems {given!r}. Write them as a,b.")
    return names


def refuse_repeats(names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise GlassrunError(
                f"The problem {name!r} is named twice. To make two sets of data with one problem, "
                f"give datagen a name for each: {option('problem', f'a={name},b={name}')}."
            )


class Datasets:
    """The finished data of a run's problems. `info` is the first's, with the sizes of all."""

    def __init__(self, data_dir: StrPath, names: Sequence[str]) -> None:
        refuse_repeats(names)
        self.each = {name: Dataset(data_dir, name) for name in names}
        first, *others = (dataset.info for dataset in self.each.values())
        sizes = Counter(first.sizes)
        for other in others:
            if cause := disagreement(first, other):
                raise GlassrunError(cause)
            sizes.update(other.sizes)
        self.info = dataclasses.replace(first, sizes=dict(sizes), problems=tuple(names))

    def records(self, split: str, problem: str | None = None) -> Records:
        """Of the problems that have the split, in order, or of one of them."""
        if len(self.each) == 1:
            return next(iter(self.each.values())).records(split)
        chosen = self.each[problem].info if problem else self.info
        if split not in chosen.sizes:
            raise unknown_name("split", split, chosen.sizes)
        parts = [
            dataclasses.replace(dataset.part(split), number=number, title="" if problem else name)
            for number, (name, dataset) in enumerate(self.each.items())
            if split in dataset.info.sizes and problem in (None, name)
        ]
        return SplitRecords(parts, self.info.features)

    def pooled_info(self) -> DataInfo:
        """With the means and class counts of all the training data, which takes a pass over it."""
        if len(self.each) == 1 or self.info.kind is None:
            return self.info
        return dataclasses.replace(self.info, **self.info.kind._describe(self.records("train")))

    def fingerprints(self) -> dict[str, str]:
        """The first's has no name, so that a run of one problem can be given a second."""
        named = {f"fingerprint of {name}": one.info.fingerprint for name, one in self.each.items()}
        return {"fingerprint": self.info.fingerprint} | (named if len(named) > 1 else {})

    def remade_since(self, fingerprints: Mapping[str, str]) -> list[Dataset]:
        first = fingerprints["fingerprint"]
        return [
            one
            for name, one in self.each.items()
            if one.info.fingerprint != fingerprints.get(f"fingerprint of {name}", first)
        ]


def with_problem(stored: Batch, data: DataInfo) -> Batch:
    """New input, with the entry by which training batches tell each row's problem."""
    if len(data.problems) < 2:
        return stored
    key, rows = problem_key(data.features), len(next(iter(stored.values())))
    if chosen := data.chosen_problem:
        return stored | {key: np.full(rows, data.problems.index(chosen), np.int64)}

    class Untold(dict[str, Any]):
        """Only a model that asks for the problem needs to be told it."""

        def __missing__(self, name: str) -> Any:
            raise which_problem(data.problems) if name == key else KeyError(name)

    return Untold(stored)


def disagreement(first: DataInfo, other: DataInfo) -> str | None:
    """Why one model cannot learn both, if it cannot."""
    both = f"One model cannot learn both {first.name!r} and {other.name!r}"
    if type(first.kind) is not type(other.kind):
        kinds = " and ".join(type(one.kind).__name__ for one in (first, other))
        return f"{both}, since they are of different kinds: {kinds}."
    for name in {**first.features, **other.features}:
        found = [one.features.get(name, "missing") for one in (first, other)]
        if found[0] != found[1]:
            return f"{both}: the feature {name!r} is {found[0]} in one and {found[1]} in the other."
    for field in dataclasses.fields(first.kind) if first.kind else ():
        values = [getattr(one.kind, field.name) for one in (first, other)]
        if values[0] != values[1]:
            return f"{both}: they differ in {field.name}, {values[0]!r:.80} and {values[1]!r:.80}."
    if first.schema_fingerprint == other.schema_fingerprint:
        return None
    return (
        f"{both}, since their vocabularies or other assets differ. Make them in one call of "
        f"datagen, with {option('problem', f'{first.name},{other.name}')}, or make the second "
        f"with {option('vocabulary', str(first.assets))}."
    )
