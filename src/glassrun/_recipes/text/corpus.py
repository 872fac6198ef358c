"""What the problems that read text share: holding some lines out, and the vocabulary."""

import itertools
import logging
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from glassrun import Feature, GlassrunError, Problem, Vocabulary

log = logging.getLogger("glassrun")

IDS = Feature("int64", (None,))
Example = dict[str, str]
_UNITS = ("words", "characters", "bytes", "subwords")
_MOST_HELD_OUT = 2000


class Line(dict[str, str]):
    """An example that knows its file, and its line there."""

    __slots__ = ("place",)

    def at(self, path: Path, number: int) -> "Line":
        self.place = path.name, number
        return self


@dataclass(kw_only=True)
class Corpus(Problem):
    """A problem whose examples are lines of text. A subclass gives `locate` and `read`."""

    vocabulary: str = "subwords"
    """Learn one of words, characters, bytes or subwords, or name a file, run or pretrained
    model whose vocabulary to use."""
    vocab_size: int | None = None
    """The most tokens to keep. Default: 8,192 subwords, or all words or characters."""
    encoding: str | None = field(default=None, metadata={"added": True})
    """The text encoding, such as cp1251. Default: UTF-8, UTF-16, UTF-32 or Windows-1252."""
    _shared: Vocabulary | None = field(default=None, init=False, repr=False)

    def locate(self) -> Iterable[str]:
        """Find the files, and return the splits that they hold."""
        raise NotImplementedError

    def read(self, split: str) -> Iterable[Example]:
        """The text of each example, by feature."""
        raise NotImplementedError

    def prepare_together(self, problems: Sequence[Problem]) -> None:
        """Those that ask for the same unit and size learn one vocabulary, from all their text."""
        wanted = (self.vocabulary, self.vocab_size)
        corpora = [one for one in problems if isinstance(one, Corpus)]
        alike = [one for one in corpora if (one.vocabulary, one.vocab_size) == wanted]
        if self is alike[0] and self.vocabulary in _UNITS:
            for one in alike:
                try:
                    one.survey()
                except GlassrunError as error:
                    raise GlassrunError(f"The problem {one.name!r}: {error}") from error
            vocabulary = self._make_vocabulary(alike)
            for one in alike:
                one._shared = vocabulary

    def prepare(self, assets: Path) -> None:
        self.survey()
        self._vocabulary, self._shared = self._shared or self._make_vocabulary([self]), None
        self._vocabulary.save(assets)

    def survey(self) -> None:
        assert self.kind is not None
        self.features = dict.fromkeys(self.kind.feature_names(), IDS)
        found = set(self.locate())
        self.splits = ("train", "eval", "test") if "test" in found else ("train", "eval")
        # Counting reads every file, so a fault in one shows before the slow work starts.
        self._stretches = {split: _stretches(self.read(split)) for split in sorted(found)}
        count = self._stretches["train"][-1].start
        self._held_out_from = None if "eval" in found else held_out_from(count)

    def _cuts_eval(self) -> bool:
        return self._held_out_from is not None

    def _origins(self, split: str) -> Any:
        is_cut = self._held_out_from is not None and split != "test"
        *stretches, last = self._stretches["train" if is_cut else split]
        first, end = 0, last.start
        if is_cut and self._held_out_from:
            first, end = (
                (0, self._held_out_from) if split == "train" else (self._held_out_from, end)
            )
        if not stretches:
            return None
        starts, files, lines = zip(*stretches, strict=True)
        own = {"starts": [start - first for start in starts], "files": files, "firsts": lines}
        return {"size": end - first, "unit": "line", **own}

    def generate(self, split: str) -> Iterator[dict[str, list[int]]]:
        names, eos, tokens = tuple(self.features), self._vocabulary.eos_id, 0
        unknown: Counter[str] = Counter()
        texts = (example[name] for example in self.examples(split) for name in names)
        normalized = map(self._vocabulary.normalize, texts)
        encoded = self._vocabulary.encode_lines(normalized, unknown=unknown)
        if names == ("targets",):
            encoded = ([*self._vocabulary.prefix_ids, *ids] for ids in encoded)
        for rows in zip(*[encoded] * len(names), strict=True):
            tokens += sum(map(len, rows)) + len(rows)
            yield {name: [*ids, eos] for name, ids in zip(names, rows, strict=True)}
        log.info(f"{split}: {tokens:,} tokens, {unknown.total():,} unknown to the vocabulary.")

    def examples(self, split: str) -> Iterable[Example]:
        if self._held_out_from is None or split == "test":
            return self.read(split)
        part = (0, self._held_out_from) if split == "train" else (self._held_out_from, None)
        return itertools.islice(self.read("train"), *part)

    def _make_vocabulary(self, corpora: Sequence["Corpus"]) -> Vocabulary:
        if self.vocabulary in _UNITS:
            examples = (example for one in corpora for example in one.examples("train"))
            lines = (
                unicodedata.normalize("NFC", text) for one in examples for text in one.values()
            )
            return Vocabulary.build(lines, unit=self.vocabulary, size=self.vocab_size)
        path = Path(self.vocabulary)
        if not path.exists() and path.parent.exists():  # Otherwise it may name a model on the hub.
            raise GlassrunError(
                f"--vocabulary must be {', '.join(_UNITS)} or a file, and there is no file "
                f"{self.vocabulary!r}."
            )
        if self.vocab_size is not None:
            raise GlassrunError(f"The size comes from {self.vocabulary}: leave out --vocab-size.")
        return Vocabulary.load(self.vocabulary)


class _Stretch(NamedTuple):
    """Examples from lines that follow each other."""

    start: int
    file: str = ""
    line: int = 0


def _stretches(examples: Iterable[Example]) -> list[_Stretch]:
    """The last is empty, and so starts at their count."""
    stretches, expected, count = [], ("", 0), 0
    for count, example in enumerate(examples, 1):
        if isinstance(example, Line):
            if example.place != expected:
                stretches.append(_Stretch(count - 1, *example.place))
            expected = example.place[0], example.place[1] + 1
    return [*stretches, _Stretch(count)]


def held_out_from(count: int) -> int:
    if count < 2:
        raise GlassrunError(
            f"--source holds {count} line(s), too few to keep some for evaluation. "
            "Give more, or name evaluation text with --eval-source."
        )
    held_out = min(_MOST_HELD_OUT, max(1, count // 20))
    log.info(f"The last {held_out:,} of {count:,} lines are held out as the split 'eval'.")
    return count - held_out
