"""Takes the splits of a user's files, or holds part of them out."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from glassrun._data.added import ADDED
from glassrun._data.hold_out import sides
from glassrun._data.hold_out.division import MOST_IN_FOLDS, Division, Structure, divide
from glassrun._data.hold_out.sketch import Sketch, targets_of
from glassrun._data.info import HoldOut
from glassrun._data.kinds import Batch
from glassrun._data.problem import Problem
from glassrun._data.split_names import find_splits, split_named_in
from glassrun._util.errors import GlassrunError, log, option, warn
from glassrun._util.order import derive_seed, permute

T = TypeVar("T")
_MOST_HELD_OUT = 20_000


@dataclass(kw_only=True)
class OwnData(Problem):
    """Without evaluation data, part of the source is held out."""

    source: Path
    """The data. A folder may name its own splits: train, val and test."""
    eval_source: Path | None = None
    """Data to evaluate on."""
    test_source: Path | None = None
    """Data for the last test."""
    eval_fraction: float | None = None
    """The share to hold out. Default: about 0.2, and at most 20,000 examples."""
    seed: int = 0
    """Chooses what is held out."""
    stratify: bool = field(default=False, metadata=ADDED)
    """Hold out exactly that share of every class, by chance alone, whatever belongs together."""

    def _given_splits(self, found: Mapping[str, T], flagged: Mapping[str, T]) -> dict[str, T]:
        """Those `found` in the source, and those of the flags. Sets `splits`."""
        if self.eval_fraction is not None and not 0 < self.eval_fraction < 1:
            raise GlassrunError(
                f"{option('eval_fraction')} is between 0 and 1, not {self.eval_fraction}."
            )
        given = {**found, **flagged}
        self._division: Division | None = None
        self._holds_out = "eval" not in given
        self.splits = ("train", "eval", "test") if "test" in given else ("train", "eval")
        return given

    def _leave_out(self, split: str, given: dict[str, Any]) -> None:
        """Do without a split whose labels are withheld, as in a competition."""
        del given[split]
        said = f"The data for the split {split!r} has no labels, and is left out."
        if split == "eval":
            self._holds_out = True
            said += " Part of the training data is held out in its place."
        else:
            self.splits = ("train", "eval")
        (warn if split in self._flagged_sources() else log.info)(said)

    def _flagged_sources(self) -> dict[str, Path]:
        sources = {"eval": self.eval_source, "test": self.test_source}
        return {split: Path(path) for split, path in sources.items() if path is not None}

    def _split_paths(self, candidates: Iterable[Path]) -> dict[str, Path]:
        """The source's own splits if one of `candidates` is named for training, and the flags'."""
        named = {split: paths for split, paths in find_splits(candidates).items() if split}
        found = {"train": Path(self.source)}
        if named["train"] and split_named_in(named["train"][0].name)[0] == "train":
            for split, (first, *others) in named.items():
                found[split] = first
                if others:
                    raise GlassrunError(
                        f"Both {first} and {others[0]} are named for the split {split!r}. "
                        f"Choose with {option('source')} and {option('eval_source')}."
                    )
        paths = self._given_splits(found, self._flagged_sources())
        for path in paths.values():
            if not path.exists():
                raise GlassrunError(f"{path} does not exist. Check the path.")
        return paths

    def _origin(self, split: str) -> str:
        """The given split that `split` is read from."""
        return "train" if split != "test" and self._holds_out else split

    def _hold_out(
        self,
        inputs: Iterable[Batch],
        size: int,
        labels: NDArray[Any] | None,
        *,
        are_classes: bool,
        texts: Collection[str] = (),
        structure: Structure | None = None,
    ) -> None:
        """Give a side to each of the source's examples. `inputs` is read only if that is needed."""
        if self.stratify and not are_classes:
            raise GlassrunError(f"{option('stratify')} needs a label of classes.")
        if not self._holds_out:
            return
        if size < 2:
            raise GlassrunError(f"{self.source} has {size} usable examples, too few to split.")
        share, seed = self._share(size), self._split_key()
        held = (
            sides.stratified(labels, share, seed) if self.stratify and labels is not None else None
        )
        if held is not None:
            folds = 1 + permute(seed, size, np.arange(size)) % (sides.FOLDS - 1)
            found = np.where(held, sides.HELD, folds).astype(np.int8)
            self._division = Division(found, "", has_folds=size <= MOST_IN_FOLDS)
            return
        targets = None if labels is None else targets_of(labels, are_classes)
        sketch = Sketch.of(inputs, size, texts)
        self._division = divide(sketch, targets, structure or Structure(), share, seed)
        if (self._division.sides == sides.SPARE).any():
            self.splits = (*self.splits, "spare")

    def _share(self, size: int) -> float:
        return self.eval_fraction or min(0.2, _MOST_HELD_OUT / size)

    def _split_key(self) -> int:
        return derive_seed("split", self.seed)

    def _in_split(self, split: str, numbers: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which of `numbers`, among the examples of the split's origin, belong to it."""
        if split == "test" or self._division is None:
            return np.ones(len(numbers), bool)
        side = {"train": 1, "eval": sides.HELD, "spare": sides.SPARE}[split]
        return np.asarray(np.sign(self._division.sides[numbers]) == side)

    def _numbers_in(self, split: str, size: int) -> NDArray[np.int64]:
        """Those of its origin's `size` examples that the split takes."""
        return np.flatnonzero(self._in_split(split, np.arange(size)))

    def _select(self, split: str, batches: Iterable[Batch]) -> Iterator[Batch]:
        first = 0
        for batch in batches:
            end = first + len(next(iter(batch.values())))
            chosen = np.flatnonzero(self._in_split(split, np.arange(first, end)))
            yield {name: values[chosen] for name, values in batch.items()}
            first = end

    def _described(self) -> dict[str, Any]:
        if (division := self._division) is None:
            return {}
        trained = division.sides[division.sides > sides.HELD]
        folds = "".join(map(str, trained.tolist())) if division.has_folds else ""
        return {"hold_out": HoldOut(rule=division.rule, folds=folds)}
