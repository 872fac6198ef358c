"""Pretrained models that turn a text or a picture into one vector."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from glassrun import GlassrunError, download_pretrained
from glassrun._recipes.pretrained.loading import load, load_model
from glassrun._recipes.pretrained.pixels import PlainScaling, Processor
from glassrun._recipes.pretrained.pooling import Pooling, pooling_of

PADDING = -1
_CALL_IN_TOKENS = 64  # About the fixed cost of calling an encoder.


class Tokenizer:
    """A row's texts, one below another, as `[batch, time]` ids filled out with `PADDING`."""

    def __init__(self, folder: Path, max_length: int, plain: bool = False) -> None:
        self._tokenizer = load("AutoTokenizer", download_pretrained(folder, tokenizer=True))
        longest = min(max_length, self._tokenizer.model_max_length)
        self._options = {"truncation": True, "max_length": longest}
        config = load("AutoConfig", folder).get_text_config()
        if config.model_type.startswith("siglip") and not plain:  # It pools its last padding.
            self._options |= {"padding": "max_length", "max_length": config.max_position_embeddings}
        self._tokenizer("", **self._options)  # This stores the options, so threads only read them.

    def save(self, path: Path) -> None:
        """With its options."""
        self._tokenizer.backend_tokenizer.save(str(path))

    def rows(self, stored: Mapping[str, Any], texts: Sequence[str]) -> list[list[int]]:
        joined = ("\n".join(map(str, row)) for row in zip(*map(stored.get, texts), strict=True))
        return [ids or [0] for ids in self._tokenizer([*joined], **self._options)["input_ids"]]

    def __call__(self, stored: Mapping[str, Any], texts: Sequence[str]) -> NDArray[np.int64]:
        rows = self.rows(stored, texts)
        ids = np.full((len(rows), max(map(len, rows))), PADDING)
        for row, found in zip(ids, rows, strict=True):
            row[: len(found)] = found
        return ids


def _backbone(folder: Path, part: str, takes: str, what: str) -> Any:
    config = load("AutoConfig", folder)
    lacks_decoder = "T5EncoderModel" in str(config.architectures)
    model = load_model("AutoModelForTextEncoding" if lacks_decoder else "AutoModel", folder)
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    # A model of both pictures and text, such as CLIP, has a part for each.
    model = getattr(model, part, model)
    if getattr(model, "main_input_name", takes) != takes:
        raise GlassrunError(f"The data has {what}, and {type(model).__name__} does not read them.")
    return model


class TextEncoder(nn.Module):
    """Pools as the model was trained to. `plain` takes the mean, as runs from release 0.2 did."""

    def __init__(self, folder: Path, plain: bool = False) -> None:
        super().__init__()
        self.backbone = _backbone(folder, "text_model", "input_ids", "texts")
        self.padding_id = getattr(self.backbone.config, "pad_token_id", None) or 0
        self.pooling = Pooling(["mean"]) if plain else pooling_of(folder, self.backbone)

    def forward(self, tokens: Tensor) -> Tensor:
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        in_step = torch.distributed.is_available() and torch.distributed.is_initialized()
        if self.training or torch.is_grad_enabled() or traced or in_step or not tokens.is_cpu:
            return self._pooled(tokens)
        # Padded to the longest, a batch of predictions would be mostly padding.
        lengths, order = (tokens != PADDING).sum(1).clamp_min(1).sort(stable=True)
        sizes = lengths.tolist()
        vectors = [self._pooled(tokens[order[a:b], : sizes[b - 1]]) for a, b in _groups(sizes)]
        return torch.cat(vectors)[order.argsort()]

    def _pooled(self, tokens: Tensor) -> Tensor:
        real = tokens != PADDING
        ids = torch.where(real, tokens, self.padding_id)
        return self.pooling.forward(self.backbone(input_ids=ids, attention_mask=real.long()), real)


def _groups(lengths: list[int]) -> list[tuple[int, int]]:
    """Cuts sorted lengths into the runs that cost the least, each padded to its last."""
    cheapest: list[tuple[int, list[tuple[int, int]]]] = [(0, [])]
    for end, length in enumerate(lengths, 1):
        costs = [cost + (end - start) * length for start, (cost, _) in enumerate(cheapest)]
        start = costs.index(min(costs))
        cheapest.append((costs[start] + _CALL_IN_TOKENS, [*cheapest[start][1], (start, end)]))
    return cheapest[-1][1]


class PictureEncoder(nn.Module):
    """Takes uint8 pictures as they are stored, usually of `shape`. `side` replaces the model's own.

    `plain` is for a run from release 0.2, whose head knows only the vectors of that release.
    """

    def __init__(
        self,
        folder: Path,
        side: int | None,
        shape: tuple[int, ...] | None = None,
        plain: bool = False,
    ) -> None:
        super().__init__()
        self.backbone = _backbone(folder, "vision_model", "pixel_values", "pictures")
        self.pixels = PlainScaling(folder, side) if plain else Processor(folder, side, shape)
        fixed = "interpolate_pos_encoding" in inspect.signature(self.backbone.forward).parameters
        self._options: dict[str, Any] = {"interpolate_pos_encoding": True} if fixed and side else {}
        names = [name for name, _ in self.backbone.named_parameters()]
        self._has_class_token = any("cls_token" in n or "class_embedding" in n for n in names)
        # A dense pooler, as ViT has, is left untrained by the model's own tasks.
        self._pools = not plain and not any(name.startswith("pooler.dense") for name in names)
        # A masked autoencoder would hide most of each picture, at random.
        self._masks = hasattr(self.backbone.config, "mask_ratio") and not plain
        if self._masks:
            self.backbone.config.mask_ratio = 0.0

    def forward(self, pictures: Tensor) -> Tensor:
        coloured = pictures[..., None] if pictures.ndim == 3 else pictures[..., :3]
        pixels, options = self.pixels(coloured.expand(-1, -1, -1, 3)), {**self._options}
        if self._masks:  # Its patches stay in order, and no random number is drawn.
            patch = self.backbone.config.patch_size
            count = (pixels.shape[2] // patch) * (pixels.shape[3] // patch)
            options["noise"] = torch.arange(count, device=pixels.device).expand(pixels.shape[0], -1)
        outputs = self.backbone(pixel_values=pixels, **options)
        pooled: Tensor | None = outputs.get("pooler_output") if self._pools else None
        if pooled is not None:
            return pooled.flatten(1)
        hidden: Tensor = outputs.last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if self._has_class_token else hidden.mean(1)
