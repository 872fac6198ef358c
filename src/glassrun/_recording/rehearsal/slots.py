"""Finds which of a script's variables hold its batch, so that another can be put there."""

import ast
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from glassrun._recording.loaders import Fetch
from glassrun._recording.rehearsal.passages import Passage, subscripts_in
from glassrun._torch.nested import cloned, parts_of, refilled, tensors_in, with_parts

Path = tuple[Any, ...]
_MOST_PARTS = 64  # Anything longer is no batch, nor a few of them.


class Slot(NamedTuple):
    place: Path  # From the variable's name on
    source: Path  # Within the batch
    like: Any  # What the script had there, for its types and devices
    fetch: Fetch | None = None


@dataclass
class Holding:
    """A batch, and where it goes."""

    data: Any
    slots: list[Slot]
    fetches: list[Fetch]
    examples: list[int] | None = None  # Where no loader tells them

    def filled(self, variables: Mapping[str, Any], data: Any) -> dict[str, Any]:
        result = dict(variables)
        for slot in self.slots:
            result = _with(result, slot.place, _dressed(_at(data, slot.source), slot.like))
        return result


def fetched_slots(
    variables: Mapping[str, Any], batches: Mapping[Fetch, Any], is_new: Callable[[str], bool]
) -> list[Slot]:
    """A variable that `is_new` may hold a copy, as on a device. Any other must hold the same."""
    nodes = [(fetch, path, node) for fetch, data in batches.items() for path, node in _nodes(data)]
    by_id = {id(node): (fetch, path) for fetch, path, node in nodes}

    def search(value: Any, place: Path) -> Iterator[Slot]:
        found = by_id.get(id(value))
        if found is None and is_new(place[0]) and _is_small(value) and tensors_in(value):
            ordered = sorted(nodes, key=lambda one: one[1][-1:] != place[-1:])
            found = next(((f, path) for f, path, node in ordered if _are_equal(value, node)), None)
        if found:
            yield Slot(place, found[1], refilled(value, tensors_in(value)), found[0])
        elif len(place) < 3 and is_new(place[0]) and _is_small(value):
            for key, part in parts_of(value):
                yield from search(part, (*place, key))

    return [slot for name, value in variables.items() for slot in search(value, (name,))]


def holding_of(slots: list[Slot], copies: Mapping[Fetch, Any]) -> Holding | None:
    """None unless the slots hold all of each batch that they touch."""
    slots = [one for one in slots if one.fetch in copies]
    fetches = [fetch for fetch in copies if any(one.fetch is fetch for one in slots)]
    for fetch in fetches:
        sources = [one.source for one in slots if one.fetch is fetch]
        tensors = (path for path, node in _nodes(copies[fetch]) if isinstance(node, Tensor))
        if not all(any(path[: len(one)] == one for one in sources) for path in tensors):
            return None
    if len(fetches) < 2:
        return Holding(copies[fetches[0]], slots, fetches) if fetches else None
    slots = [one._replace(source=(fetches.index(one.fetch), *one.source)) for one in slots]  # type: ignore[arg-type]
    return Holding([copies[one] for one in fetches], slots, fetches)


def holding_as_given(variables: Mapping[str, Any], names: list[str]) -> Holding:
    slots = [
        Slot((name,), (name,), refilled(variables[name], tensors_in(variables[name])))
        for name in names
    ]
    return Holding(cloned({name: variables[name] for name in names}), slots, [])


def holding_by_rows(passage: Passage, variables: dict[str, Any], rows: int) -> Holding:
    """With no loader, the batch is all that the passage reads and that has the model's rows.

    What it picks from a larger tensor, as in `inputs[indices]`, is added to the `variables`.
    """
    written, hoisted, examples = passage.names(ast.Store), dict[str, str](), None
    for node in subscripts_in([*passage.earlier, *passage.statements]):
        if written & {one.id for one in ast.walk(node) if isinstance(one, ast.Name)}:
            continue
        with suppress(Exception):
            whole = passage.evaluate(node.value, variables)
            if isinstance(whole, Tensor | np.ndarray) and len(whole) > rows:
                if not _has_rows(part := passage.evaluate(node, variables), rows):
                    continue
                name = hoisted.setdefault(
                    ast.unparse(node), f"rows_of_{ast.unparse(node.value)}".replace(".", "_")
                )
                variables[name] = part
                if whole.ndim > 1 and not isinstance(node.slice, ast.Tuple):
                    key = passage.evaluate(
                        ast.Subscript(ast.Name("__keys", ast.Load()), node.slice, ast.Load()),
                        {**variables, "__keys": np.s_},
                    )
                    examples = np.arange(len(whole))[
                        key.cpu().numpy() if torch.is_tensor(key) else key
                    ].tolist()
    passage.hoist(hoisted)
    read = passage.names(ast.Load)
    names = [name for name, value in variables.items() if _has_rows(value, rows)]
    holding = holding_as_given(variables, [name for name in names if name in read] or names)
    holding.examples = examples
    return holding


def _has_rows(value: Any, rows: int) -> bool:
    tensors = tensors_in(value) if _is_small(value) else []
    return bool(tensors) and all(
        one.shape[:1] == (rows,) and not one.requires_grad for one in tensors
    )


def _is_small(value: Any, depth: int = 3) -> bool:
    if not isinstance(value, Mapping | list | tuple):
        return (
            isinstance(value, Tensor)
            or not hasattr(value, "__dict__")
            or hasattr(value, "__dataclass_fields__")
        )
    if depth == 0 or len(value) > _MOST_PARTS:
        return isinstance(value, list | tuple) and all(
            isinstance(one, str | int) for one in value[:8]
        )
    return all(_is_small(part, depth - 1) for _, part in parts_of(value))


def _nodes(data: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if not isinstance(data, str | bytes | int | float | None):
        yield path, data
        for key, part in parts_of(data) if tensors_in(data) else ():
            yield from _nodes(part, (*path, key))


def _are_equal(value: Any, node: Any) -> bool:
    own, theirs = tensors_in(value), tensors_in(node)
    if len(own) != len(theirs) or [k for k, _ in parts_of(value)] != [k for k, _ in parts_of(node)]:
        return False
    return all(
        a is b
        or (
            a.dtype == b.dtype
            and a.shape == b.shape
            and bool(a.cpu().isclose(b.cpu(), 0, 0, True).all())
        )
        for a, b in zip(own, theirs, strict=True)
    )


def _at(nest: Any, path: Path) -> Any:
    for key in path:
        nest = dict(parts_of(nest))[key]
    return nest


def _with(nest: Any, path: Path, value: Any) -> Any:
    return (
        with_parts(nest, {path[0]: _with(_at(nest, path[:1]), path[1:], value)}) if path else value
    )


def _dressed(data: Any, like: Any) -> Any:
    """Tools hand a batch around as plain mappings on the host."""
    if isinstance(like, Tensor):
        return data.to(like.device)
    if not tensors_in(like):
        return data
    given = dict(parts_of(data))
    return with_parts(
        like, {key: _dressed(given[key], part) for key, part in parts_of(like) if key in given}
    )
