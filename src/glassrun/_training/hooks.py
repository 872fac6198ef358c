"""Hooks: callables that are given the step after its update, by step count or by time."""

import inspect
import re
import time
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real
from typing import Any

from glassrun._core.snapshot import Stateful
from glassrun._torch.distributed.processes import Processes
from glassrun._torch.seeding import seed_globals, step_seed
from glassrun._training.settings import Period
from glassrun._training.step import Step, context_of
from glassrun._util.errors import GlassrunError
from glassrun._util.order import derive_seed
from glassrun._util.settings import checked

Hook = Callable[[Step], Any]


@dataclass(frozen=True)
class Periodic:
    period: int | timedelta
    hook: Hook
    at_first_step: bool = False


def every(period: int | timedelta, hook: Hook) -> Periodic:
    """Run `hook` every so many steps, or whenever that much time has passed, and at the end."""
    if not callable(hook):
        raise GlassrunError(f"every(period, hook) needs a callable hook, and got {hook!r}.")
    return Periodic(checked("argument", "period", period, Period), hook)


def unwrapped(hook: Hook | Periodic) -> Hook:
    return hook.hook if isinstance(hook, Periodic) else hook


def check_hooks(hooks: object) -> None:
    if not isinstance(hooks, Mapping):
        raise GlassrunError('`hooks` maps names to hooks: hooks={"eval": every(500, evaluator)}.')
    for name in hooks:
        # An evaluator writes into the folder of its name.
        if not re.fullmatch(r"\w[\w -]*", name) or name in ("assets", "checkpoints", "train"):
            raise GlassrunError(
                f"A hook cannot be named {name!r}. Use letters, digits, _ and -, and none of the "
                "run's own folders: assets, checkpoints, train."
            )


class Timer:
    """Says when a period has passed. A period of steps needs no state, so it survives a resume."""

    def __init__(self, period: int | timedelta) -> None:
        self.steps = 0 if isinstance(period, timedelta) else period
        self.seconds = period.total_seconds() if isinstance(period, timedelta) else 0.0
        self.restart()

    def due(self, number: int) -> bool:
        return number % self.steps == 0 if self.steps else time.monotonic() >= self._deadline

    def restart(self) -> None:
        self._deadline = time.monotonic() + self.seconds


class Hooks:
    """A run's hooks by name, with their timers, their state and their latest results.

    `pending` names those that have yet to see the last step. It is saved, so a hook that an error
    or a signal cut short runs first after a resume.
    """

    def __init__(
        self,
        hooks: Mapping[str, Hook | Periodic],
        processes: Processes,
        seed: int,
        on_results: Callable[[str, Mapping[str, Any], bool], None],
    ) -> None:
        periodic = {k: v if isinstance(v, Periodic) else every(1, v) for k, v in hooks.items()}
        self.hooks: dict[str, Any] = {name: one.hook for name, one in periodic.items()}
        self.pending: list[str] = []
        self.calls = 0
        self.results: dict[str, dict[str, Any]] = {}
        self._timers = {name: Timer(one.period) for name, one in periodic.items()}
        self._at_first_step = {name for name, one in periodic.items() if one.at_first_step}
        self._by_time = any(not timer.steps for timer in self._timers.values())
        # The same on every process, so that a hook that disturbs weights does so alike.
        self._seeds = {name: derive_seed("hook", seed, name) for name in hooks}
        self._processes, self._on_results = processes, on_results
        self._stateful = {k: Stateful(h) for k, h in self.hooks.items() if hasattr(h, "state_dict")}
        self._last_run: dict[str, int] = {}
        self._spanning: dict[str, Generator[Any, Any, Any]] = {}

    def note_due(self, number: int) -> None:
        for name in list(self._spanning):
            if next(self._spanning[name], True):
                del self._spanning[name]
        flags = [timer.due(number) for timer in self._timers.values()]
        agreed = self._processes.any(flags) if self._by_time else flags
        early = self._at_first_step if number == 1 else ()
        self.pending = [k for k, due in zip(self._timers, agreed, strict=True) if due or k in early]

    def run_pending(self, step: Step) -> None:
        while self.pending:
            self._run(self.pending[0], step)
            del self.pending[0]

    def run_at_end(self, step: Step) -> None:
        for name in self.hooks:
            if self._last_run.get(name) != step.number:
                self._run(name, step, is_extra=True)

    def _run(self, name: str, step: Step, is_extra: bool = False) -> None:
        context = context_of(step)
        seed_globals(step_seed(self._seeds[name], step.number), context.engine.device)
        self.calls += 1
        with context.in_hook(name):
            result = self.hooks[name](step)
        self._last_run[name] = step.number
        self._timers[name].restart()
        if isinstance(result, Mapping):
            self.results[name] = {k: _plain(v) for k, v in result.items() if _is_number(k, v)}
            self._on_results(name, self.results[name], is_extra)
        # A hook that spans several steps, as the profiler does, is a generator.
        if inspect.isgenerator(result) and name not in self._spanning and not next(result, True):
            self._spanning[name] = result

    def close(self) -> None:
        for unfinished in self._spanning.values():
            unfinished.close()

    def state_dict(self) -> dict[str, Any]:
        states = {name: part.state_dict() for name, part in self._stateful.items()}
        return {
            "states": states,
            "results": self.results,
            "owed": self.pending,
            "ran": self._last_run,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name in self._stateful.keys() & saved["states"].keys():
            self._stateful[name].load_state_dict(saved["states"][name])
        self.results, self._last_run = dict(saved["results"]), dict(saved["ran"])
        self.pending = [name for name in saved["owed"] if name in self.hooks]


def _is_number(name: object, value: object) -> bool:
    is_scalar = isinstance(value, Real) or getattr(value, "shape", None) in ((), (1,))
    return isinstance(name, str) and is_scalar


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value
