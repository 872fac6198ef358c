"""What the checks of a loop share: its counts, when to look closely, and what has been found."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from glassrun._checks.report import Finding, Level
from glassrun._recording.loaders import Fetch
from glassrun._recording.source import Site
from glassrun._recording.watcher import Listener, Watcher
from glassrun._util.patching import Patches

# Unless the checks are thorough, they look closely at the first updates, and then at one stretch
# of updates in each period. A few stretches can be saved up for when something changes.
_FIRST_STRETCH, _STRETCH, _PERIOD, _SAVED_STRETCHES = 32, 6, 600, 5
_MOST_PASSES = 512  # In a stretch, should no update come


class Loop:
    def __init__(self, watcher: Watcher, patches: Patches, thorough: bool) -> None:
        self.watcher, self.patches, self.thorough = watcher, patches, thorough
        self.found: dict[str, Finding] = {}
        self.updates = self.backwards = self.evaluations = 0
        self.epochs = 0  # The passes over a loader that have been trained on and have ended
        self.lineage = 0  # It changes when training starts over, as for the next fold.
        self.fetch: Fetch | None = None  # The latest
        self.optimizers = weakref.WeakKeyDictionary[Optimizer, Site]()  # Where each was made
        self.stepped = weakref.WeakSet[Optimizer]()
        self.models = weakref.WeakSet[nn.Module]()  # What the script calls with gradients
        self.is_looking, self.stretch = True, 0
        self.has_failed = self.has_ended = self.has_schedulers = False
        self.has_compared = False  # Its steps with those of another process
        self.was_cut = False  # A pass has been ended early, so some of the script may never run.
        self._counts = Counter[Hashable]()
        self._last_update, self._last_pass = _FIRST_STRETCH, _MOST_PASSES
        self._paid_until = -_PERIOD * (_SAVED_STRETCHES - 1)

    def report(self, name: str, message: str, level: Level = "error") -> None:
        self.found.setdefault(name, Finding(name, level, message))

    def recurs(self, *key: Hashable, times: int = 3) -> bool:
        """Count a symptom. One that shows only once is most often meant."""
        self._counts[key] += 1
        return self._counts[key] >= times

    def forget(self, *key: Hashable) -> None:
        self._counts.pop(key, None)

    def look(self) -> None:
        """Begin a stretch, if one has been saved up."""
        if not self.is_looking and self.updates >= self._paid_until:
            self._paid_until += _PERIOD
            self._last_update = self.updates + _STRETCH
            self._last_pass = self.backwards + _MOST_PASSES
            self.is_looking, self.stretch = True, self.stretch + 1

    def pace(self) -> None:
        if self.is_looking:
            is_due = self.updates < self._last_update and self.backwards < self._last_pass
            self.is_looking = self.thorough or is_due
        elif self.updates >= self._paid_until + _PERIOD * _SAVED_STRETCHES:
            self.look()

    def safely(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """A fault of the checks ends them, and never the training."""
        if torch.compiler.is_compiling() or self.has_failed or self.watcher.is_paused:
            return None
        try:
            return action(*arguments)
        except Exception as error:
            self.watcher.failures.append(error)
            self.has_failed = True
            return None

    def after(self, owner: Any, name: str, action: Callable[..., None]) -> None:
        """Each call of the function is followed by one of `action`, with its arguments."""

        def around(original: Any, *arguments: Any, **options: Any) -> Any:
            result = original(*arguments, **options)
            self.safely(action, *arguments, *options.values())
            return result

        self.patches.wrap(owner, name, around)

    def held_weights(self) -> set[int]:
        return {id(weight) for one in self.optimizers for weight in weights_of(one)}


class Part(Listener):
    """The checks of one subject."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop

    def conclude(self) -> list[Finding]:
        """What holds if nothing more happens. It may be asked at any time."""
        return []


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def is_pytorchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")
