"""Finds the splits among a user's files, or holds part of them out."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from glassrun._datasets.kinds import Batch
from glassrun._datasets.problem import Problem
from glassrun._util.errors import GlassrunError, log, warn
from glassrun._util.order import derive_seed, permute

T = TypeVar("T")
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "eval": ("eval", "val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}


def split_named_in(name: str) -> tuple[str | None, str]:
    """The last split that a name mentions, and the name without it: x_val gives eval and x."""
    for word in reversed([*re.finditer(r"[^\W\d_]+", name)]):
        for split, spellings in _SPLIT_WORDS.items():
            if word[0].lower() in spellings:
                return split, (name[: word.start()] + name[word.end() :]).strip("_-. ")
    return None, name


def visible(folder: Path) -> list[Path]:
    """A folder's entries in order, without those that systems and editors leave."""
    hidden = re.compile(r"\.|~\$|(__MACOSX|Thumbs\.db|desktop\.ini|@eaDir)$", re.IGNORECASE)
    return sorted(path for path in folder.iterdir() if not hidden.match(path.name))


@dataclass(kw_only=True)
class OwnData(Problem):
    """Without evaluation data, `eval_fraction` of the source is held out, chosen by `seed`."""

    source: Path
    eval_source: Path | None = None
    test_source: Path | None = None
    eval_fraction: float = 0.2
    seed: int = 0

    def _given_splits(self, found: Mapping[str, T], flagged: Mapping[str, T]) -> dict[str, T]:
        """Those `found` in the source, and those of the flags. Sets `splits`."""
        if not 0 < self.eval_fraction < 1:
            raise GlassrunError(f"--eval-fraction is between 0 and 1, not {self.eval_fraction}.")
        given = {**found, **flagged}
        if "eval" not in given and "test" in found and "test" not in flagged:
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
        found: dict[str, Path] = {}
        for path in candidates:
            split = split_named_in(path.name)[0]
            if split and found.setdefault(split, path) != path:
                raise GlassrunError(
                    f"Both {found[split]} and {path} are named for the split {split!r}. "
                    "Choose with --source and --eval-source."
                )
        found = found if "train" in found else {"train": Path(self.source)}
        paths = self._given_splits(found, self._flagged_sources())
        for path in paths.values():
            if not path.exists():
                raise GlassrunError(f"{path} does not exist. Check the path.")
        return paths

    def _origin(self, split: str) -> str:
        """The given split that `split` is read from."""
        return "train" if split == "eval" and self._holds_out else split

    def _in_split(self, split: str, numbers: NDArray[np.int64], size: int) -> NDArray[np.bool_]:
        """Which of `numbers`, among the `size` examples of the split's origin, belong to it."""
        if split == "test" or not self._holds_out:
            return np.ones(len(numbers), bool)
        if size < 2:
            raise GlassrunError(f"{self.source} has {size} usable examples, too few to split.")
        held_out = min(size - 1, max(1, round(size * self.eval_fraction)))
        is_eval = permute(derive_seed("split", self.seed), size, numbers) < held_out
        return is_eval if split == "eval" else ~is_eval

    def _select(self, split: str, batches: Iterable[Batch], size: int) -> Iterator[Batch]:
        first = 0
        for batch in batches:
            end = first + len(next(iter(batch.values())))
            chosen = self._in_split(split, np.arange(first, end), size)
            yield {name: values[chosen] for name, values in batch.items()}
            first = end
