"""The weights of attention, which fused kernels never form. They are worked out beside the call.

While anything is captured, PyTorch's two attention functions are wrapped. A `TorchFunctionMode`
would see them too, but it turns PyTorch's layers off their fast paths and so changes their results.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

WEIGHTS = "attention_weights"
_FUNCTION, _BIASES = "scaled_dot_product_attention", "torch.nn.attention.bias"
Offer = Callable[[str, Callable[[], Tensor]], None]


@torch.no_grad()
def weights_of_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`[..., heads, queries, keys]`, before dropout. A query that sees no key gets zeros."""
    if query.is_nested:
        rows = [
            weights_of_call(q, k, k, None, 0, is_causal, scale=scale, enable_gqa=enable_gqa)
            for q, k in zip(query.unbind(), key.unbind(), strict=True)
        ]
        padded: Tensor = torch.nested.to_padded_tensor(torch.nested.nested_tensor(rows), 0)
        return padded
    if enable_gqa:
        key = key.repeat_interleave(query.size(-3) // key.size(-3), -3)
    wide = torch.promote_types(query.dtype, torch.float32)
    with torch.autocast(query.device.type, enabled=False):
        scores = query.to(wide) @ key.to(wide).mT
    scores *= query.size(-1) ** -0.5 if scale is None else scale
    if is_causal:
        scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    if (biases := sys.modules.get(_BIASES)) and isinstance(attn_mask, biases.CausalBias):
        queries, keys = scores.shape[-2:]
        lead = keys - queries if attn_mask.variant == biases.CausalVariant.LOWER_RIGHT else 0
        attn_mask = scores.new_ones(queries, keys, dtype=torch.bool).tril(lead)
    if attn_mask is not None:
        is_boolean = attn_mask.dtype == torch.bool
        scores = scores.where(attn_mask, -torch.inf) if is_boolean else scores + attn_mask
    return scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)


class _Thread(threading.local):
    in_call = False  # One call may make another, and only the outer is offered.


class Taps:
    """Puts the wrappers in place for the first capture, and takes them away after the last."""

    def __init__(self, offer: Offer) -> None:
        self._offer, self._captures, self._thread = offer, 0, _Thread()
        self._replaced: list[tuple[Any, str, Any]] = []
        self._function, self._forward = (
            functional.scaled_dot_product_attention,
            nn.MultiheadAttention.forward,
        )
        # The same objects every time, since compiled code is guarded on them.
        self._tapped_function, self._tapped_forward = self._tap_function(), self._tap_forward()

    def add(self, modules: Iterable[nn.Module]) -> None:
        self._captures += 1
        self._replace(nn.MultiheadAttention, "forward", self._forward, self._tapped_forward)
        self._replace(functional, _FUNCTION, self._function, self._tapped_function)
        self._keep_causal_bias_working()
        # The model's own source files may have imported the function by name.
        classes = {cls for module in modules for cls in type(module).__mro__}
        for name in {cls.__module__ for cls in classes if not cls.__module__.startswith("torch.")}:
            for source in filter(None, [sys.modules.get(name)]):
                for alias in [k for k, one in vars(source).items() if one is self._function]:
                    self._replace(source, alias, self._function, self._tapped_function)

    def remove(self) -> None:
        self._captures -= 1
        while self._replaced and not self._captures:
            setattr(*self._replaced.pop())

    def _replace(self, owner: Any, name: str, original: Any, tapped: Any) -> None:
        if getattr(owner, name) is original:
            self._replaced.append((owner, name, original))
            setattr(owner, name, tapped)

    def _keep_causal_bias_working(self) -> None:
        """It acts only on the function that `functional` holds, which is now the wrapper."""
        bias: Any = getattr(sys.modules.get(_BIASES), "CausalBias", None)
        if bias and self._captures and all(owner is not bias for owner, *_ in self._replaced):
            original = vars(bias)["__torch_function__"]

            def dispatch(cls: type, func: Any, *rest: Any, **options: Any) -> Any:
                func = functional.scaled_dot_product_attention if func is self._function else func
                return original.__func__(cls, func, *rest, **options)

            self._replaced.append((bias, "__torch_function__", original))
            bias.__torch_function__ = classmethod(dispatch)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        self._thread.in_call = True
        try:
            yield
        finally:
            self._thread.in_call = False

    def _tap_function(self) -> Callable[..., Tensor]:
        original = self._function

        def scaled_dot_product_attention(*arguments: Any, **options: Any) -> Tensor:
            if torch.compiler.is_compiling() or self._thread.in_call:
                return original(*arguments, **options)
            self._keep_causal_bias_working()  # The model may have only now imported it.
            with self._calling():
                result = original(*arguments, **options)
                self._offer(WEIGHTS, lambda: weights_of_call(*arguments, **options))
            return result

        return scaled_dot_product_attention

    def _tap_forward(self) -> Callable[..., Any]:
        original, signature = self._forward, inspect.signature(self._forward)

        @torch.no_grad()
        def weights(layer: nn.MultiheadAttention, arguments: Any, options: Any) -> Any:
            call = signature.bind(layer, *arguments, **options).arguments
            call |= {"need_weights": True, "average_attn_weights": False}
            was_training, layer.training = layer.training, False  # Dropout would draw numbers.
            try:
                return original(**call)[1]
            finally:
                layer.training = was_training

        @functools.wraps(original)
        def forward(layer: nn.MultiheadAttention, *arguments: Any, **options: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(layer, *arguments, **options)
            with self._calling():
                result = original(layer, *arguments, **options)
                self._offer(WEIGHTS, lambda: weights(layer, arguments, options))
            return result

        return forward
