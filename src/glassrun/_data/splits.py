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
    """Without evaluation data, `eval_fraction` of the source is held out, chosen by `seed`."""

    source: Path
    """The data. A folder may name its own splits: train, val and test."""
    eval_source: Path | None = None
    """Data to evaluate on."""
    test_source: Path | None = None
    """Data for the last test."""
    eval_fraction: float = 0.2
    """The share that is held out, if there is no data to evaluate on."""
    seed: int = 0
    """Chooses what is held out."""
    stratify: bool = field(default=False, metadata=ADDED)
    """Hold out the same share of every class."""

    # `fit` sets these three. It must not choose a model on the test split, and it can use text.
    _for_fit = False
    _sizes_eval = False  # Whether the amount of data, and not `eval_fraction`, sizes that split
    _usual_side = 64  # The default side of pictures that must be fitted to one size

    def _given_splits(self, found: Mapping[str, T], flagged: Mapping[str, T]) -> dict[str, T]:
        """Those `found` in the source, and those of the flags. Sets `splits`."""
        if not 0 < self.eval_fraction < 1:
            raise GlassrunError(
                f"{option('eval_fraction')} is between 0 and 1, not {self.eval_fraction}."
            )
        given = {**found, **flagged}
        self._held: hold_out.Mask | None = None
        if "eval" not in given and "test" in found.keys() - flagged.keys() and not self._for_fit:
            log.info("The source has no validation split, so its test split serves as eval.")
            given["eval"] = given.pop("test")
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
        """Hold out the same share of each class, if that was asked for. None is no classes."""
        if classes is None and self.stratify:
            raise GlassrunError(f"{option('stratify')} needs a label of classes.")
        wanted = (self.stratify or self._for_fit) and self._holds_out and self._held is None
        if wanted and classes is not None:
            self._held = hold_out.stratified(classes, self._share(len(classes)), self._split_key())

    def _share(self, size: int) -> float:
        """The share to hold out. Sized by the data, it falls from a fifth to 20,000 examples."""
        sized = min(0.2, max(0.1, 500 / size), 20_000 / size)
        return sized if self._sizes_eval else self.eval_fraction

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
