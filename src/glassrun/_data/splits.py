"""Takes the splits of a user's files, or holds part of them out."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from glassrun._data import hold_out
from glassrun._data.added import ADDED
from glassrun._data.kinds import Batch
from glassrun._data.problem import Problem
from glassrun._data.split_names import find_splits, split_named_in
from glassrun._util.errors import GlassrunError, log, option, warn
from glassrun._util.order import derive_seed, permute

T = TypeVar("T")


@dataclass(kw_only=True)
class OwnData(Problem):
    """Without evaluation data, part of the source is held out, with as much of every class."""

    source: Path
    """The data. A folder may name its own splits: train, val and test."""
    eval_source: Path | None = None
    """Data to evaluate on."""
    test_source: Path | None = None
    """Data for the last test."""
    eval_fraction: float | None = None
    """The share to hold out. Default: 0.2 of little data, 0.1 of much, at most 20,000 examples."""
    seed: int = 0
    """Chooses what is held out."""
    stratify: bool = field(default=False, metadata=ADDED)
    """Insist on the same share of every class, even if TFRecords must be copied for it."""

    def _given_splits(self, found: Mapping[str, T], flagged: Mapping[str, T]) -> dict[str, T]:
        """Those `found` in the source, and those of the flags. Sets `splits`."""
        if self.eval_fraction is not None and not 0 < self.eval_fraction < 1:
            raise GlassrunError(
                f"{option('eval_fraction')} is between 0 and 1, not {self.eval_fraction}."
            )
        given = {**found, **flagged}
        self._held: hold_out.Mask | None = None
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
        return "train" if split == "eval" and self._holds_out else split

    def _stratify(self, classes: NDArray[Any] | None) -> None:
        """Hold out the same share of each class. None is no classes."""
        if classes is None and self.stratify:
            raise GlassrunError(f"{option('stratify')} needs a label of classes.")
        if classes is not None and self._holds_out and self._held is None:
            self._held = hold_out.stratified(classes, self._share(len(classes)), self._split_key())

    def _share(self, size: int) -> float:
        return self.eval_fraction or min(0.2, max(0.1, 500 / size), 20_000 / size)

    def _split_key(self) -> int:
        return derive_seed("split", self.seed)

    def _in_split(self, split: str, numbers: NDArray[np.int64], size: int) -> NDArray[np.bool_]:
        """Which of `numbers`, among the `size` examples of the split's origin, belong to it."""
        if split == "test" or not self._holds_out:
            return np.ones(len(numbers), bool)
        if size < 2:
            raise GlassrunError(f"{self.source} has {size} usable examples, too few to split.")
        if self._held is None:
            held_out = min(size - 1, max(1, round(size * self._share(size))))
            is_eval = permute(self._split_key(), size, numbers) < held_out
        else:
            is_eval = self._held[numbers]
        return is_eval if split == "eval" else ~is_eval

    def _select(self, split: str, batches: Iterable[Batch], size: int) -> Iterator[Batch]:
        first = 0
        for batch in batches:
            end = first + len(next(iter(batch.values())))
            chosen = self._in_split(split, np.arange(first, end), size)
            yield {name: values[chosen] for name, values in batch.items()}
            first = end
