"""Random generators of the user's own, as opposed to the global ones that every step seeds."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from glassrun._core.reachable import reachable

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
_GLOBAL = (torch.default_generator, np.random.random.__self__, random.seed.__self__)  # type: ignore[attr-defined]


def is_generator(value: object) -> bool:
    if not isinstance(value, Generator) or isinstance(value, random.SystemRandom):
        return False
    return not any(value is one for one in _GLOBAL)


def generators_in(roots: Mapping[str, Any]) -> dict[str, Generator]:
    return {path: value for path, value in _objects_in(roots).items() if is_generator(value)}


def _objects_in(roots: Mapping[str, Any]) -> dict[str, Any]:
    """One root after the other, so that no path changes when a later root is added or gone."""
    found: dict[str, Any] = {}
    seen: dict[int, Any] = {}
    for name, root in roots.items():
        for path, value in reachable({name: root}, seen):
            seen[id(value)] = value
            found.setdefault(path, value)  # A module's own tables have the path that it has.
    return found


def state_of(generator: Generator) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()


def set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


class Generators:
    """The generators that some objects hold, as a part of the state."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots = roots
        self.found = generators_in(roots)

    def look_again(self) -> None:
        """A module may make its generator when it is first called, and knows its device."""
        self.found = generators_in(self._roots)

    def state_dict(self) -> dict[str, Any]:
        self.look_again()
        return {path: (_kind(one), state_of(one)) for path, one in self.found.items()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        objects = _objects_in(self._roots)
        for path, (kind, state) in saved.items():
            holder, _, name = path.rpartition(".")
            attributes = getattr(objects.get(holder), "__dict__", {name: ...})
            if path not in objects and attributes.get(name) is None:
                objects[path] = attributes[name] = _new(kind)
            if is_generator(objects.get(path)) and _kind(objects[path]) == kind:
                set_state(objects[path], state)
        self.look_again()


def _kind(generator: Generator) -> str:
    if isinstance(generator, torch.Generator):
        return f"torch {generator.device.type}"
    if isinstance(generator, np.random.Generator):
        return f"numpy {type(generator.bit_generator).__name__}"
    return "RandomState" if isinstance(generator, np.random.RandomState) else "Random"


def _new(kind: str) -> Generator | None:
    library, _, name = kind.partition(" ")
    if library == "torch":
        return torch.Generator(name) if torch.get_device_module(name).is_available() else None
    if library == "numpy":
        return np.random.Generator(getattr(np.random, name)())
    return np.random.RandomState() if library == "RandomState" else random.Random()
