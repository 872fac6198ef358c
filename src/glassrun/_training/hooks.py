"""Hooks: callables that are given the step after its update, by step count or by time."""

import inspect
import re
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

from pydantic import PositiveInt
from torch import nn

from glassrun._distributed.processes import Processes
from glassrun._evaluation.losses import Loss
from glassrun._evaluation.metrics import Metric, computed
from glassrun._runs.directory import RunDirectory
from glassrun._util.errors import GlassrunError
from glassrun._util.settings import checked
from glassrun.summary import SummaryWriter

Period = PositiveInt | timedelta


class Host(Protocol):
    """The training session, as far as a step shows it."""

    model: nn.Module
    loss: Loss
    directory: RunDirectory
    processes: Processes

    def writer(self, folder: str) -> SummaryWriter: ...
    def autocast(self) -> AbstractContextManager[Any]: ...
    def averaged(self) -> AbstractContextManager[None]: ...


class Step:
    """A finished step. `number` counts from 1, and `batch` is this process's part."""

    __slots__ = ("_hook", "_host", "_metrics", "_stopped", "batch", "number")

    def __init__(self, host: Host, number: int, batch: Any, metrics: Mapping[str, Metric]) -> None:
        self.number, self.batch = number, batch
        self._host, self._metrics = host, metrics
        self._hook = ""
        self._stopped = False

    @property
    def model(self) -> nn.Module:
        return self._host.model

    @property
    def metrics(self) -> dict[str, float]:
        """The global batch's loss and other means. Reading them waits for the device."""
        return computed(self._metrics)

    @property
    def writer(self) -> SummaryWriter:
        """The writer of `train/`. On every process but the first it writes nothing."""
        return self._host.writer("train")

    @property
    def run_dir(self) -> Path:
        return self._host.directory.path

    @property
    def loss_function(self) -> Loss:
        return self._host.loss

    def autocast(self) -> AbstractContextManager[Any]:
        """The precision that training runs the loss in."""
        return self._host.autocast()

    def stop(self) -> None:
        """End training after this step, on every process."""
        self._stopped = True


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
    """A run's hooks by name, with their timers and their saved state."""

    def __init__(self, hooks: Mapping[str, Hook | Periodic], processes: Processes) -> None:
        periodic = {k: v if isinstance(v, Periodic) else every(1, v) for k, v in hooks.items()}
        self.hooks: dict[str, Any] = {name: one.hook for name, one in periodic.items()}
        self._timers = {name: Timer(one.period) for name, one in periodic.items()}
        self._at_first_step = {name for name, one in periodic.items() if one.at_first_step}
        self._by_time = any(not timer.steps for timer in self._timers.values())
        self._processes = processes
        self._last_run: dict[str, int] = {}
        self._spanning: dict[str, Generator[Any, Any, Any]] = {}

    def due(self, number: int, *, last: bool = False) -> list[str]:
        """The hooks to run now. At the `last` step, those that have not yet seen it."""
        if last:
            return [name for name in self.hooks if self._last_run.get(name) != number]
        for name in list(self._spanning):
            if next(self._spanning[name], True):
                del self._spanning[name]
        flags = [timer.due(number) for timer in self._timers.values()]
        agreed = self._processes.any(flags) if self._by_time else flags
        early = self._at_first_step if number == 1 else ()
        return [
            name for name, due in zip(self._timers, agreed, strict=True) if due or name in early
        ]

    def run(self, name: str, step: Step) -> Any:
        step._hook = name
        result = self.hooks[name](step)
        self._last_run[name] = step.number
        self._timers[name].restart()
        # A hook that spans several steps, as the profiler does, is a generator.
        if inspect.isgenerator(result) and name not in self._spanning and not next(result, True):
            self._spanning[name] = result
        return result

    def close(self) -> None:
        for unfinished in self._spanning.values():
            unfinished.close()

    def state_dict(self) -> dict[str, Any]:
        return {
            k: hook.state_dict() for k, hook in self.hooks.items() if hasattr(hook, "state_dict")
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in self.hooks.keys() & state.keys():
            self.hooks[name].load_state_dict(state[name])
