"""Tells which of the batches that a script has fetched went into which update."""

import inspect
from types import FrameType

from glassrun._recording.counters import Counter
from glassrun._recording.loaders import Fetch, Pass


class Attribution:
    """A batch is for training if a backward pass follows the forward pass that followed it."""

    def __init__(self) -> None:
        self.training: list[Pass] = []  # The passes of the last update that had any
        self.generators: list[FrameType] = []  # The suspended frames that pass their batches on
        self._fresh: list[Pass] = []  # Fetched from, since the last forward pass
        self._used: list[Pass] = []
        self._claimed: list[Pass] = []
        self._callers: list[FrameType] = []
        self._had_gradients = False
        self._forwards = self._backwards = 0
        self.ahead: int | None = None  # How many batches the loop fetches before their turn
        self._first_count = 0
        self._usual: tuple[int, int] | None = None

    @property
    def has_batch(self) -> bool:
        return bool(self._claimed or self._candidates())

    def resume(self, batches: int, ahead: int) -> None:
        """As in the earlier attempt. More batches before the first step were only skipped."""
        self._usual = batches, ahead

    def began(self, run: Pass) -> None:
        """A batch of an earlier pass that no model has seen was only looked at."""
        self._fresh = [one for one in self._fresh if one.loader() is not run.loader()]

    def fetched(self, fetch: Fetch, caller: FrameType) -> None:
        fetch.run.waiting.append(fetch)
        if fetch.run not in self._fresh:
            self._fresh = [one for one in self._fresh if one.iterator() is not None]
            self._fresh.append(fetch.run)
        self._callers = []
        while caller.f_back:
            if caller.f_code.co_flags & inspect.CO_GENERATOR:
                self._callers.append(caller)
            elif caller.f_code is not Counter.__next__.__code__:  # A replay has one in each loop.
                break
            caller = caller.f_back

    def forward(self, has_gradients: bool) -> None:
        if self._fresh:
            self._used, self._fresh, self._had_gradients = self._fresh, [], has_gradients
            self._forwards += has_gradients

    def backward(self) -> None:
        self._backwards += 1
        for run in self._candidates():
            run.trains = True
            if run not in self._claimed:
                self._claimed.append(run)
        self._used = []
        self._fresh = [one for one in self._fresh if one.trains and not one.has_ended]

    def taken(self) -> list[Fetch]:
        """The batches of the update that has just been made."""
        runs = [one for one in self.training if one.waiting and one not in self._claimed]
        runs = [*(one for one in runs if one.has_ended and self._backwards), *self._claimed]
        fetches: list[Fetch] = []
        usual, self._usual = self._usual, None
        for run in runs:
            while usual and len(run.waiting) > max(usual[0], self._backwards) + usual[1]:
                run.waiting.popleft()
            kept = 0 if run.has_ended else self._held_back(run)
            fetches += [run.waiting.popleft() for _ in range(len(run.waiting) - kept)]
        if self._claimed:
            self.training, self.generators = self._claimed, self._callers
        self._claimed, self._forwards, self._backwards = [], 0, 0
        return fetches

    def _candidates(self) -> list[Pass]:
        # Compiled code shows no forward pass, and then the newest batch is the one.
        if self._fresh and self._fresh[-1] not in self._used:
            return self._fresh[-1:]
        if self._had_gradients:
            return self._used
        return [one for one in self._used if one.trains or (one.iterator() and not one.has_ended)]

    def _held_back(self, run: Pass) -> int:
        count = len(run.waiting)
        if self.ahead is None:
            by_accelerate = any("accelerate" in one.f_code.co_filename for one in self._callers)
            spare = count - max(self._forwards, self._backwards)
            self.ahead, self._first_count = max(spare, int(by_accelerate)), count
        elif count >= self._first_count + self.ahead:  # Each step takes that many, then.
            self.ahead = 0
        return self.ahead
