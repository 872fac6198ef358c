"""The Transformers as CTranslate2 describes a model. `specs` is its module of that name."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from glassrun._recipes.text.layers import Block, Stack

_TINY = 4


def language_model_spec(specs: Any, model: Any) -> Any:
    return specs.TransformerDecoderModelSpec(_decoder(specs, model, positions=None))


def translator_spec(specs: Any, model: Any, positions: Tensor) -> Any:
    """`positions` is `[time, width]`, and is added to the embeddings of both sides."""
    encoder = specs.TransformerEncoderSpec(0, _heads(model.encoder))
    encoder.embeddings[0].weight = _array(model.embedding.weight)
    _fill(encoder, model.encoder, positions, specs.transformer_spec.TransformerEncoderLayerSpec)
    return specs.TransformerSpec(encoder, _decoder(specs, model, positions))


def _decoder(specs: Any, model: Any, positions: Tensor | None) -> Any:
    def layer(**options: Any) -> Any:
        return specs.transformer_spec.TransformerDecoderLayerSpec(positions is not None, **options)

    heads, rotary = _heads(model.decoder), 0 if positions is None else None
    decoder = specs.TransformerDecoderSpec(0, heads, rotary_dim=rotary, num_heads_kv=heads)
    decoder.embeddings.weight = _array(model.embedding.weight)
    decoder.projection.weight = _array(model.embedding.weight)
    decoder.projection.bias = _array(model.output_bias)
    _fill(decoder, model.decoder, positions, layer)
    return decoder


def _fill(spec: Any, stack: Stack, positions: Tensor | None, new_layer: Any) -> None:
    if positions is not None:
        # CTranslate2 adds no absolute positions if the first layer has rotary ones.
        spec.position_encodings.encodings = _array(positions)
        spec.layer.append(_passing_through(new_layer(head_dim=_TINY), stack))
    for block in stack.blocks:
        assert isinstance(block, Block)
        spec.layer.append(layer := new_layer(rotary_dim=0, rotary_interleave=False))
        own, cross, dense = block.attention, block.cross_attention, block.feed_forward
        _set(layer.self_attention, own.norm, own.qkv.weight, own.output.weight)
        _set(layer.ffn, dense.norm, dense.expand.weight, dense.output.weight)
        if cross is not None:
            weights = cross.query.weight, cross.key_value.weight, cross.output.weight
            _set(layer.attention, cross.norm, *weights)
    _set(spec, stack.norm)


def _passing_through(layer: Any, stack: Stack) -> Any:
    """A small layer that adds zero."""
    inner, width, zeros = _TINY * _heads(stack), stack.width, stack.norm.weight.new_zeros
    _set(layer.self_attention, stack.norm, zeros(3 * inner, width), zeros(width, inner))
    _set(layer.ffn, stack.norm, zeros(inner, width), zeros(width, inner))
    if hasattr(layer, "attention"):
        weights = zeros(inner, width), zeros(2 * inner, width), zeros(width, inner)
        _set(layer.attention, stack.norm, *weights)
    return layer


def _set(spec: Any, norm: nn.LayerNorm, *weights: Tensor) -> None:
    spec.layer_norm.gamma, spec.layer_norm.beta = _array(norm.weight), _array(norm.bias)
    for number, weight in enumerate(weights):
        linear = spec.linear[number] if hasattr(spec, "linear") else vars(spec)[f"linear_{number}"]
        linear.weight = _array(weight)


def _heads(stack: Stack) -> int:
    return stack.width // len(stack.frequencies)


def _array(tensor: Tensor) -> Any:
    return np.array(tensor.detach().float().cpu().numpy())
