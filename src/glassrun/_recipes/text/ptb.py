"""The Penn Treebank (Marcus et al., 1993), as Mikolov prepared it for language modelling."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from glassrun import (
    GlassrunError,
    LanguageModelling,
    download,
    read_archive,
    read_lines,
    register_problem,
)
from glassrun._recipes.text.corpus import Corpus, Example

URL = "http://www.fit.vutbr.cz/~imikolov/rnnlm/simple-examples.tgz"
CHECKSUM = "md5:30177ea32e27c525793142b6bf2c8e2d"
_SPLITS = {"ptb.train.txt": "train", "ptb.valid.txt": "eval", "ptb.test.txt": "test"}


@register_problem("lmptb_10k", "languagemodel_ptb10k")
@dataclass(kw_only=True)
class PennTreebank(Corpus):
    """The Penn Treebank language-modelling benchmark, by its 10,000 words."""

    source: Path | None = None
    """The archive, or a folder with ptb.train.txt, ptb.valid.txt and ptb.test.txt."""
    tmp_dir: Path | None = None
    """Where those are looked for, and else downloaded."""
    vocabulary: str = field(default="words", init=False)
    vocab_size: int | None = field(default=None, init=False)
    kind = LanguageModelling()

    def locate(self) -> Iterable[str]:
        self._lines: dict[str, list[str]] = {}
        folder = self.source or self.tmp_dir or Path.home() / ".cache" / "glassrun" / "ptb"
        for place in (folder, folder / "data", folder / "simple-examples" / "data"):
            if (place / "ptb.train.txt").is_file():
                present = {
                    name: split for name, split in _SPLITS.items() if (place / name).exists()
                }
                self._lines = {
                    split: list(read_lines(place / name, encoding=self.encoding))
                    for name, split in present.items()
                }
                break
        else:
            place = self.source or download(URL, folder, checksum=CHECKSUM)
            if (place / Path(URL).name).is_file():
                place /= Path(URL).name
            for name, file in read_archive(place):
                if split := _SPLITS.get(Path(name).name):
                    self._lines[split] = list(read_lines(file, encoding=self.encoding))
        if missing := [name for name, split in _SPLITS.items() if split not in self._lines]:
            raise GlassrunError(f"{place} lacks {' and '.join(missing)}, which {URL} holds.")
        return self._lines

    def read(self, split: str) -> Iterator[Example]:
        return ({"targets": line.strip()} for line in self._lines[split])


@register_problem("lmptb_characters", "languagemodel_ptb_characters")
@dataclass(kw_only=True)
class PennTreebankCharacters(PennTreebank):
    """The Penn Treebank language-modelling benchmark, by characters."""

    vocabulary: str = field(default="characters", init=False)
