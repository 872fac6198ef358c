"""The two-way map between text and token ids."""

import base64
import functools
import itertools
import json
import re
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from glassrun._data.lines import read_lines
from glassrun._data.pretrained import download_pretrained, load_tokenizer, model_settings
from glassrun._data.text import units
from glassrun._util.errors import GlassrunError, import_extra, unknown_name
from glassrun._util.files import StrPath, check_format, read_json, write_json

FILE_NAME = "vocabulary.json"
_FORMAT = 1
_PRETRAINED_FORMAT = 3
_PAD, _EOS, _UNK = "<pad>", "<EOS>", "<unk>"
_PLAIN: dict[str, units.Unit] = {
    "words": units.Words(),
    "characters": units.Characters(),
    "bytes": units.Bytes(),
}
_BYTES_AND_RESERVED = 258
_BATCH_CHARACTERS = 1 << 20


class Vocabulary:
    """Numbered tokens, and the rule that cuts text into them.

        vocabulary = Vocabulary.build(read_lines("train.txt"), unit="subwords", size=8000)
        vocabulary.decode(vocabulary.encode("A dog runs."))

    `eos_id` ends a line, and `start_ids` stand before it. Any of `stop_ids` ends a generated one.
    Both hold only `eos_id`, unless a pretrained model has others. `pad_id` and `unk_id` are None
    where the vocabulary has no such token. Only a pretrained model's vocabulary lets a text spell
    out a token such as `eos_id`.
    """

    # Those of `start_ids` that are stored with each line, since the EOS before it will not do.
    prefix_ids: tuple[int, ...] = ()

    def __init__(
        self, tokens: Sequence[str], *, unit: str = "words", merges: Sequence[Sequence[str]] = ()
    ) -> None:
        self.tokens, self.unit, self._merges = tuple(tokens), unit, merges
        self._ids = {token: number for number, token in enumerate(tokens)}
        # tensor2tensor closes its reserved subwords with "_" in some files and not in others.
        eos, pad = self._find(_EOS, _EOS + "_"), self._find(_PAD, _PAD + "_")
        if eos is None:
            raise GlassrunError(f"A vocabulary needs the token {_EOS}, which ends each line.")
        self.eos_id, self.pad_id = eos, pad
        self.stop_ids: tuple[int, ...] = (eos,)
        self.unk_id = self._find(_UNK, "<UNK>", "UNK") if unit in _PLAIN else None
        self._ids = {token: i for token, i in self._ids.items() if i not in (eos, pad)}
        if unit == "subwords":
            self._unit: units.Unit = units.Subwords(tokens, merges)
        elif unit == "tensor2tensor":
            self._unit = units.Tensor2TensorSubwords(list(self._ids))
        elif unit in _PLAIN:
            self._unit = _PLAIN[unit]
        else:
            raise unknown_name("unit of text", unit, [*_PLAIN, "subwords"])

    @classmethod
    def build(
        cls, lines: Iterable[str], *, unit: str = "subwords", size: int | None = None
    ) -> "Vocabulary":
        """Learn `words`, `characters`, `bytes` or `subwords` from lines of text.

        `size` is the most tokens to keep, reserved ones included. Without it, all words or
        characters are kept, commonest first, or 8,192 subwords.
        """
        if unit not in (*_PLAIN, "subwords"):
            raise unknown_name("unit of text", unit, [*_PLAIN, "subwords"])
        refuse_one_string(lines)
        least = _BYTES_AND_RESERVED if unit in ("bytes", "subwords") else 4
        if size is not None and size < least:
            raise GlassrunError(f"A vocabulary of {unit} needs a size of {least} or more: {size}.")
        if unit == "bytes":
            return cls([_PAD, _EOS, *map(chr, range(256))], unit=unit)
        if unit == "subwords":
            tokens, merges = units.train_subwords(lines, (size or 8192) - 2)
            return cls([_PAD, _EOS, *tokens], unit=unit, merges=merges)
        counts: Counter[str] = Counter()
        for line in lines:
            counts.update(_PLAIN[unit].split(line))
        found = sorted(counts.keys() - {_PAD, _EOS, _UNK}, key=lambda one: (-counts[one], one))
        return cls([_PAD, _EOS, _UNK, *found][:size], unit=unit)

    @classmethod
    def load(cls, path: StrPath) -> "Vocabulary":
        """Read a saved vocabulary, the folder or run that has one, or tensor2tensor's files.

        A Hugging Face model's folder or name gives that model's tokenizer.
        """
        if Path(path, "config.json").is_file() or _is_hub_name(path):
            return PretrainedVocabulary.of(path)
        if Path(path, "assets", FILE_NAME).is_file():
            path = Path(path, "assets")
        path = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
        merges = []
        if path.suffix == ".json":
            stored = read_json(path)
            check_format(path, stored.get("format"), _PRETRAINED_FORMAT)
            if stored.get("unit") == "pretrained":
                return PretrainedVocabulary(stored)
            if not isinstance(stored.get("tokens"), list):
                raise GlassrunError(f"{path} is not a vocabulary: it lists no tokens.")
            tokens, unit, merges = stored["tokens"], stored.get("unit"), stored.get("merges", [])
        else:
            tokens, unit = _read_tensor2tensor(path)
        try:
            return cls(tokens, unit=str(unit), merges=merges)
        except GlassrunError as error:
            raise GlassrunError(f"{path}: {error}") from None

    def save(self, path: StrPath) -> None:
        """Write to a `.json` file, or to `vocabulary.json` in a folder."""
        path = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
        if path.suffix != ".json":
            raise GlassrunError(f"Save a vocabulary to a folder or a .json file, not to {path}.")
        write_json(path, self._stored())

    def _stored(self) -> dict[str, Any]:
        return {"format": _FORMAT, "unit": self.unit, "tokens": self.tokens, "merges": self._merges}

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def start_ids(self) -> tuple[int, ...]:
        """What a language model reads before the first token of a line."""
        return self.prefix_ids or (self.eos_id,)

    def normalize(self, text: str) -> str:
        """Some systems save an accent apart from its letter. This joins the two."""
        return unicodedata.normalize("NFC", text)

    def encode(self, text: str, *, unknown: Counter[str] | None = None) -> list[int]:
        """The ids of `text`, with no EOS. Tokens that become UNK are counted in `unknown`."""
        tokens = self._unit.split(text)
        missing = [token for token in tokens if token not in self._ids]
        if missing and self.unk_id is None:
            raise GlassrunError(f"The vocabulary has neither {missing[0]!r} nor {_UNK}.")
        if unknown is not None:
            unknown.update(missing)
        return [self._ids.get(token, self.unk_id or 0) for token in tokens]

    def encode_lines(
        self, lines: Iterable[str], *, unknown: Counter[str] | None = None
    ) -> Iterator[list[int]]:
        """Encode each line, as `encode` does. For subwords this uses all the cores."""
        refuse_one_string(lines)
        if self.unit not in ("subwords", "pretrained"):
            return (self.encode(line, unknown=unknown) for line in lines)
        return _one_batch_ahead(self._encode_batch, lines)

    def _encode_batch(self, lines: list[str]) -> list[list[int]]:
        assert isinstance(self._unit, units.Subwords)
        return self._unit.ids_of(lines)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids` up to the first EOS, without padding."""
        tokens = []
        for number in map(int, ids):
            if number == self.eos_id:
                break
            if not 0 <= number < len(self):
                raise GlassrunError(f"Id {number} is outside the vocabulary of {len(self):,}.")
            if number != self.pad_id:
                tokens.append(self.tokens[number])
        return self._unit.join(tokens)

    def _pieces(self, ids: Sequence[int]) -> list[str]:
        """The text that each id adds, with its leading space. Special tokens are spelled out.

        A character of several tokens goes to the first of them, and leaves the others empty.
        """
        # Only the decoder knows its marks and its spacing, so it is given each prefix in turn.
        text, matched, ends = self._spell(ids), 0, [0]
        for count in range(1, len(ids) + 1):
            head = self._spell(ids[:count])
            while matched < len(head) and text.startswith(head[matched], matched):
                matched += 1
            is_inside_character = not text.startswith(head)
            ends.append(max(ends[-1], matched + is_inside_character))
        return [text[start:end] for start, end in itertools.pairwise(ends)]

    def _spell(self, ids: Sequence[int]) -> str:
        return self._unit.join([self.tokens[number] for number in ids])

    def _find(self, *spellings: str) -> int | None:
        return next((self._ids[one] for one in spellings if one in self._ids), None)


class PretrainedVocabulary(Vocabulary):
    """transformers' own `tokenizer`, with one token for each row of the model.

    It is stored as the files that the tokenizer saves. Format 2 holds only its rules for cutting
    text, and keeps what its runs were trained with: no start token, and no markers in a text.
    """

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self._settings, self.source = dict(stored), str(stored["source"])
        self.unit, self.pad_id, self.unk_id = "pretrained", None, None
        self.eos_id = stored["eos_id"]
        self.stop_ids = tuple(stored.get("stop_ids", [self.eos_id]))
        self.prefix_ids = tuple(stored.get("prefix_ids", ()))
        self.is_of_format_2 = "files" not in stored

    @classmethod
    def of(cls, name: StrPath) -> "PretrainedVocabulary":
        folder = download_pretrained(name)
        tokenizer, (config, generation) = load_tokenizer(folder, name), model_settings(folder)
        size = getattr(config.get_text_config(decoder=True), "vocab_size", len(tokenizer))
        ends = generation.eos_token_id
        ends = [tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        stops = [one for one in dict.fromkeys(ends) if one is not None and 0 <= one < size]
        if not stops:
            raise GlassrunError(f"{name} has no token that ends a text: it is no language model.")
        return cls(
            {
                "format": _PRETRAINED_FORMAT,
                "unit": "pretrained",
                "source": str(folder.resolve()) if Path(name).is_dir() else str(name),
                "size": size,
                "eos_id": stops[0],
                "stop_ids": stops,
                "prefix_ids": added_around(tokenizer)[0],
                "files": _files_of(tokenizer),
            }
        )

    def with_template(self, template: Any, stop_ids: Iterable[int]) -> "PretrainedVocabulary":
        """With this chat template, and these among its `stop_ids`."""
        tokenizer = _opened(*self._settings["files"].items())
        tokenizer.chat_template = template
        stops = list(dict.fromkeys([*self.stop_ids, *stop_ids]))
        return type(self)(self._settings | {"files": _files_of(tokenizer), "stop_ids": stops})

    @functools.cached_property
    def tokenizer(self) -> Any:
        if not self.is_of_format_2:
            return _shared(*self._settings["files"].items())
        rules = json.dumps(self._settings["tokenizer"])
        return import_extra("transformers", "pretrained").PreTrainedTokenizerFast(
            tokenizer_object=import_extra("tokenizers", "text").Tokenizer.from_str(rules),
            split_special_tokens=True,
        )

    @functools.cached_property
    def tokens(self) -> tuple[str, ...]:  # type: ignore[override]
        """A spare row of the model has an empty one."""
        names = {number: token for token, number in self.tokenizer.get_vocab().items()}
        size = self._settings.get("size") or max(names) + 1
        return tuple(names.get(number, "") for number in range(size))

    def __len__(self) -> int:
        return self._settings.get("size") or len(self.tokens)

    def normalize(self, text: str) -> str:
        return super().normalize(text) if self.is_of_format_2 else text

    def encode(self, text: str, *, unknown: Counter[str] | None = None) -> list[int]:
        return self._encode_batch([text])[0]

    def _encode_batch(self, lines: list[str]) -> list[list[int]]:
        if not lines:
            return []
        rows = self.tokenizer(lines, add_special_tokens=False, verbose=False)["input_ids"]
        return list(map(self.within_model, rows))

    def within_model(self, ids: list[int]) -> list[int]:
        """A tokenizer may know more tokens than its model has rows for."""
        if ids and max(ids) >= len(self):
            raise GlassrunError(
                f"The text holds {self.tokenizer.convert_ids_to_tokens(max(ids))!r}, and "
                f"{self.source} has no embedding for that token. Take it out of the text, or "
                "call resize_token_embeddings on the model and save it."
            )
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        line = itertools.takewhile(lambda number: number != self.eos_id, map(int, ids))
        shown = [number for number in line if number not in self.prefix_ids]
        return str(self.tokenizer.decode(shown, skip_special_tokens=self.is_of_format_2))

    def _spell(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _stored(self) -> dict[str, Any]:
        return self._settings


def added_around(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that a tokenizer of transformers puts before a text, and after it."""
    bare, whole = (tokenizer.encode("a", add_special_tokens=added) for added in (False, True))
    start = next(at for at in range(len(whole) + 1) if whole[at : at + len(bare)] == bare)
    return whole[:start], whole[start + len(bare) :]


def _files_of(tokenizer: Any) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder, save_jinja_files=False)
        files = sorted(Path(folder).iterdir())
        return {file.name: base64.b64encode(file.read_bytes()).decode() for file in files}


def _opened(*files: tuple[str, str]) -> Any:
    loader = import_extra("transformers", "pretrained").AutoTokenizer
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files:
            Path(folder, Path(name).name).write_bytes(base64.b64decode(content))
        return loader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


_shared = functools.lru_cache(2)(_opened)  # A large one takes seconds to open.


def refuse_one_string(lines: object) -> None:
    """Its characters would pass for lines."""
    if isinstance(lines, str):
        raise GlassrunError("Expected lines of text, but found one string. Put it in a list.")


def _one_batch_ahead(
    encode: Callable[[list[str]], list[list[int]]], lines: Iterable[str]
) -> Iterator[list[int]]:
    """A batch is encoded while the caller is busy with the one before it."""
    with ThreadPoolExecutor(1, "glassrun-encode") as thread:
        coming = thread.submit(encode, [])
        for batch in _batches(lines):
            done, coming = coming, thread.submit(encode, batch)
            yield from done.result()
        yield from coming.result()


def _batches(lines: Iterable[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for line in lines:
        batch.append(line)
        size += len(line) + 32
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _is_hub_name(path: StrPath) -> bool:
    """OWNER/NAME, unless OWNER is a folder here: that is a mistyped path."""
    named = isinstance(path, str) and re.fullmatch(r"\w[\w-]*/[\w.-]+", path)
    return bool(named) and not Path(path).parent.exists()


def _read_tensor2tensor(path: Path) -> tuple[list[str], str]:
    """The tokens of a file that has one a line, and their unit."""
    tokens = list(read_lines(path))
    # Older subword files have no telling suffix, but every line of theirs is quoted.
    quoted = [line[:1] == line[-1:] and line[:1] in ("'", '"') for line in tokens]
    if path.suffix == ".subwords" or all(quoted):
        pieces = [line[1:-1] if bare else line for line, bare in zip(tokens, quoted, strict=True)]
        return pieces, "tensor2tensor"
    tokens = [token.strip() for token in tokens]
    # Added at the end, UNK moves no id.
    return tokens if {_UNK, "<UNK>", "UNK"} & set(tokens) else [*tokens, _UNK], "words"
