"""Batches as nests of mappings, tuples, lists and dataclasses, with tensors at the leaves."""

import copy
import dataclasses
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from glassrun._torch.transfers import Transfer
from glassrun._util.errors import GlassrunError

Padding = float | Mapping[str | int, float]  # One value, or one for each name or place in a tuple


def map_leaves(
    function: Callable[[Any], Any], nest: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    if isinstance(nest, Tensor | np.ndarray | torch.Size) or (is_leaf and is_leaf(nest)):
        return function(nest)
    if isinstance(nest, Mapping):
        return {key: map_leaves(function, value, is_leaf) for key, value in nest.items()}
    if isinstance(nest, list | tuple):
        items = [map_leaves(function, item, is_leaf) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    if _is_record(nest):
        mapped = copy.copy(nest)
        vars(mapped).update(map_leaves(function, vars(nest), is_leaf))
        return mapped
    return function(nest)


def parts_of(nest: Any) -> Iterable[tuple[Any, Any]]:
    """What a nest holds directly, by key or position. A leaf holds nothing."""
    if isinstance(nest, list | tuple):
        return enumerate(nest)
    if isinstance(nest, Mapping):
        return nest.items()
    return vars(nest).items() if _is_record(nest) else ()


def _is_record(nest: Any) -> bool:
    return dataclasses.is_dataclass(type(nest)) and hasattr(nest, "__dict__")


def cloned(nest: Any) -> Any:
    """A copy of some state, which later changes to it do not reach."""

    def clone(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().clone()
        return leaf.copy() if isinstance(leaf, np.ndarray | set) else leaf

    return map_leaves(clone, nest)


def tensors_in(nest: Any) -> list[Tensor]:
    if isinstance(nest, Tensor):
        return [nest]
    return [tensor for _, part in parts_of(nest) for tensor in tensors_in(part)]


def named_tensors(name: str, nest: Any) -> Iterator[tuple[str, Tensor]]:
    """Named as in `lstm[1][0]` and `encoder[logits]`."""
    if isinstance(nest, Tensor):
        yield name, nest
    for key, part in parts_of(nest):
        yield from named_tensors(f"{name}[{key}]", part)


def refilled(like: Any, tensors: Iterable[Tensor]) -> Any:
    """A nest of the very types of `like`, with these in the place of its tensors."""
    remaining = iter(tensors)
    return _rebuilt(like, lambda leaf: next(remaining))


def _rebuilt(nest: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(nest, Tensor) or not tensors_in(nest):
        return replace(nest) if isinstance(nest, Tensor) else nest
    return with_parts(nest, {key: _rebuilt(part, replace) for key, part in parts_of(nest)})


def with_parts(nest: Any, parts: Mapping[Any, Any]) -> Any:
    """A copy of a nest, of its own type, with other parts under these keys."""
    if isinstance(nest, list | tuple):
        items = [parts.get(place, item) for place, item in enumerate(nest)]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    result = copy.copy(nest)
    table: Any = result if isinstance(nest, Mapping) else vars(result)
    for key, part in parts.items():
        table[key] = part
    return result


def as_tensor(leaf: Any) -> Any:
    """An array of numbers as a tensor, one of text as a list, and anything else as it is."""
    if not isinstance(leaf, np.ndarray):
        return leaf
    if leaf.dtype.kind not in "biufc":
        return leaf.tolist()
    return torch.from_numpy(leaf if leaf.flags.carray else leaf.copy())


def to_device(batch: Any, device: torch.device) -> Any:
    transfer = Transfer(device)
    moved = map_leaves(transfer.send, batch)
    transfer.finish()
    return moved


def count_rows(batch: Any) -> int:
    for tensor in tensors_in(batch):
        if tensor.ndim:
            return len(tensor)
    raise GlassrunError(
        f"The batch, a {type(batch).__name__}, holds no tensor with a batch axis, "
        "so its examples cannot be counted."
    )


def join_rows(batches: Sequence[Any]) -> Any:
    """The rows of several batches as one. Tensors of other sizes are filled up with zeros."""
    first = batches[0]
    if isinstance(first, Tensor) and first.ndim:
        shape = [max(sizes) for sizes in zip(*(one.shape[1:] for one in batches), strict=True)]
        padded = [one.new_zeros(len(one), *shape) for one in batches]
        for target, one in zip(padded, batches, strict=True):
            target[tuple(map(slice, one.shape))] = one
        return torch.cat(padded)
    if isinstance(first, Mapping):
        return {key: join_rows([one[key] for one in batches]) for key in first}
    if not isinstance(first, list | tuple):
        return first
    if not tensors_in(first):  # An item for each row, such as text
        return [item for one in batches for item in one]
    columns = [join_rows(column) for column in zip(*batches, strict=True)]
    return type(first)(*columns) if hasattr(first, "_fields") else type(first)(columns)


def slice_rows(batch: Any, rows: int, part: slice | list[int]) -> Any:
    """A part of everything in `batch` that has one entry for each of its `rows` examples."""

    def has_rows(value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.shape[:1] == (rows,)
        if not isinstance(value, list | tuple) or len(value) != rows:
            return False
        # [inputs, labels] is a pair of columns, even in a batch of two.
        return not all(isinstance(item, Mapping) or has_rows(item) for item in value)

    def take(leaf: Any) -> Any:
        if isinstance(part, slice) or isinstance(leaf, Tensor):
            return leaf[part]
        return type(leaf)(leaf[row] for row in part)

    return map_leaves(lambda leaf: take(leaf) if has_rows(leaf) else leaf, batch, has_rows)


def padding_of(padding: Padding, name: str | int) -> float:
    return padding.get(name, 0) if isinstance(padding, Mapping) else padding


def collate_examples(
    examples: Sequence[Any], varying: Container[str | int] = (), padding: Padding = 0
) -> Any:
    """Stack examples. A mapping's entry `x` that varies in length is padded, with `x_length`.

    The entries in `varying` have that even where these examples are of one length.
    """
    first = examples[0]
    if isinstance(first, Mapping):
        for other in (one for one in examples if one.keys() != first.keys()):
            raise GlassrunError(
                f"Cannot stack examples with different keys: {list(first)} and {list(other)}. "
                "Give them the same keys in `map`, or pass `collate`."
            )
        batch = {}
        for name in first:
            batch[name], lengths = _stack([one[name] for one in examples], name, varying, padding)
            if lengths is not None and f"{name}_length" not in first:
                batch[f"{name}_length"] = lengths
        return batch
    if isinstance(first, tuple):
        places = enumerate(zip(*examples, strict=True))
        columns = [_stack(column, place, varying, padding)[0] for place, column in places]
        return type(first)(*columns) if hasattr(first, "_fields") else tuple(columns)
    return _stack(examples, "example", varying, padding)[0]


def _stack(
    values: Sequence[Any], name: str | int, varying: Container[str | int], padding: Padding
) -> tuple[Any, Tensor | None]:
    if isinstance(values[0], Mapping | tuple):
        return collate_examples(values, varying, padding), None
    try:
        tensors = [torch.as_tensor(as_tensor(value)) for value in values]
    except (TypeError, ValueError, RuntimeError):  # Text, and other things that are no numbers.
        return list(values), None
    shapes = sorted({tuple(tensor.shape) for tensor in tensors})
    if len(shapes) == 1 and not (name in varying and shapes[0]):
        return torch.stack(tensors), None
    if len({shape[1:] for shape in shapes}) > 1 or () in shapes:
        raise GlassrunError(
            f"Cannot stack {name!r}: its shapes include {list(shapes[0])} and {list(shapes[-1])}. "
            "Give them one size in `map`, or pass `collate`."
        )
    dtype = max(tensors, key=len).dtype  # An empty list would otherwise make integers floats.
    padded = pad_sequence([one.to(dtype) for one in tensors], True, padding_of(padding, name))
    return padded, torch.tensor([len(tensor) for tensor in tensors])
