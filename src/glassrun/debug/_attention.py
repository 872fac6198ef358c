"""Draws what a text model attends to in one sentence, by layer and head."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from glassrun._data.text.starts import start_of
from glassrun._probes.attention import WEIGHTS
from glassrun._probes.capturing import Collector
from glassrun._torch.devices import device_of
from glassrun._torch.modules import evaluating
from glassrun._util.errors import GlassrunError, unknown_name
from glassrun.debug._examples import png_url
from glassrun.debug._shown import render

_MOST_TOKENS = 128
_INK = (37, 99, 235)


@dataclass
class Layer:
    name: str
    queries: list[str]
    keys: list[str]
    weights: Tensor  # [heads, queries, keys]

    def pictures(self) -> list[str]:
        """One pixel for each weight, as opaque as the weight is large."""
        pixels = np.empty((*self.weights.shape, 4), np.uint8)
        pixels[..., :3], pixels[..., 3] = _INK, (self.weights * 255).round().numpy()
        return [png_url(Image.fromarray(head)) for head in pixels]


def attention_layers(task: Any, model: nn.Module, text: str, patterns: list[str]) -> list[Layer]:
    """A language model reads `text`. One that turns text into text also reads its own answer."""
    if (vocabulary := getattr(task, "vocabulary", None)) is None:
        raise GlassrunError(
            f"Only a text model reads a sentence, and {task.data.name!r} is not a text problem."
        )
    ids, eos = vocabulary.encode(text), vocabulary.eos_id
    most = min(_MOST_TOKENS, task.context)
    if not 0 < len(ids) < most:
        raise GlassrunError(f"The sentence has {len(ids)} tokens. Give it 1 to {most - 1}.")
    source, tokens = [], [eos, *ids]
    collector = Collector(model, [WEIGHTS, f"*.{WEIGHTS}"])
    with evaluating(model):
        if "inputs" in task.data.kind.feature_names():
            source = [*ids, eos]
            start = start_of(model, eos)
            tokens = [start, *task.generate(model, [[start]], sources=[source])[0]][:most]
        arguments = [[tokens], *([[source], [len(source)]] if source else [])]
        with collector.collecting():
            model(*(torch.tensor(one, device=device_of(model)) for one in arguments))
    if not collector.seen:
        raise GlassrunError(f"This {type(model).__name__} made no call of attention.")
    layers = []
    for name, (weights, *_) in collector.seen.items():
        path, (rows, columns) = name.removesuffix(WEIGHTS).rstrip("."), weights.shape[-2:]
        # Sizes tell the sides apart. Where they are equal, the modules' names have to.
        if len(source) == len(tokens):
            is_encoding = "encoder" in path and "decoder" not in path
            sides = is_encoding, is_encoding or "cross" in path or "multihead" in path
        else:
            sides = rows == len(source), columns == len(source)
        queries, keys = ([vocabulary.tokens[n] for n in (source if s else tokens)] for s in sides)
        heads = weights.reshape(-1, rows, columns).float().cpu()
        layers.append(Layer(path or "model", queries, keys, heads))
    for pattern in patterns:
        if not any(fnmatchcase(layer.name, pattern) for layer in layers):
            raise unknown_name("attention layer", pattern, [layer.name for layer in layers])
    return [one for one in layers if any(fnmatchcase(one.name, p) for p in patterns or ["*"])]


def attention_page(layers: list[Layer], text: str) -> str:
    return render("attention.html", layers=layers, text=text)
