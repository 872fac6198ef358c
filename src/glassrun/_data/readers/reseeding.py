"""Seeds the generators that a dataset, a `map` or a `collate` holds, as the global ones are."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from glassrun._core.generators import Generator, is_generator, set_state, state_of
from glassrun._core.reachable import holds_state, reachable
from glassrun._util.order import derive_seed

T = TypeVar("T")
_FEW = 64


class OwnGenerators:
    """Work that is given to `run` calls `seed` before it draws."""

    def __init__(self, **roots: Any) -> None:
        self._roots = roots
        self._found: dict[str, Generator] = {}
        self._looked_in = 0  # A worker has copies of its own, and `worker_init_fn` may add more.
        self._tables: list[dict[str, Any]] = []
        self._sizes: list[int] = []
        self._slots: list[tuple[dict[str, Any], str, Any]] = []

    def seed(self, seed: int) -> None:
        for path, generator in self._found.items():
            _seed(generator, derive_seed(path, seed))

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """The generators are put back afterwards, since the loss may draw on them too.

        Work that made a generator has drawn on it unseeded, and is done again.
        """
        is_first = self._looked_in != os.getpid()
        if is_first or self._attributes_changed():
            self._look()
        while True:
            known = self._found
            states = [(generator, state_of(generator)) for generator in known.values()]
            try:
                result = work(*arguments)
            finally:
                for generator, state in states:
                    set_state(generator, state)
            if is_first or self._attributes_changed():
                self._look()
            if self._found is known or self._found.keys() <= known.keys():
                return result

    def _look(self) -> None:
        objects = dict(outside_rows(self._roots))
        self._found = {path: one for path, one in objects.items() if is_generator(one)}
        self._looked_in = os.getpid()
        # Looking takes too long for every batch, so the likely places for a new one are watched.
        holders = [one for one in objects.values() if holds_state(one)][:_FEW]
        self._tables = [vars(one) for one in holders if hasattr(one, "__dict__")]
        self._sizes = list(map(len, self._tables))
        self._slots = [
            (attributes, name, value)
            for attributes in self._tables
            for name, value in attributes.items()
            if value is None or is_generator(value)
        ]

    def _attributes_changed(self) -> bool:
        for attributes, name, value in self._slots:
            if attributes.get(name) is not value:
                return True
        return list(map(len, self._tables)) != self._sizes


def outside_rows(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """What is reachable, but for the inside of long lists of examples."""
    rows: set[int] = set()
    for path, value in reachable(roots, rows):
        if type(value) is list and len(value) > _FEW and type(value[0]) in (dict, tuple, list):
            rows.update(map(id, value[:5000]))  # A longer list is not entered at all.
        yield path, value


def _seed(generator: Generator, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        set_state(generator, type(generator.bit_generator)(seed).state)
    else:
        generator.seed(seed & 0xFFFFFFFF)
