"""The problem `chats`."""

import json
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import PositiveInt

from glassrun._data.chats.kind import FEATURES, Chats, record_of
from glassrun._data.chats.layouts import Chat, Row, named, read_chats
from glassrun._data.chats.template import ChatTemplate, Example, ready_for_chats
from glassrun._data.hold_out import sides
from glassrun._data.info import HoldOut
from glassrun._data.origins import Origins
from glassrun._data.pretrained import download_pretrained, model_settings
from glassrun._data.split_names import visible
from glassrun._data.splits import OwnData
from glassrun._data.tables.cells import Dialect
from glassrun._data.text.vocabulary import PretrainedVocabulary
from glassrun._util.errors import GlassrunError, log, option
from glassrun._util.order import Indices, derive_seed

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_USUAL_MAX_LENGTH, _MOST_HELD_OUT, _MOST_FAULTS = 4096, 1000, 5
_NOTICES = {
    "left out": (
        "{count} too long, with over {most:,} tokens, and left out. {first} {option} sets that, "
        "up to the model's limit."
    ),
    "shortened": (
        "{count} too long, with over {most:,} tokens. Their last turns are left out, and the "
        "earlier answers are kept whole. {first}"
    ),
    "cut": (
        "{count} too long, with a prompt of over {most:,} tokens. The encoder reads only that "
        "many, and the answers are kept whole. {first}"
    ),
    "inexact": (
        "{count} cut into other tokens as a whole chat than as a prompt and its answer. They are "
        "trained as the model will be prompted. {first}"
    ),
    "restored": (
        "{count} answered with text that the template would drop, such as reasoning. The answers "
        "are trained whole. {first}"
    ),
    "unknown": "{count} answered with letters that the tokenizer cannot write. {first}",
    "folded": "{count} answered in several lines, which the tokenizer joins with spaces. {first}",
    "calls": (
        "{count} calling tools, which the template does not write, so each call is written as a "
        "line of JSON. {first}"
    ),
}


@dataclass(kw_only=True)
class ChatsProblem(OwnData):
    """Your own chats, or prompts and answers, in the tokens of the model that will learn them.

    It reads JSON Lines, JSON, Parquet or any table, with `messages`, `conversations`, `prompt` and
    `completion`, or `instruction`, `input` and `output`.
    """

    pretrained: str = DEFAULT_MODEL
    """The Hugging Face model, or its folder, whose tokenizer and chat template are used."""
    prompt: str | None = None
    """The column of prompts, in a table of any other layout."""
    answer: str | None = None
    """The column of their answers."""
    max_length: PositiveInt | None = None
    """The most tokens in an example. Default: the model's limit, up to 4,096."""
    eval_fraction: float | None = None
    """The share to hold out. Default: 0.1, and at most 1,000 examples."""
    encoding: str | None = None
    """Such as cp1251 or shift_jis. Default: UTF-8, UTF-16, UTF-32 or Windows-1252."""
    no_header: bool = False
    """The first row is data. The columns are column_1, column_2 and so on."""
    sheet: str | None = None
    """A workbook's sheet. Default: the largest."""
    features = FEATURES
    name = "chats"

    def prepare(self, assets: Path) -> None:
        if (self.prompt is None) != (self.answer is None):
            raise GlassrunError(f"Give both {option('prompt')} and {option('answer')}.")
        if self.stratify:
            raise GlassrunError(f"{option('stratify')} needs a label of classes.")
        source = Path(self.source)
        paths = self._split_paths(visible(source) if source.is_dir() else ())
        self.kind = kind = self._kind()
        has_encoder = kind.start_id is not None
        own = PretrainedVocabulary.of(self.pretrained)
        (vocabulary := ready_for_chats(own, has_encoder)).save(assets)
        self._template = ChatTemplate(vocabulary, kind.max_length if has_encoder else None)
        if not (has_encoder or own.tokenizer.chat_template):
            turns = [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]
            plain = self._template.render(Chat(turns))
            log.info(f"{self.pretrained} has no chat template, so it gets a plain one: {plain!r}")
        self._spools = {split: self._read(path, kind.max_length) for split, path in paths.items()}
        self._chosen = self._keep_prompts_apart()

    def generate(self, split: str) -> Iterator[dict[str, Any]]:
        records = zip(self._spools[self._origin(split)], self._chosen[split], strict=True)
        return (record for record, is_chosen in records if is_chosen)

    def _origins(self, split: str) -> Origins:
        spool = self._spools[self._origin(split)]
        numbers = np.array(spool.numbers)[self._chosen[split]]
        return Origins(size=len(numbers), files=[spool.file], unit=spool.unit, firsts=numbers)

    def _columns(self) -> tuple[str, ...]:
        return (self.prompt, self.answer) if self.prompt and self.answer else ()

    def _described(self) -> dict[str, Any]:
        return {"columns": self._columns(), "hold_out": HoldOut() if self._holds_out else None}

    def _kind(self) -> Chats:
        folder = download_pretrained(self.pretrained)
        config, generation = model_settings(folder)
        limit = context_in(config)
        if limit and (self.max_length or 0) > limit:
            raise GlassrunError(f"{option('max_length')} is past this model's limit of {limit:,}.")
        # T5's positions are relative, so its length of training is a default and no limit.
        usual = limit or getattr(config, "n_positions", _USUAL_MAX_LENGTH)
        starts = (generation.decoder_start_token_id, generation.bos_token_id, config.eos_token_id)
        start = (
            next(one for one in starts if one is not None) if config.is_encoder_decoder else None
        )
        return Chats(self.max_length or min(usual, _USUAL_MAX_LENGTH), start)

    def _read(self, path: Path, most: int) -> "_Spool":
        dialect = Dialect(
            encoding=self.encoding, no_header=self.no_header, sheet=self.sheet, prose=True
        )
        spool, counts, firsts, rows = _Spool(path.name), Counter[str](), dict[str, str](), 0
        faults = _Faults()
        for row in read_chats(path, self._columns(), dialect, faults):
            rows, kept, too_long = rows + 1, list[Example](), list[Example]()
            with named(row.place, faults):
                if not row.chat.answers():
                    column = f" in {self.answer!r}" if self.answer else " to a prompt"
                    raise GlassrunError(f"it has no answer{column}.")
                kept, too_long = self._template.examples(row.chat, most)
            for example in kept:
                spool.add(example, row)
            for notice in self._notices(kept, too_long, most):
                counts[notice] += 1
                firsts.setdefault(notice, row.place)
        if faults:
            raise GlassrunError("\n".join(faults))
        if not rows:
            raise GlassrunError(f"{path} has no rows of data.")
        for notice, count in counts.items():
            text = _NOTICES[notice].format(
                count=f"{count:,} of {rows:,} examples {'is' if count == 1 else 'are'}",
                first=f"First: {firsts[notice]}.",
                most=most,
                option=option("max_length"),
            )
            if not spool.prompts:
                raise GlassrunError(text)
            log.warning(text)
        return spool

    def _notices(self, kept: list[Example], too_long: list[Example], most: int) -> Iterator[str]:
        template, unknown = self._template, self._template.vocabulary.tokenizer.unk_token_id
        if too_long:
            yield "shortened" if kept else "left out"
        for last in kept[-1:]:
            if template.source_length and last.trained.index(True) == most:
                whole = template.render(last.chat.prompt(), prompting=True)
                yield from ["cut"] if len(template.vocabulary.encode(whole)) > most else []
            if not all(one.is_exact for one in kept):
                yield "inexact"
            if any(one.is_restored for one in kept):
                yield "restored"
            answer = last.ids[last.trained.index(True) : last.length]
            if unknown in answer and unknown not in template.vocabulary.stop_ids:
                yield "unknown"
            if "\n" in last.chat.messages[-1]["content"].strip() and "\n" not in template.text(
                answer
            ):
                yield "folded"
            calls = any("tool_calls" in one for one in last.chat.messages)
            if calls and not template.writes_tool_calls:
                yield "calls"

    def _keep_prompts_apart(self) -> dict[str, sides.Mask]:
        """Which examples of its origin each split takes."""
        each = {split: np.array(one.prompts, np.int64) for split, one in self._spools.items()}
        # Where every chat opens alike, as with a greeting, its next question tells it apart.
        depth = int((each["train"] != each["train"][0]).any(axis=0).argmax())
        prompts: dict[str, Indices] = {split: one[:, depth] for split, one in each.items()}
        train = prompts["train"]
        chosen = {split: np.ones(len(one), bool) for split, one in prompts.items()}
        for split in sorted(prompts.keys() - {"train"}):
            chosen[split] = _new(prompts[split], train, "validation" if split == "eval" else split)
        if self._holds_out:
            if len(np.unique(train)) < 2:
                raise GlassrunError(
                    f"{self.source} has only one prompt, so none can be held out for validation. "
                    f"Add others, or give {option('eval_source')}."
                )
            share = self.eval_fraction or min(0.1, _MOST_HELD_OUT / len(train))
            held = sides.by_chance(train.astype(np.uint64), share, self._split_key()) == sides.HELD
            return chosen | {"train": ~held, "eval": held}
        return chosen


def _new(prompts: Indices, trained: Indices, split: str) -> sides.Mask:
    new = ~np.isin(prompts, trained)
    if not new.any():
        raise GlassrunError(
            f"Every prompt of the {split} data is in the training data too. Give other prompts, "
            f"or no {split} data."
        )
    if not new.all():
        count = f"{int((~new).sum()):,} of {len(new):,} {split} examples"
        log.warning(f"{count} are left out, since the training data has their prompts.")
    return new


def context_in(config: Any) -> int | None:
    """The most positions that a model of transformers has, if it has a limit."""
    return getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)


class _Faults(list[str]):
    """Several bad rows are named at once, and a file of nothing else is refused quickly."""

    def append(self, fault: str) -> None:
        if len(self) == _MOST_FAULTS:
            raise GlassrunError("\n".join([*self, "There are more such rows."]))
        super().append(fault)


class _Spool:
    """Records in a temporary file, so that they are tokenised once and need not fit in memory."""

    def __init__(self, file: str) -> None:
        self.file, self.unit, self.numbers = file, "line", list[int]()
        self._file = tempfile.TemporaryFile("w+", encoding="utf-8")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        # Digests of what was asked before the first answer, before the second, and of all.
        self.prompts: list[list[int]] = []

    def add(self, example: Example, row: Row) -> None:
        print(json.dumps(record_of(example, row.number)), file=self._file)
        self.unit = row.place.split()[-2]
        self.numbers.append(row.number)
        messages, answers = row.chat.messages, row.chat.answers()
        openings = (messages[:place] for place in (answers[0], answers[:2][-1]))
        asked = [[one for one in opening if one["role"] == "user"] for opening in openings]
        given = [one for one in messages if one["role"] != "assistant"]
        self.prompts.append([*map(_digest, asked), _digest(given)])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._file.seek(0)
        return map(json.loads, self._file)


def _digest(messages: list[dict[str, Any]]) -> int:
    """Neither case nor spacing makes a prompt new."""
    return derive_seed(*(" ".join(one["content"].casefold().split()) for one in messages))
