"""Small text-to-text problems over digits, which need no download."""

import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from glassrun import Problem, TextToText, Vocabulary, register_problem
from glassrun._recipes.text.corpus import IDS

_DIGITS = "0123456789"
_SPLIT_OF_TENTH = ["train"] * 8 + ["eval", "test"]


@dataclass(kw_only=True)
class Algorithmic(Problem):
    """Each symbol is a word, so lines read `3 1 4`."""

    max_length: Annotated[int, Field(ge=2, le=1000)] = 10
    """The most digits in a sequence, or in each number of a sum."""
    train_examples: Annotated[int, Field(ge=1)] = 20_000
    """Training examples. The other splits have a fortieth as many."""
    kind = TextToText()
    features = dict.fromkeys(("inputs", "targets"), IDS)
    splits = ("train", "eval", "test")
    _vocabulary = Vocabulary(["<pad>", "<EOS>", "<unk>", *_DIGITS, "+"])

    def question(self, rng: random.Random) -> str:
        return "".join(rng.choices(_DIGITS, k=rng.randint(1, self.max_length)))

    def answer(self, question: str) -> str:
        raise NotImplementedError

    def prepare(self, assets: Path) -> None:
        self._vocabulary.save(assets)

    def generate(self, split: str) -> Iterator[dict[str, list[int]]]:
        rng = random.Random(split)
        questions = iter(lambda: self.question(rng), None)
        # A hash gives each question to one split, so that none is both trained and tested on.
        ours = (one for one in questions if _SPLIT_OF_TENTH[zlib.crc32(one.encode()) % 10] == split)
        for _ in range(
            self.train_examples if split == "train" else max(1, self.train_examples // 40)
        ):
            question = next(ours)
            yield {"inputs": self._ids(question), "targets": self._ids(self.answer(question))}

    def _ids(self, symbols: str) -> list[int]:
        return [*self._vocabulary.encode(" ".join(symbols)), self._vocabulary.eos_id]


@register_problem("algorithmic_copy")
class Copy(Algorithmic):
    """Repeat digits: `3 1 4` gives `3 1 4`."""

    def answer(self, question: str) -> str:
        return question


@register_problem("algorithmic_reverse")
class Reverse(Algorithmic):
    """Reverse digits: `3 1 4` gives `4 1 3`."""

    def answer(self, question: str) -> str:
        return question[::-1]


@register_problem("algorithmic_sort")
class Sort(Algorithmic):
    """Sort digits: `3 1 4` gives `1 3 4`."""

    def answer(self, question: str) -> str:
        return "".join(sorted(question))


@register_problem("algorithmic_addition")
class Addition(Algorithmic):
    """Add two numbers written lowest digit first, as carries run: `7 1 + 5` gives `2 2`."""

    def question(self, rng: random.Random) -> str:
        numbers = (rng.randrange(10 ** rng.randint(1, self.max_length)) for _ in range(2))
        return "+".join(str(number)[::-1] for number in numbers)

    def answer(self, question: str) -> str:
        return str(sum(int(number[::-1]) for number in question.split("+")))[::-1]
