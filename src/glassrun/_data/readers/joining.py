"""Puts rows of several sources into one batch, and says beforehand whether they fit together."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glassrun._data.readers.columns import Columns
from glassrun._torch.devices import CPU
from glassrun._torch.nested import as_tensor
from glassrun._torch.seeding import globals_preserved, seed_globals
from glassrun._util.order import Indices
from glassrun.records import Records
from glassrun.records._kernel import kernel
from glassrun.records._records import end_to_end

Batch = dict[str, Any]
_FIRST = np.zeros(1, np.int64)


def features_of(source: Any, *, in_batches: bool) -> dict[str, str]:
    """Each feature of the first example, described as far as it must agree between sources."""
    if in_batches:
        batch = {name: as_tensor(one) for name, one in source.batch(_FIRST).items()}
        sizes = {f"{name}_{size}" for name in batch for size in ("length", "width")}
        return {name: _column(name, batch) for name in batch if name not in sizes}
    with globals_preserved():
        seed_globals(0, CPU)
        return dict(_leaves("", example_of(source, 0)))


def _column(name: str, batch: Batch) -> str:
    if not isinstance(values := batch[name], Tensor):
        return "text"
    varies = [f"{name}_length" in batch, f"{name}_width" in batch, *[False] * values.ndim]
    shape = ["any" if free else str(n) for n, free in zip(values.shape[1:], varies, strict=False)]
    return f"{str(values.dtype).removeprefix('torch.')} of shape [{', '.join(shape)}]"


def _leaves(path: str, value: Any) -> Iterator[tuple[str, str]]:
    """Stacking examples pads their first axis, and widens their numbers."""
    if isinstance(value, Mapping | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{path}.{key}".lstrip("."), item)
        return
    try:
        shape = torch.as_tensor(as_tensor(value)).shape
    except (TypeError, ValueError, RuntimeError):
        yield path or "example", "text"
    else:
        sizes = ["any", *map(str, shape[1:])] if shape else []
        yield path or "example", f"numbers of shape [{', '.join(sizes)}]"


def example_of(source: Any, index: int) -> Any:
    if hasattr(source, "__getitem__"):
        return source[index]
    return {name: values[0] for name, values in source.batch(np.array([index])).items()}


def as_one(sources: Sequence[Any]) -> "Records | _Arrays | None":
    """A source that gives what `joined` would, but gathers each row straight into its place."""
    kinds = set(map(type, sources))
    if kinds == {Records}:
        has_text = any(one.dtype in ("string", "bytes") for one in sources[0].features.values())
        return None if has_text else end_to_end(sources)
    if kinds == {Columns} and all(map(_is_plain, (v for s in sources for v in s.columns.values()))):
        forms = {tuple((k, v.dtype, v.shape[1:]) for k, v in s.columns.items()) for s in sources}
        return _Arrays(sources) if len(forms) == 1 else None
    return None


def _is_plain(values: Any) -> bool:
    return _is_numeric(values) and values.flags.c_contiguous


def _is_numeric(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind in "biufc"


class _Arrays:
    def __init__(self, sources: Sequence[Columns]) -> None:
        names = sources[0].columns
        self._rows = {name: kernel.Rows([one.columns[name] for one in sources]) for name in names}

    def batch(self, numbers: Indices) -> Batch:
        return {name: rows.take(numbers) for name, rows in self._rows.items()}


def joined(parts: Sequence[tuple[Indices, Batch]], rows: int) -> Batch:
    """Each part is some rows' places and their values. Padding grows to that of the widest."""
    return {name: _joined([(at, one[name]) for at, one in parts], rows) for name in parts[0][1]}


def _joined(parts: list[tuple[Indices, Any]], rows: int) -> Any:
    first = parts[0][1]
    if not all(_is_numeric(one) for _, one in parts):
        parts = [(places, as_tensor(one)) for places, one in parts]
        if not isinstance(first := parts[0][1], Tensor):
            return _joined_lists(parts, [None] * rows)
    shapes = {one.shape[1:] for _, one in parts}
    shape = (rows, *map(max, zip(*shapes, strict=True)))
    fresh = np.zeros if len(shapes) > 1 else np.empty
    whole: Any = first.new_zeros(shape) if isinstance(first, Tensor) else fresh(shape, first.dtype)
    for places, values in parts:
        whole[places if len(shapes) == 1 else (places, *map(slice, values.shape[1:]))] = values
    return whole


def _joined_lists(parts: list[tuple[Indices, Any]], rows: list[Any]) -> list[Any]:
    for places, values in parts:
        for place, value in zip(places.tolist(), values, strict=True):
            rows[place] = value
    return rows


def can_be_cut(sources: Sequence[Any]) -> bool:
    """Whether `cut` gives, from one large read, the batches that several small reads would."""
    kinds = set(map(type, sources))
    return kinds <= {Records, Columns} and not any(
        Columns in kinds
        or None in feature.shape[1:]
        or feature.dtype in ("string", "bytes")
        or f"{name}_length" in source.features
        for source in sources
        for name, feature in getattr(source, "features", {}).items()
        if None in feature.shape
    )


def cut(batch: Batch, sizes: Iterable[int], padded: Sequence[str]) -> list[Batch]:
    """Consecutive batches of these sizes, each padded only to its own longest row."""
    spans = list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(sizes)])))
    batches: list[Batch] = [{} for _ in spans]
    for name, values in batch.items():
        parts = [values[span] for span in spans]
        if name in padded:
            widths = (batch[f"{name}_length"][span].max() for span in spans)
            parts = [np.ascontiguousarray(p[:, :w]) for p, w in zip(parts, widths, strict=True)]
        # Looking at each part would cost as much as the rest of a small batch.
        convert = torch.from_numpy if _is_plain(values) and values.flags.carray else as_tensor
        for one, part in zip(batches, map(convert, parts), strict=True):
            one[name] = part
    return batches
