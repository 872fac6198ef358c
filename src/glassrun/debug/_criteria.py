"""Finds what a loss compares with what, and which example each compared entry belongs to.

A loss gives one number for a batch. On the way it calls a criterion, such as cross-entropy, often
on labels that it has flattened, shifted or repeated. So each tensor of the batch is followed.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from glassrun._core.batch import Batch
from glassrun._torch.nested import parts_of

Family = Literal["classes", "decisions", "numbers"]
_FAMILIES: dict[Any, Family] = {
    functional.cross_entropy: "classes",
    functional.nll_loss: "classes",
    functional.binary_cross_entropy_with_logits: "decisions",
    functional.binary_cross_entropy: "decisions",
    functional.mse_loss: "numbers",
    functional.l1_loss: "numbers",
    functional.smooth_l1_loss: "numbers",
    functional.huber_loss: "numbers",
}
# Done to the entries' places, these tell where each entry has gone.
_MOVES = {
    *("__get__", "__getitem__", "t", "transpose", "permute", "movedim", "narrow", "select"),
    *("reshape", "reshape_as", "view", "view_as", "flatten", "ravel", "squeeze", "unsqueeze"),
    *("expand", "expand_as", "repeat", "repeat_interleave", "tile", "roll", "flip"),
    *("index_select", "masked_select", "gather"),
}
_TRACE, _ROW = "_glassrun_trace", 1 << 32


class _Trace(NamedTuple):
    feature: str
    places: Callable[[], Tensor]  # Each entry's row times _ROW, plus its position in that row


@dataclass
class Call:
    """Of a criterion. An entry is one label, with one output or one for each class."""

    function: Callable[..., Tensor]
    outputs: Tensor
    targets: Tensor
    ignored: int
    batch_rows: int

    @property
    def family(self) -> Family:
        return _FAMILIES[self.function]

    @property
    def feature(self) -> str | None:
        """The one of the batch that the labels come from."""
        return trace.feature if (trace := _trace_of(self.targets)) else None

    def by_entry(self, values: Tensor) -> Tensor:
        """Something shaped as the outputs are, as `[entries, classes or 1]`."""
        if self.family != "classes":
            return values.reshape(-1, 1)
        return (values[None] if values.ndim == 1 else values).movedim(1, -1).flatten(0, -2)

    @functools.cached_property
    def labels(self) -> Tensor:
        is_soft = self.family == "classes" and self.targets.is_floating_point()
        return self.by_entry(self.targets).argmax(1) if is_soft else self.targets.flatten()

    @functools.cached_property
    def counts(self) -> Tensor:
        """Whether each entry is scored."""
        return (self.labels != self.ignored) | (self.family != "classes")

    @functools.cached_property
    def places(self) -> tuple[Tensor, Tensor] | None:
        """Each entry's row, and its position in that row of the feature."""
        if trace := _trace_of(self.targets):
            places = trace.places()
        elif self.targets.shape[:1] == (self.batch_rows,):
            places = _own_places(self.targets.shape, self.targets.device)
        else:
            return None
        if self.family == "classes" and self.targets.is_floating_point():
            places = self.by_entry(places)[:, 0]
        elif self.family != "classes" and self.targets.shape != self.outputs.shape:
            return None
        places = places.flatten().to(self.outputs.device)
        return places // _ROW, places % _ROW


class Criteria(TorchFunctionMode):
    """Notes the calls within its block. It marks the batch's tensors, so give it a copy."""

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self._calls, self._rows = list[Call](), batch.rows
        for name, tensor in features_of(batch.data):
            if isinstance(tensor, Tensor) and tensor.shape[:1] == (batch.rows,):
                places = functools.partial(_own_places, tensor.shape, tensor.device)
                setattr(tensor, _TRACE, _Trace(name, places))

    @property
    def calls(self) -> list[Call]:
        """Those whose entries' rows are known."""
        return [one for one in self._calls if one.places]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FAMILIES:
            # That is the same loss, but with the softmax's curvature on its own side.
            if func is functional.nll_loss and _are_log_probabilities(args[0]):
                func = functional.cross_entropy
            ignored = kwargs.get("ignore_index", -100)
            self._calls.append(Call(func, args[0], args[1], ignored, self._rows))
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        is_data = isinstance(result, Tensor) and not result.requires_grad
        if is_data and not _trace_of(result) and (trace := _followed(func, args, kwargs, result)):
            setattr(result, _TRACE, trace)
        return result


def features_of(data: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """A batch's tensors, and its lists of text, with the names that a person is shown."""
    if isinstance(data, list | tuple) and all(isinstance(one, str | bytes) for one in data):
        yield name or "value", data
    elif parts := [*parts_of(data)]:
        for key, part in parts:
            is_named = isinstance(data, Mapping) or isinstance(key, str)
            inner = f"{name}.{key}".lstrip(".") if is_named else f"{name or 'batch'}[{key}]"
            yield from features_of(part, inner)
    else:
        yield name or "value", data


def _trace_of(value: Any) -> _Trace | None:
    return vars(value).get(_TRACE) if isinstance(value, Tensor) else None


def _own_places(shape: torch.Size, device: torch.device) -> Tensor:
    rows = torch.arange(shape[0], device=device)[:, None] * _ROW
    return (rows + torch.arange(shape[1:].numel(), device=device)).reshape(shape)


def _followed(func: Any, args: Any, kwargs: Any, result: Tensor) -> _Trace | None:
    """Places are worked out only if they are asked for, since most tensors are no labels."""
    name, shape = getattr(func, "__name__", ""), result.shape
    if name in ("cat", "concat", "stack") and args:
        if not all(traces := [*map(_trace_of, args[0])]):
            return None
        each, rest = [one for one in traces if one], args[1:]
        return _Trace(each[0].feature, lambda: func([k.places() for k in each], *rest, **kwargs))
    if args and (first := _trace_of(args[0])) and (name in _MOVES or name == "pad"):
        places, rest = first.places, args[1:]
        if name == "pad":  # What is added is as a rule ignored.
            return _Trace(first.feature, lambda: func(places(), rest[0]))
        if name.startswith("view"):
            return _Trace(first.feature, lambda: places().reshape(shape))
        return _Trace(first.feature, lambda: func(places(), *rest, **kwargs))
    # A condition comes first, and the labels after it.
    given = args[1:] + args[:1] if func is torch.where else args
    return next((trace for one in given if (trace := _trace_of(one)) and one.shape == shape), None)


def _are_log_probabilities(outputs: Tensor) -> bool:
    return bool(torch.atleast_2d(outputs.detach()).float().logsumexp(1).abs().max() < 1e-3)
