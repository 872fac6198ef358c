"""Lets a `for` loop be moved to a later turn.

Its iterator lies where no variable reaches, so the loops of the functions that were running in a
snapshot are compiled to go through a `Counter`. Their files and line numbers stay as they are.
"""

import ast
import builtins
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from types import FrameType
from typing import Any, Self

from glassrun._util.patching import Patches

_NAME = "__glassrun_loop__"
Target = str | tuple[Any, ...] | None  # A loop's variable, or several as they are nested


class Counters:
    def __init__(self, patches: Patches, functions: Collection[str]) -> None:
        """`functions` are named as `module:function`."""
        self.fetches = 0  # Whoever watches the loaders counts them.
        self._live: list[weakref.ref[Counter]] = []
        self._wanted: dict[str, set[str]] = {}
        for module, _, name in (one.partition(":") for one in functions):
            self._wanted.setdefault(module, set()).add(name)
        patches.replace(builtins, _NAME, self._counter)
        patches.wrap(SourceFileLoader, "get_code", self._get_code)
        patches.wrap(SourceFileLoader, "source_to_code", self._source_to_code)

    def move(self, distance: Callable[[FrameType, str], int]) -> None:
        """Each running loop, by as far as its variable is from where it should be."""
        for counter in [one for reference in self._live if (one := reference())]:
            counter.move(distance)

    def _counter(self, items: Iterable[Any], target: Target) -> "Counter":
        counter = Counter(self, items, target, sys._getframe(1))
        self._live = [*(one for one in self._live if one()), weakref.ref(counter)]
        return counter

    def _get_code(self, original: Any, loader: SourceFileLoader, name: str) -> Any:
        if loader.name not in self._wanted:
            return original(loader, name)
        return loader.source_to_code(loader.get_data(loader.path), loader.path)

    def _source_to_code(self, original: Any, loader: Any, data: Any, path: Any, **rest: Any) -> Any:
        if names := self._wanted.get(loader.name):
            data = ast.parse(decode_source(data), path)
            _route_loops(data, "<module>", names)
        return original(loader, data, path, **rest)


def _route_loops(node: ast.AST, function: str, wanted: set[str]) -> None:
    for child in ast.iter_child_nodes(node):
        is_scope = isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        if not isinstance(child, ast.expr):
            _route_loops(child, child.name if is_scope else function, wanted)  # type: ignore[attr-defined]
    if isinstance(node, ast.For) and function in wanted:
        target: Any = _target(node.target)
        call = ast.Call(ast.Name(_NAME, ast.Load()), [node.iter, ast.Constant(target)], [])
        node.iter = ast.fix_missing_locations(ast.copy_location(call, node.iter))


def _target(node: ast.expr) -> Target:
    if isinstance(node, ast.Tuple | ast.List):
        return tuple(map(_target, node.elts))
    return node.id if isinstance(node, ast.Name) else None


class Counter:
    def __init__(self, owner: Counters, items: Any, target: Target, frame: FrameType) -> None:
        self._owner, self._items, self._target, self._frame = owner, items, target, frame
        self._iterator: Iterator[Any] = iter(items)
        self._item: Any = None
        self._draws_batches = False
        self._offsets: dict[str, int] = {}

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        fetches = self._owner.fetches
        self._item = next(self._iterator)
        self._draws_batches |= fetches != self._owner.fetches
        return self._shifted(self._target, self._item) if self._offsets else self._item

    def move(self, distance: Callable[[FrameType, str], int]) -> None:
        counts = dict(_counts(self._target, self._item))
        distances = {name: far for name in counts if (far := distance(self._frame, name))}
        for name, far in distances.items():
            # A loader is moved by itself, and only the count of its batches is left to mend.
            if not self._draws_batches and self._seek(name, counts[name], counts[name] + far):
                return
            self._offsets[name] = self._offsets.get(name, 0) + far

    def _seek(self, name: str, count: int, wanted: int) -> bool:
        gap: float = abs(wanted - count)
        if not isinstance(self._items, Iterator):
            self._iterator, gap = iter(self._items), float("inf")
        elif wanted < count:
            return False
        for item in self._iterator:
            self._item, count = item, dict(_counts(self._target, item))[name]
            before, gap = gap, abs(wanted - count)
            if not 0 < gap < before:
                break
        return gap == 0

    def _shifted(self, target: Target, item: Any) -> Any:
        if isinstance(target, tuple) and type(item) is tuple and len(item) == len(target):
            return tuple(map(self._shifted, target, item))
        return item + self._offsets[target] if target in self._offsets else item


def _counts(target: Target, item: Any) -> Iterator[tuple[str, int]]:
    if isinstance(target, str) and type(item) is int:
        yield target, item
    elif isinstance(target, tuple) and type(item) is tuple:
        for one, part in zip(target, item, strict=False):
            yield from _counts(one, part)
