"""Frozen weights stay in their 16 bits, and are widened only for the moment that they are used.

So the model computes what it would in float32, in half the memory. Computing in bfloat16 would
instead be several times slower on most processors, and would tie the loss to the batch's shape.
"""

import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from glassrun._recipes.pretrained import loading

_NARROW = (torch.bfloat16, torch.float16)
_originals: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()


class _Widened(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim > 1 and torch.is_autocast_enabled(weight.device.type):
            return weight
        wide = weight.float()
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            _originals[wide.untyped_storage()] = weight
        return wide


def widen_on_use(model: Any) -> None:
    """Weights that train become float32 for good, since a small update would round to none."""
    _unround_constants(model)
    for module in list(model.modules()):
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.requires_grad:
                weight.data = weight.data.float()
            elif weight.dtype in _NARROW:
                parametrize.register_parametrization(module, name, _Widened(), unsafe=True)


def _unround_constants(model: Any) -> None:
    """Such as Gemma's scale of its embeddings, which the model works out in its weights' type."""
    buffers, saved = dict(model.named_buffers()), model.state_dict()
    if rounded := [name for name, one in buffers.items() if one.dtype in _NARROW]:
        with loading.library("accelerate").init_empty_weights(), loading.quietly():
            exact = dict(type(model)(model.config).named_buffers())
        for name in rounded:
            buffers[name].data = (buffers if name in saved else exact)[name].float()


def plain_state(model: nn.Module) -> dict[str, Tensor]:
    """Its state, by the names that it had before `widen_on_use`."""
    return {
        name.replace("parametrizations.", "").removesuffix(".original"): value
        for name, value in model.state_dict().items()
    }


def wide_copies_dropped() -> AbstractContextManager[Any]:
    """Around a forward pass, which would otherwise keep every wide copy for the backward pass."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(saved: Tensor) -> Any:
    if type(saved) is Tensor and (weight := _originals.get(saved.untyped_storage())) is not None:
        return weight, saved.shape, saved.stride(), saved.storage_offset()
    return saved.detach()


def _unpack(packed: Any) -> Tensor:
    return packed if isinstance(packed, Tensor) else packed[0].float().as_strided(*packed[1:])
