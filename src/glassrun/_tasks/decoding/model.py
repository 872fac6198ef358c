"""How a text model is called.

    model(tokens)                          # a language model
    model(tokens, inputs, inputs_length)   # a model that reads a source

`tokens` is `[batch, time]`, and the result is the logits `[batch, time, vocabulary]` of the token
after each. A `forward` that takes `cache=` is given only the new tokens, and need return only
the last position. An attribute `context` is the most tokens that the model may be given, and
`keeps_first` says that the first of a longer text must stay among them.

A model whose `masks_padding()` is true reads texts of several lengths at once. They are padded on
the left, and `unpadded=` has the `[batch]` numbers of real tokens, those in the cache included. Its
method `join_caches` lets new rows join those under way.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from glassrun._tasks.decoding.cache import KeyValueCache, Layouts
from glassrun._tasks.decoding.context import first_visible, in_view
from glassrun._torch.devices import device_of
from glassrun._torch.modules import evaluating
from glassrun._util.errors import GlassrunError, warn


def _parameters(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    uncompiled = getattr(model, "_orig_mod", model)
    return inspect.signature(uncompiled.forward).parameters


def reads_source(model: nn.Module) -> bool:
    """Whether `forward` needs three arguments, whatever their names."""
    named = [p for p in _parameters(model).values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    return sum(p.default is p.empty and p.name != "cache" for p in named) >= 3


def context_of(model: nn.Module) -> int | None:
    context = getattr(model, "context", None)
    return context if isinstance(context, int) else None


def keeps_first(model: nn.Module) -> bool:
    return getattr(model, "keeps_first", False) is True


def takes_padding(model: nn.Module) -> bool:
    ask = getattr(model, "masks_padding", None)
    return callable(ask) and bool(ask())


def logits_in(output: Any, tokens: Tensor, size: int | None) -> Tensor:
    """The logits in what a model returned for `tokens`, checked against the vocabulary's `size`."""
    logits = output.get("logits") if isinstance(output, Mapping) else output
    shape = list(logits.shape) if isinstance(logits, Tensor) else []
    fits = len(shape) == 3 and shape[0] == len(tokens) and shape[1] in (1, tokens.shape[1])
    if isinstance(logits, Tensor) and fits and size in (None, shape[2]):
        return logits
    found = f"the shape {shape}" if shape else f"a {type(output).__name__}"
    raise GlassrunError(
        f"The model must give logits of shape [batch, time, vocabulary], here [{len(tokens)}, "
        f"{tokens.shape[1]}, {size or 'any'}], or a mapping with 'logits'. It gave {found}."
    )


def pad(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """`[batch, longest]` ids, filled out with zeros, and the `[batch]` lengths."""
    lengths = [len(row) for row in rows]
    longest = max(lengths)
    filled = [[*row, *[0] * (longest - len(row))] for row in rows]
    return torch.tensor(filled, device=device), torch.tensor(lengths, device=device)


@contextmanager
def inferring(model: nn.Module) -> Iterator[None]:
    # Inference mode is the quicker. Inside a trainer's evaluation it is left off, since whatever
    # a model kept from it could not be trained on.
    with (
        torch.inference_mode(torch.is_grad_enabled() or torch.is_inference_mode_enabled()),
        evaluating(model),
    ):
        yield


class Stepper:
    """Runs a model over rows of tokens that all grow by one at each step."""

    def __init__(
        self,
        model: nn.Module,
        sources: Sequence[Sequence[int]] | None,
        longest: int,
        layouts: Layouts,
        size: int | None,
    ) -> None:
        self.model, self.device, self.context = model, device_of(model), context_of(model)
        self.capacity = min(longest, self.context or longest)
        self.sources: tuple[Tensor, ...] = pad(sources, self.device) if sources else ()
        self.layouts, self.size = layouts, size
        self.cache = self._new_cache() if "cache" in _parameters(model) else None
        self.start = 0

    def logits(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """The `[rows, vocabulary]` logits of the token after each row."""
        start = first_visible(len(rows[0]), self.context)
        if self.cache is not None and (start != self.start or self._is_ignored(self.cache)):
            self.cache, self.start = self._new_cache(), start
        seen = start if self.cache is None else start + self.cache.length
        first = seen == start and keeps_first(self.model)
        tokens = torch.tensor([in_view(row, seen, first) for row in rows], device=self.device)
        if self.cache is None:
            output = self.model(tokens, *self.sources)
        else:
            output = self.model(tokens, *self.sources, cache=self.cache)
            self.cache.length += tokens.shape[1]
        return logits_in(output, tokens, self.size)[:, -1]

    def select(self, rows: list[int], *, same_sources: bool) -> None:
        """Let row `i` go on from what was row `rows[i]`."""
        if not same_sources:
            self.sources = tuple(tensor[rows] for tensor in self.sources)
        if self.cache is not None:
            self.cache._select(rows, same_sources=same_sources)

    def absorb(self, other: "Stepper") -> bool:
        """Put the other's rows below its own, if that can be done."""
        return False

    def _is_ignored(self, cache: KeyValueCache) -> bool:
        """Given only its newest token, a model that kept nothing would forget all the others."""
        if ignored := cache.length > 0 and not (cache.state or cache._buffers):
            warn(
                f"{type(self.model).__name__} takes cache= and keeps nothing in it, so it is given "
                "the whole text at each step. Use cache.attend or cache.state, or drop cache=."
            )
        return ignored

    def _new_cache(self) -> KeyValueCache:
        cache = KeyValueCache(self.capacity)
        cache._layouts = self.layouts  # Laying weights out again would cost as much as five steps.
        return cache


class PaddedStepper(Stepper):
    """For rows of any lengths, none of which outgrows the context."""

    cache: KeyValueCache
    lengths: list[int]

    def logits(self, rows: Sequence[Sequence[int]]) -> Tensor:
        if self.cache.length == self.context:  # Padding for a row that has left has filled it.
            self.cache = self._new_cache()
        self.lengths = list(map(len, rows))
        time = 1 if self.cache.length else max(self.lengths)
        padded = [[*[0] * (time - len(row)), *row[-time:]] for row in rows]
        tokens = torch.tensor(padded, device=self.device)
        is_even = min(self.lengths) == self.cache.length + time
        unpadded = None if is_even else torch.tensor(self.lengths, device=self.device)
        output = self.model(tokens, cache=self.cache, unpadded=unpadded)
        self.cache.length += time if self.cache.state else 0
        return logits_in(output, tokens, self.size)[:, -1]

    def select(self, rows: list[int], *, same_sources: bool) -> None:
        super().select(rows, same_sources=same_sources)
        self.lengths = [self.lengths[row] for row in rows]

    def absorb(self, other: Stepper) -> bool:
        if not isinstance(other, PaddedStepper):
            return False
        model: Any = self.model
        lengths = self.lengths + other.lengths
        if joined := bool(model.join_caches(self.cache, other.cache, max(lengths))):
            self.lengths, self.cache.length = lengths, max(lengths)
        return joined
