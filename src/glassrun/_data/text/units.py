"""The ways of cutting text into tokens, and of joining tokens into text."""

import itertools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from glassrun._util.errors import import_extra


class Unit(Protocol):
    def split(self, text: str) -> list[str]: ...

    def join(self, tokens: Sequence[str]) -> str: ...


class Words:
    def split(self, text: str) -> list[str]:
        return text.split()

    def join(self, tokens: Sequence[str]) -> str:
        return " ".join(tokens)


class Characters:
    def split(self, text: str) -> list[str]:
        return list(text)

    def join(self, tokens: Sequence[str]) -> str:
        return "".join(tokens)


class Bytes:
    """UTF-8 bytes, each named by the character of the same number."""

    def split(self, text: str) -> list[str]:
        return list(text.encode(errors="replace").decode("latin-1"))

    def join(self, tokens: Sequence[str]) -> str:
        return "".join(tokens).encode("latin-1").decode(errors="replace")


class Subwords:
    """Byte-level BPE, which spells any text exactly.

    A space is put in front, so that a line's first word gets the tokens that it has elsewhere.
    """

    def __init__(self, tokens: Sequence[str], merges: Sequence[Sequence[str]]) -> None:
        ids = {token: number for number, token in enumerate(tokens)}
        self._tokenizer = _byte_level(ids, [tuple(merge) for merge in merges])

    def split(self, text: str) -> list[str]:
        return list(self._tokenizer.encode(" " + text).tokens) if text else []

    def ids_of(self, texts: Sequence[str]) -> list[list[int]]:
        return ids_in_parallel(self._tokenizer, [text and " " + text for text in texts])

    def join(self, tokens: Sequence[str]) -> str:
        return str(self._tokenizer.decoder.decode(tokens)).removeprefix(" ")


def ids_in_parallel(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """The library works on every core, and lets other threads run meanwhile."""
    return [one.ids for one in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def train_subwords(lines: Iterable[str], size: int) -> tuple[list[str], list[list[str]]]:
    """At most `size` tokens, the 256 bytes included, and the merges that build them."""
    library = import_extra("tokenizers", "text")
    trainer = library.trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        show_progress=False,
        initial_alphabet=library.pre_tokenizers.ByteLevel.alphabet(),
    )
    tokenizer = _byte_level({}, [])
    # Merging within one word takes quadratic time, so a run without spaces is cut short.
    tokenizer.train_from_iterator((" " + _LONG_RUN.sub(r"\1", line) for line in lines), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), model["merges"]


_LONG_RUN = re.compile(r"(?<!\S)(\S{1000})\S+")


def _byte_level(ids: dict[str, int], merges: list[tuple[str, ...]]) -> Any:
    library = import_extra("tokenizers", "text")
    tokenizer = library.Tokenizer(library.models.BPE(ids, merges))
    tokenizer.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = library.decoders.ByteLevel()
    return tokenizer


class Tensor2TensorSubwords:
    r"""Words are escaped, closed with `_`, and matched greedily, longest piece first.

    A word is a run of alphanumeric characters, or of others; a lone space between two words is
    left out. `\u` is an underscore, `\\` a backslash and `\123;` a code point.
    """

    def __init__(self, tokens: Sequence[str]) -> None:
        self._pieces = set(tokens)
        self._longest = max(map(len, tokens))
        self._alphabet = {token for token in tokens if len(token) == 1} - {"\n"}

    def split(self, text: str) -> list[str]:
        words = ["".join(run) for _, run in itertools.groupby(text, str.isalnum)]
        pieces = []
        for position, word in enumerate(words):
            if word == " " and 0 < position < len(words) - 1:
                continue
            escaped, start = "".join(map(self._escape, word)) + "_", 0
            while start < len(escaped):
                end = min(len(escaped), start + self._longest)
                while end > start + 1 and escaped[start:end] not in self._pieces:
                    end -= 1
                pieces.append(escaped[start:end])
                start = end
        return pieces

    def join(self, tokens: Sequence[str]) -> str:
        text = ""
        for escaped in "".join(tokens).split("_"):
            word = re.sub(r"\\u|\\\\|\\([0-9]{1,7});", _unescape, escaped)
            text += " " + word if word[:1].isalnum() and text[-1:].isalnum() else word
        return text

    def _escape(self, character: str) -> str:
        if character in "\\_":
            return "\\u" if character == "_" else "\\\\"
        return character if character in self._alphabet else f"\\{ord(character)};"


def _unescape(match: re.Match[str]) -> str:
    if match[1] is None:
        return "_" if match[0] == "\\u" else "\\"
    point = int(match[1])
    return "\ufffd" if point > 0x10FFFF or 0xD800 <= point <= 0xDFFF else chr(point)
