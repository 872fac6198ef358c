"""Draws what a text model attends to in one sentence, by layer and head."""

import base64
import re
import unicodedata
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from glassrun._data.chats.layouts import Chat
from glassrun._data.text.starts import start_of
from glassrun._data.text.vocabulary import Vocabulary
from glassrun._probes.attention import WEIGHTS
from glassrun._probes.capturing import Collector
from glassrun._torch.devices import device_of
from glassrun._torch.modules import evaluating
from glassrun._util.errors import GlassrunError, unknown_name
from glassrun._util.terminal import printable
from glassrun.debug._shown import render

_MOST_TOKENS = 128
_MARKS = str.maketrans(" \n\t", "␣↵⇥")
_CROSS_NAMES = re.compile("cross|multihead|encoder_attn|EncDec")


class Label(NamedTuple):
    text: str
    part: str = ""  # Such as 2/3, where several tokens spell the text.


@dataclass
class Layer:
    name: str
    rows: list[Label]
    columns: list[Label]
    weights: Tensor  # [heads, rows, columns]
    rows_are_source: bool
    columns_are_source: bool

    def packed(self) -> str:
        """The weights in thousandths, which deflate to under a byte each. NaN is -1."""
        thousandths = (self.weights * 1000).round().nan_to_num(-1).numpy().astype("<i2")
        return base64.b64encode(zlib.compress(thousandths.tobytes())).decode()


def labels_of(vocabulary: Vocabulary, ids: list[int]) -> list[Label]:
    groups: list[list[str]] = []
    for number, piece in zip(ids, vocabulary._pieces(ids), strict=True):
        if not vocabulary.tokens[number]:  # A spare row of a pretrained model has no text.
            groups.append([f"<{number}>"])
        elif piece or not groups:
            # The space before a whole word says nothing, and decoding drops a line's first.
            groups.append([(piece.lstrip(" ") if vocabulary.unit == "words" else piece) or " "])
        else:
            groups[-1].append(piece)
    return [
        Label(_visible(group[0]), f"{part}/{len(group)}" if len(group) > 1 else "")
        for group in groups
        for part in range(1, len(group) + 1)
    ]


def _visible(piece: str) -> str:
    shown = printable(piece.translate(_MARKS))
    # An accent or a vowel sign needs something to sit on.
    return "◌" + shown if unicodedata.category(shown[0]).startswith("M") else shown


def attention_layers(task: Any, model: nn.Module, text: str, patterns: list[str]) -> list[Layer]:
    """A language model reads `text`. One that turns text into text also reads its own answer."""
    if (vocabulary := getattr(task, "vocabulary", None)) is None:
        raise GlassrunError(
            f"Only a text model reads a sentence, and {task.data.name!r} is not a text problem."
        )
    ids = vocabulary.encode(text)
    most = min(_MOST_TOKENS, task.context)
    room = most - len(vocabulary.start_ids)
    if not 0 < len(ids) <= room:
        raise GlassrunError(f"The sentence has {len(ids)} tokens. Give it 1 to {room}.")
    source: list[int] = []
    tokens = [*vocabulary.start_ids, *ids]
    collector = Collector(model, [WEIGHTS, f"*.{WEIGHTS}"])
    with evaluating(model):
        if encoded := _source_and_start(task, model, text):
            source, start = encoded
            tokens = [start, *task.generate(model, [[start]], sources=[source])[0]][:most]
        arguments = [[tokens], *([[source], [len(source)]] if source else [])]
        tensors = [torch.tensor(one, device=device_of(model)) for one in arguments]
        with collector.collecting():
            output = model(*tensors)
    if not collector.seen:
        raise GlassrunError(f"This {type(model).__name__} made no call of attention.")
    logits = output["logits"] if isinstance(output, Mapping) else output
    given, read = labels_of(vocabulary, source), labels_of(vocabulary, tokens)
    produced = [*read[1:], labels_of(vocabulary, [*tokens, int(logits[0, -1].argmax())])[-1]]
    layers = []
    for name, (weights, *_) in collector.seen.items():
        path, (rows, columns) = name.removesuffix(WEIGHTS).rstrip("."), weights.shape[-2:]
        # Sizes tell the sides apart. Where they are equal, the modules' names have to.
        if len(source) == len(tokens):
            is_encoding = "encoder" in path and "decoder" not in path
            sides = is_encoding, is_encoding or bool(_CROSS_NAMES.search(path))
        else:
            sides = rows == len(source), columns == len(source)
        labels = given if sides[0] else produced, given if sides[1] else read
        heads = weights.reshape(-1, rows, columns).float().cpu()
        layers.append(Layer(path or "model", *labels, heads, *sides))
    for pattern in patterns:
        if not any(fnmatchcase(layer.name, pattern) for layer in layers):
            raise unknown_name("attention layer", pattern, [layer.name for layer in layers])
    return [one for one in layers if any(fnmatchcase(one.name, p) for p in patterns or ["*"])]


def _source_and_start(task: Any, model: nn.Module, text: str) -> tuple[list[int], int] | None:
    """What an encoder reads, and its decoder's first token."""
    if getattr(task, "start_id", None) is not None:  # A pretrained model, tuned on chats or pairs.
        return task.template.prompt_ids(Chat([{"role": "user", "content": text}])), task.start_id
    if "inputs" in task.data.kind.feature_names():
        eos = task.vocabulary.eos_id
        return [*task.vocabulary.encode(text), eos], start_of(model, eos)
    return None


def attention_page(layers: list[Layer], text: str) -> str:
    return render("attention.html", layers=layers, text=text)
