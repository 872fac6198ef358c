"""Problems for the user's own text: plain files, parallel files, tensor2tensor's shards."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glassrun import (
    GlassrunError,
    LanguageModelling,
    Problem,
    TextToText,
    Vocabulary,
    read_lines,
    register_problem,
)
from glassrun._recipes.text.corpus import IDS, Corpus, Example, Line, held_out_from
from glassrun._recipes.text.files import files_by_split, find_files, log
from glassrun.records import read_examples, read_records

_Lines = Callable[[Path], Iterator[str]]
_QUOTED_CELL = re.compile(r'"([^"]|"")*"')


@register_problem("text")
@dataclass(kw_only=True)
class Text(Corpus):
    """Language modelling on any text: a file, a folder or a pattern."""

    source: Path
    eval_source: Path | None = None
    test_source: Path | None = None
    kind = LanguageModelling()

    def locate(self) -> Iterable[str]:
        self._files = files_by_split(self.source, self.eval_source, self.test_source)
        return self._files

    def read(self, split: str) -> Iterator[Example]:
        for path in self._files[split]:
            for number, line in enumerate(read_lines(path, encoding=self.encoding), 1):
                yield Line(targets=line).at(path, number)


@register_problem("translate")
@dataclass(kw_only=True)
class Translate(Corpus):
    """Text to text: --source and --target files, a two-column TSV, or a folder and --languages."""

    source: Path
    target: Path | None = None
    """The file whose lines are the answers to those of --source."""
    eval_source: Path | None = None
    eval_target: Path | None = None
    test_source: Path | None = None
    test_target: Path | None = None
    languages: str | None = None
    """Such as `en,de`: pairs each `NAME.en` with `NAME.de`, gzipped or not."""
    kind = TextToText()

    def locate(self) -> Iterable[str]:
        files = files_by_split(self.source, self.eval_source, self.test_source)
        targets = {"train": self.target, "eval": self.eval_target, "test": self.test_target}
        for split, target in targets.items():
            if target is not None and len(files.get(split, ())) != 1:
                flag = "--source" if split == "train" else f"--{split}-source"
                raise GlassrunError(
                    f"{target} needs exactly one file, given with {flag}, to pair with. "
                    "For several pairs, give their folder and --languages."
                )
        self._pairs = {split: self._pair(paths, targets[split]) for split, paths in files.items()}
        return self._pairs

    def read(self, split: str) -> Iterator[Example]:
        for source, target in self._pairs[split]:
            lines = functools.partial(read_lines, encoding=self.encoding)
            pairs = _columns(source, lines) if target is None else _parallel(source, target, lines)
            for number, inputs, targets in pairs:
                yield Line(inputs=inputs, targets=targets).at(source, number)

    def _pair(self, paths: list[Path], target: Path | None) -> list[tuple[Path, Path | None]]:
        if target is not None or self.languages is None:
            return [(path, target) for path in paths]
        first, _, second = self.languages.partition(",")
        if not first or not second or "," in second:
            raise GlassrunError(f"--languages needs two suffixes, as in en,de: {self.languages!r}.")
        pairs: list[tuple[Path, Path | None]] = [
            (
                path,
                path.with_name(f"{path.name.removesuffix(f'.{first}{packed}')}.{second}{packed}"),
            )
            for path in paths
            for packed in ("", ".gz")
            if path.name.endswith(f".{first}{packed}")
        ]
        if not pairs:
            names = ", ".join(path.name for path in paths[:6])
            raise GlassrunError(
                f"--languages finds no .{first} or .{first}.gz file to go with {names}."
            )
        return pairs


def _parallel(source: Path, target: Path, lines: _Lines) -> Iterator[tuple[int, str, str]]:
    pairs = itertools.zip_longest(lines(source), lines(target))
    for number, (first, second) in enumerate(pairs, 1):
        if first is None or second is None:
            sources, targets = (sum(1 for _ in lines(path)) for path in (source, target))
            raise GlassrunError(
                f"{source} has {sources} lines and {target} has {targets}. "
                "Parallel files need one line each for every example."
            )
        yield number, first, second


def _columns(path: Path, lines: _Lines) -> Iterator[tuple[int, str, str]]:
    quoted = _is_quoted(path, lines)
    for number, line in enumerate(lines(path), 1):
        if not line.strip():
            continue
        cells = line.split("\t")
        if len(cells) < 2 or any(cells[2:]):
            raise GlassrunError(
                f"{path}, line {number}, has {len(cells)} column(s), and a TSV of pairs needs 2. "
                "For parallel files, name the other with --target, or give --languages en,de."
            )
        if quoted:
            cells = [cell[1:-1].replace('""', '"') if '"' in cell else cell for cell in cells]
        yield number, cells[0], cells[1]


def _is_quoted(path: Path, lines: _Lines) -> bool:
    """A corpus holds quotes as they are. A spreadsheet doubles them, or quotes every cell."""
    doubled, everywhere = False, True
    for line in lines(path):
        for cell in filter(None, line.split("\t")):
            if '"' not in cell:
                everywhere = False
            elif _QUOTED_CELL.fullmatch(cell):
                doubled = doubled or '"' in cell[1:-1]
            else:
                return False
    return doubled or everywhere


@register_problem("tensor2tensor", "t2t")
@dataclass(kw_only=True)
class Tensor2Tensor(Problem):
    """tensor2tensor's shards, used in place: a folder or a pattern, and their --vocabulary."""

    source: Path
    eval_source: Path | None = None
    test_source: Path | None = None
    vocabulary: Path | None = None
    """Default: the one vocabulary beside the shards."""

    def prepare(self, assets: Path) -> None:
        files = files_by_split(self.source, self.eval_source, self.test_source)
        shards = {split: [p for p in paths if "-of-" in p.name] for split, paths in files.items()}
        self._shards = {split: paths for split, paths in shards.items() if paths}
        if "train" not in self._shards:
            raise GlassrunError(f"{self.source} holds no shard like NAME-train-00000-of-00010.")
        train = self._shards["train"]
        names = sorted({path.name.rpartition("-train-")[0] for path in train})
        if len(names) > 1:
            raise GlassrunError(
                f"{self.source} holds the shards of {len(names)} problems. "
                f"Choose one: --source '{train[-1].parent / names[-1]}-*'"
            )
        for split, paths in self._shards.items():
            of = re.search(r"-of-(\d+)", paths[0].name)
            if of and len(paths) < int(of[1]):
                log.warning(
                    f"The split {split!r} has only {len(paths)} of its {int(of[1])} shards."
                )
        if not any("train" in path.name for path in train):
            log.warning(f"There is no train shard, so {train[0].name} is trained on in its place.")
        self._cut: int | None = None
        self._lacks_eval = "eval" not in self._shards
        if self._lacks_eval:
            if len(train) == 1:
                self._cut = held_out_from(sum(1 for _ in read_records(train)))
            else:
                other = "other " * ("-dev-" in train[-1].name)
                log.info(f"There is no {other}dev shard, so {train[-1].name} is the split 'eval'.")
            self._shards |= {"train": train[:-1] or train, "eval": train[-1:]}
        self.splits = tuple(split for split in ("train", "eval", "test") if split in self._shards)
        Vocabulary.load(self.vocabulary or _vocabulary_in(train[0].parent)).save(assets)
        # Early language-model shards hold a lone padding id as their inputs.
        has_inputs = any(next(iter(read_examples(train[0])), {}).get("inputs", ()))
        self.kind = TextToText() if has_inputs else LanguageModelling()
        self.features = dict.fromkeys(self.kind.feature_names(), IDS)

    def _cuts_eval(self) -> bool:
        return self._lacks_eval

    def existing(self, split: str) -> list[Path] | None:
        """A lone shard is copied, so that its end can be held out."""
        return None if self._cut and split != "test" else self._shards[split]

    def generate(self, split: str) -> Iterator[dict[str, Any]]:
        start, stop = (0, self._cut) if split == "train" else (self._cut, None)
        for example in itertools.islice(read_examples(self._shards[split]), start, stop):
            yield {name: example.get(name, ()) for name in self.features}


def _vocabulary_in(folder: Path) -> Path:
    found = [
        path
        for path in find_files(folder)
        if path.suffix in (".subwords", ".tokens") or path.name.startswith(("vocab.", "tokens."))
    ]
    if len(found) != 1:
        raise GlassrunError(
            f"{folder} holds {len(found)} vocabularies. Name one with --vocabulary."
        )
    return found[0]
