"""Texts of several lengths in one cache of transformers, each padded on its left."""

import inspect
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from glassrun._recipes.pretrained import loading

_verdicts: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def masked(model: Any, unpadded: Tensor, width: int, time: int) -> dict[str, Tensor]:
    """The model's arguments for the last `time` of `width` columns."""
    positions = torch.arange(-width, 0, device=unpadded.device) + unpadded[:, None]
    inputs = {"attention_mask": (positions >= 0).long()}
    if "position_ids" in inspect.signature(model.forward).parameters:
        inputs["position_ids"] = positions[:, -time:].clamp_min(0)
    return inputs


def is_masked_by(model: Any) -> bool:
    """Found by experiment, since some models take a mask and still count or read the padding."""
    if model not in _verdicts:
        with torch.no_grad(), torch.autocast(model.device.type, enabled=False), loading.quietly():
            try:
                _verdicts[model] = _padding_changes_nothing(model)
            except (RuntimeError, TypeError, ValueError):
                _verdicts[model] = False
    return _verdicts[model]


def _padding_changes_nothing(model: Any) -> bool:
    """For a prompt, and then for one more token on its cache."""
    tokens = torch.tensor([[5, 5, 5, 6, 7, 8], [5, 6, 7, 8, 9, 5]], device=model.device)
    tokens %= model.get_input_embeddings().num_embeddings
    lengths = tokens.new_tensor([2, 5])
    first = model(input_ids=tokens[:, :5], use_cache=True, **masked(model, lengths, 5, 5))
    cache = {name: value for name, value in first.items() if hasattr(value, "reorder_cache")}
    last = model(input_ids=tokens[:, 5:], **cache, **masked(model, lengths + 1, 6, 1))
    padded = torch.cat([first.logits[0, 3:], last.logits[0]])
    alone = model(input_ids=tokens[:1, 3:]).logits[0]
    gap = (padded - alone).abs().max() if padded.shape == alone.shape else torch.inf
    return bool(gap <= 1e-4 * alone.abs().max())


def join(*caches: Any, width: int) -> bool:
    """Put the second's rows below the first's, in `width` columns, if their layers allow it."""
    cache, other = caches
    transformers = loading.library("transformers")
    is_plain = type(cache) is transformers.DynamicCache
    if not is_plain or {*map(type, cache.layers)} != {transformers.DynamicLayer}:
        return False

    def joined(*parts: Tensor) -> Tensor:
        return torch.cat([functional.pad(one, (0, 0, width - one.shape[2], 0)) for one in parts])

    for own, theirs in zip(cache.layers, other.layers, strict=True):
        own.keys, own.values = joined(own.keys, theirs.keys), joined(own.values, theirs.values)
    return True
