"""Which keys a DataLoader's sampler gives for any step, without loading what they name."""

import copy
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from glassrun._core.generators import Generators, is_generator
from glassrun._core.reachable import holds_state, reachable
from glassrun._core.snapshot import Snapshot
from glassrun._torch.devices import CPU
from glassrun._torch.distributed.processes import Processes
from glassrun._torch.seeding import seed_globals, step_seed

_SCALARS = {int, float, bool, str, type(None), np.int64, np.int32, np.float64, np.float32}
_MOST_BYTES = 64 << 20  # A larger array is taken to be the data itself.
_END = object()


class Draw(NamedTuple):
    """What the sampler gave for one step: a batch of indices, or one if the loader joins none."""

    epoch: int
    offset: int
    keys: Any


class SamplerOrder:
    """Draws no sooner than the loader would, since a hook may be steering the sampler.

    An iterator cannot be saved. So a position holds the sampler's state from the start of the
    epoch, from which the iterator is run up to where it stood, and then the state of now.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        seed: int,
        processes: Processes,
        set_epoch: Callable[[int], None],
    ) -> None:
        self._sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._loader, self._seed, self._processes = loader, seed, processes
        self._set_epoch, self._state = set_epoch, SamplerState(self._sampler, loader)
        # PyTorch's own samplers draw on the global generators only as an epoch begins.
        parts = self._sampler, getattr(self._sampler, "sampler", self._sampler)
        self._is_custom = any(not type(one).__module__.startswith("torch.") for one in parts)
        self._place(0, 1)

    def _place(self, epoch: int, first: int) -> None:
        """`first` is the step of the epoch's first batch, and `last` that of the last drawn."""
        self.epoch, self.first, self._last, self._oldest = epoch, first, first - 1, first
        self._iterator: Iterator[Any] | None = None
        self._at_start: dict[str, bytes] = {}
        self._ended = False
        self._draws: dict[int, Draw] = {}

    def reach(self, number: int) -> tuple[bool, bool]:
        """Whether any process has a batch at this step, and whether any has none."""
        if number < self._oldest:
            self.reset()
        # The step before stays, since it is the one that is saved if this one fails.
        for passed in range(self._oldest, min(number - 1, self._last + 1)):
            self._draws.pop(passed, None)
        self._oldest = max(self._oldest, number - 1)
        while True:
            lacks = self.at(number) is None
            last, some_lack = self._processes.any([self._last, lacks])
            if last >= number or last < self.first:
                return last >= number, bool(some_lack)
            self.epoch, self.first, self._last = self.epoch + 1, last + 1, last
            self._iterator, self._ended = None, False

    def at(self, number: int) -> Draw | None:
        """None past the end of the present epoch."""
        while self._last < number and not self._ended:
            if self._iterator is None:
                self._iterator = self._begin()
            elif self._is_custom:
                seed_globals(step_seed(self._seed, self._last), CPU)
            keys = next(self._iterator, _END)
            self._ended = keys is _END
            self._last += not self._ended
            if not self._ended and self._last >= self._oldest:
                # A batch sampler may go on to empty the list that it gave.
                self._draws[self._last] = Draw(self.epoch, self._last - self.first, copy.copy(keys))
        return self._draws.get(number)

    def _begin(self) -> Iterator[Any]:
        self._at_start = self._state.read()
        seed_globals(step_seed(self._seed, self.first - 1), CPU)
        self._set_epoch(self.epoch)
        iterator = iter(self._sampler)
        # The loader draws its workers' seed here, so this keeps the order that it would have.
        torch.empty((), dtype=torch.int64).random_(generator=self._loader.generator)
        return iterator

    def position(self) -> dict[str, Any]:
        now = self._state.read()
        draws = [[step, *draw] for step, draw in self._draws.items() if _is_plain(draw.keys)]
        return {
            "epoch": self.epoch,
            "first": self.first,
            "drawn_to": self._last + self._ended if self._iterator else 0,
            "draws": draws,
            "at_start": self._state.changes(self._at_start if self._iterator else now),
            "now": self._state.changes(now),
            "is_whole": self._state.is_whole(),
        }

    def restore(self, number: int, position: Mapping[str, Any]) -> None:
        """Only `epoch` and `first` are needed."""
        self.reset()
        if not position.get("is_whole", True):  # Only drawing every epoch again brings it back.
            self.reach(number)
        else:
            self._state.write(position.get("at_start", {}))
            self._place(position["epoch"], position["first"])
            self._oldest = number
        self.at(position.get("drawn_to", 0))
        if "now" in position:
            self._state.write(position["now"])
        self._draws |= {step: Draw(*draw) for step, *draw in position.get("draws", ())}

    def reset(self) -> None:
        """Put the sampler back as it was given."""
        self._place(0, 1)
        self._state.reset()


class SamplerState:
    """The generators and plain attributes of a sampler, and of the samplers inside it.

    Only what has changed is saved, so a setting that the script edits between resumes counts.
    """

    def __init__(self, sampler: Iterable[Any], loader: DataLoader[Any]) -> None:
        self._sampler, self._dataset = sampler, loader.dataset
        self._roots = {"loader": {"sampler": sampler, "generator": loader.generator}}
        self._given, self._snapshot = self.read(), Snapshot()
        tables = (table for _, table in self._attribute_tables())
        for container in (*tables, *(one for one in self._held() if isinstance(one, deque))):
            self._snapshot.add_container(container)

    def reset(self) -> None:
        """An iterator that the sampler made is dropped. One that it was given has moved on."""
        self._snapshot.restore()
        self.write({})

    def read(self) -> dict[str, bytes]:
        """Pickled, which is the quickest way to copy and to compare. No pickle is stored."""
        values = {
            f"{path}.{name}": dict(value) if isinstance(value, dict) else value
            for path, table in self._attribute_tables()
            for name, value in table.items()
            if value is not self._dataset
            and _is_plain(dict(value) if isinstance(value, dict) else value)
        }
        generators = Generators(self._generators())
        values |= {f"generator:{path}": one for path, one in generators.state_dict().items()}
        return {path: pickle.dumps(value) for path, value in values.items()}

    def changes(self, state: Mapping[str, bytes]) -> dict[str, Any]:
        return {k: pickle.loads(v) for k, v in state.items() if v != self._given.get(k)}

    def write(self, changes: Mapping[str, Any]) -> None:
        now = self.read()
        values = {k: pickle.loads(v) for k, v in self._given.items() if v != now.get(k, v)}
        values |= copy.deepcopy(changes)
        for path, table in self._attribute_tables():
            for key, value in values.items():
                if key.rpartition(".")[0] == path:
                    _assign(table, key.rpartition(".")[2], value)
        generators = {k.partition(":")[2]: v for k, v in values.items() if ":" in k}
        found = self._generators()
        # The roots lead to the place of one that the sampler has not made yet.
        Generators(found if generators.keys() <= found.keys() else self._roots).load_state_dict(
            generators
        )

    def _generators(self) -> dict[str, Any]:
        """Those that only the dataset holds are seeded for each batch, and not saved."""
        found = reachable(self._roots, {id(self._dataset)})
        return {path: one for path, one in found if is_generator(one)}

    def is_whole(self) -> bool:
        """Whether `read` gives all that may carry over from one epoch to the next."""
        unsaved = (one for one in self._held() if isinstance(one, Iterator | deque))
        return all(map(holds_state, unsaved))

    def _held(self) -> Iterator[Any]:
        values = [value for _, table in self._attribute_tables() for value in table.values()]
        return (one for value in [self._sampler, *values] for _, one in _members(value))

    def _attribute_tables(self) -> Iterator[tuple[str, dict[str, Any]]]:
        pending, seen = deque([("sampler", self._sampler)]), {id(self._dataset)}
        while pending:
            path, one = pending.popleft()
            is_sampler = hasattr(one, "__iter__") or hasattr(one, "__next__")
            is_other = callable(one) or isinstance(one, Dataset | DataLoader) or id(one) in seen
            if is_sampler and not is_other and holds_state(one) and hasattr(one, "__dict__"):
                seen.add(id(one))
                yield path, vars(one)
                for name, value in vars(one).items():
                    pending += [(f"{path}.{name}{place}", part) for place, part in _members(value)]


def _members(value: Any) -> list[tuple[str, Any]]:
    """A short list or dict may hold a sampler for each class or source."""
    if not isinstance(value, list | tuple | dict) or len(value) > 1000:
        return [("", value)]
    parts = value.values() if isinstance(value, dict) else value
    return [(f".{place}", part) for place, part in enumerate(parts)]


def _is_plain(value: Any) -> bool:
    """Whether a checkpoint can hold it."""
    if isinstance(value, Tensor | np.ndarray):
        return value.nbytes <= _MOST_BYTES and getattr(value.dtype, "kind", "f") in "biuf"
    if type(value) is dict:
        return _is_plain(list(value)) and _is_plain(list(value.values()))
    if type(value) in (list, tuple, set):
        return set(map(type, value)) <= _SCALARS or all(map(_is_plain, value))
    return type(value) in _SCALARS


def _assign(table: dict[str, Any], name: str, value: Any) -> None:
    """In place where it can be, since a hook may hold the same weights."""
    old = table.get(name)
    if isinstance(old, Tensor | np.ndarray) and old.shape == getattr(value, "shape", None):
        (old.detach() if isinstance(old, Tensor) else old)[...] = value
    elif type(old) is list and type(value) is list:
        old[:] = value
    elif isinstance(old, dict) and type(value) is dict:
        old.clear()
        old.update(value)
    else:
        table[name] = value
