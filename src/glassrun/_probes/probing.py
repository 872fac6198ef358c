"""Runs a trained model on a few examples, and describes or saves the tensors inside it."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from glassrun._core.losses import Loss
from glassrun._data.readers.reader import InputReader
from glassrun._probes.capturing import Collector
from glassrun._probes.views import all_numbers, heat_map, series, statistics, widened
from glassrun._torch.devices import device_of
from glassrun._torch.nested import count_rows, named_tensors, slice_rows, to_device
from glassrun._util.errors import GlassrunError
from glassrun._util.files import output_file

_MOST_NUMBERS_PRINTED = 1024

Series = Mapping[str, Sequence[Tensor]]


def take_examples(reader: InputReader, first: int, count: int) -> Any:
    """Up to `count` rows of one batch, from example `first` on in the reader's order."""
    passed = 0
    for batch in reader.once():
        rows = count_rows(batch)
        if first < passed + rows:
            return slice_rows(batch, rows, slice(first - passed, first - passed + count))
        passed += rows
    raise GlassrunError(f"--example must be below {passed}, the split's size, but it is {first}.")


def list_probes(model: nn.Module, loss: Loss, batch: Any) -> Iterator[str]:
    """A line for each probe and submodule that runs: its name, shapes and number of values."""
    collector = _collect(model, loss, batch, [])
    width = max(map(len, collector.offers), default=0)
    for name, outline in collector.outlines.items():
        shapes = " ".join(str(list(tensor.shape)) for _, tensor in named_tensors(name, outline))
        yield f"{name:{width}}  {_times(collector.offers[name])}{shapes}"


def run_probes(
    model: nn.Module, loss: Loss, batch: Any, *patterns: str, time: int | None = None
) -> Series:
    """The values of each matching tensor: all of them, or only the one at `time`."""
    found = series(_collect(model, loss, batch, patterns).seen)
    if not found:
        raise GlassrunError(
            f"Nothing that matches {' or '.join(map(repr, patterns))} gave a tensor on this batch. "
            "Leave out the pattern to list what does."
        )
    if time is None:
        return found
    for name, values in found.items():
        if not -len(values) <= time < len(values):
            raise GlassrunError(
                f"--time is {time}, but {name!r} has only the times 0 to {len(values) - 1}."
            )
    return {name: [values[time]] for name, values in found.items()}


def describe(name: str, values: Sequence[Tensor]) -> str:
    numbers = all_numbers(values)
    shapes = [list(value.shape) for value in values]
    shape = f"{shapes[0]}" if _alike(values) else f"{shapes[0]} ... {shapes[-1]}"
    lines = [
        f"{name}: {_times(len(values))}{shape} {str(values[0].dtype).removeprefix('torch.')}",
        "  ".join(f"{label} {value:.4g}" for label, value in statistics(numbers).items()),
    ]
    if len(numbers) <= _MOST_NUMBERS_PRINTED:
        # Fixed decimals keep a matrix readable, unless they would turn all of it into zeros.
        fixed = len(numbers) and 0.1 <= numbers.nan_to_num(0, 0, 0).abs().max() < 1e4
        formatter: Any = {"float_kind": ("{:6.3f}" if fixed else "{:10.3e}").format}
        for array in _arrays(name, values).values():
            lines.append(
                np.array2string(array.squeeze(), 160, formatter=formatter, threshold=sys.maxsize)
            )
    return "\n".join(lines)


def save_probes(found: Series, folder: Path, check: Callable[[Path], None] | None = None) -> None:
    """NAME.npz and NAME.png for each tensor, once `check` has refused none of those files."""
    stems: dict[str, str] = {}
    taken: set[str] = set()
    for name in found:
        stem = re.sub(r"[^\w.-]+", "_", name).strip("._")[-120:] or "probe"
        while stem.lower() in taken:
            stem += "_"
        taken.add(stem.lower())
        stems[name] = stem
        if check:
            check(folder / f"{stem}.npz")
            check(folder / f"{stem}.png")
    for name, stem in stems.items():
        values = found[name]
        # `savez` takes names as keywords, and keeps two for itself.
        key = f"{name}_" if name in ("file", "allow_pickle") else name
        with output_file(folder / f"{stem}.npz") as file:
            np.savez(file, **_arrays(key, values))
        if picture := heat_map(name, values):
            with output_file(folder / f"{stem}.png") as file:
                picture.save(file, "PNG")


def _collect(model: nn.Module, loss: Loss, batch: Any, patterns: Sequence[str]) -> Collector:
    collector = Collector(model, patterns)
    with torch.no_grad(), collector.collecting():
        loss(model, to_device(batch, device_of(model)))
    collector.check_patterns()
    return collector


def _alike(values: Sequence[Tensor]) -> bool:
    return len({value.shape for value in values}) == 1


def _arrays(name: str, values: Sequence[Tensor]) -> dict[str, Any]:
    """One array with time first or, where the shape changes, one for each time."""
    values = list(map(widened, values))
    if _alike(values):
        return {name: torch.stack(values).numpy()}
    return {f"{name}@{time}": value.numpy() for time, value in enumerate(values)}


def _times(count: int) -> str:
    return f"{count} x " * (count > 1)
