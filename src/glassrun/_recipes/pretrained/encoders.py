"""Pretrained models that turn a text or a picture into one vector."""

import inspect
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from glassrun import GlassrunError, download_pretrained
from glassrun._recipes.pretrained.loading import load, load_model

PADDING = -1
_CALL_IN_TOKENS = 64  # About the fixed cost of calling an encoder.


class Tokenizer:
    """A row's texts, one below another, as `[batch, time]` ids filled out with `PADDING`."""

    def __init__(self, folder: Path, max_length: int) -> None:
        loaded = load("AutoTokenizer", download_pretrained(folder, tokenizer=True))
        self._tokenizer = loaded.backend_tokenizer  # Unlike its wrapper, it suits threads.
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(min(max_length, loaded.model_max_length))

    def rows(self, stored: Mapping[str, Any], texts: Sequence[str]) -> list[list[int]]:
        joined = ("\n".join(map(str, row)) for row in zip(*map(stored.get, texts), strict=True))
        return [self._tokenizer.encode(text).ids or [0] for text in joined]

    def __call__(self, stored: Mapping[str, Any], texts: Sequence[str]) -> NDArray[np.int64]:
        rows = self.rows(stored, texts)
        ids = np.full((len(rows), max(map(len, rows))), PADDING)
        for row, found in zip(ids, rows, strict=True):
            row[: len(found)] = found
        return ids


def _backbone(folder: Path, part: str, takes: str, what: str) -> Any:
    model = load_model("AutoModel", folder)
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    # A model of both pictures and text, such as CLIP, has a part for each.
    model = getattr(model, part, model)
    if getattr(model, "main_input_name", takes) != takes:
        raise GlassrunError(f"The data has {what}, and {type(model).__name__} does not read them.")
    return model


class TextEncoder(nn.Module):
    """The mean of the last layer over the tokens."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.backbone = _backbone(folder, "text_model", "input_ids", "texts")
        self.padding_id = getattr(self.backbone.config, "pad_token_id", None) or 0

    def forward(self, tokens: Tensor) -> Tensor:
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        in_step = torch.distributed.is_available() and torch.distributed.is_initialized()
        if self.training or torch.is_grad_enabled() or traced or in_step or not tokens.is_cpu:
            return self._mean(tokens)
        # Padded to the longest, a batch of predictions would be mostly padding.
        lengths, order = (tokens != PADDING).sum(1).clamp_min(1).sort(stable=True)
        sizes = lengths.tolist()
        means = [self._mean(tokens[order[a:b], : sizes[b - 1]]) for a, b in _groups(sizes)]
        return torch.cat(means)[order.argsort()]

    def _mean(self, tokens: Tensor) -> Tensor:
        real = tokens != PADDING
        ids = torch.where(real, tokens, self.padding_id)
        hidden: Tensor = self.backbone(input_ids=ids, attention_mask=real.long()).last_hidden_state
        return (hidden * real[..., None]).sum(1) / real.sum(1, keepdim=True).clamp_min(1)


def _groups(lengths: list[int]) -> list[tuple[int, int]]:
    """Cuts sorted lengths into the runs that cost the least, each padded to its last."""
    cheapest: list[tuple[int, list[tuple[int, int]]]] = [(0, [])]
    for end, length in enumerate(lengths, 1):
        costs = [cost + (end - start) * length for start, (cost, _) in enumerate(cheapest)]
        start = costs.index(min(costs))
        cheapest.append((costs[start] + _CALL_IN_TOKENS, [*cheapest[start][1], (start, end)]))
    return cheapest[-1][1]


class PictureEncoder(nn.Module):
    """Takes uint8 pictures as they are stored, and scales them as the model was trained."""

    mean: Tensor
    std: Tensor

    def __init__(self, folder: Path, side: int | None) -> None:
        super().__init__()
        self.backbone = _backbone(folder, "vision_model", "pixel_values", "pictures")
        path = folder / "preprocessor_config.json"
        if not path.is_file():
            raise GlassrunError(f"{folder} lacks {path.name}, which says how to scale pictures.")
        settings = json.loads(path.read_bytes())
        for name, default in (("mean", 0.0), ("std", 1.0)):
            values = settings.get(f"image_{name}") if settings.get("do_normalize", True) else None
            scaled = 255 * torch.tensor(values or default, dtype=torch.float32).reshape(-1, 1, 1)
            self.register_buffer(name, scaled, persistent=False)
        size = settings.get("crop_size") or settings.get("size") or 224
        trained = size if isinstance(size, int) else min(filter(None, size.values()))
        self.side = side or trained
        fixed = "interpolate_pos_encoding" in inspect.signature(self.backbone.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if fixed and side else {}
        names = (name for name, _ in self.backbone.named_parameters())
        self._has_class_token = any("cls_token" in n or "class_embedding" in n for n in names)

    def forward(self, pictures: Tensor) -> Tensor:
        pixels = pictures[..., None] if pictures.ndim == 3 else pictures[..., :3]
        pixels = pixels.permute(0, 3, 1, 2).float().expand(-1, 3, -1, -1)
        if pixels.shape[2:] != (self.side, self.side):
            shrinks = max(pixels.shape[2:]) > self.side
            pixels = functional.interpolate(pixels, self.side, mode="bilinear", antialias=shrinks)
        outputs = self.backbone(pixel_values=(pixels - self.mean) / self.std, **self._options)
        hidden: Tensor = outputs.last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if self._has_class_token else hidden.mean(1)
