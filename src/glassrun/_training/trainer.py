"""`Trainer`: its options, and the ways to run them."""

import atexit
import copy
import os
import warnings
import weakref
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist

from glassrun._checks.checking import check_program
from glassrun._core.program import Program
from glassrun._runs.checkpoints import Checkpoint
from glassrun._runs.run import Run
from glassrun._runs.store import Store
from glassrun._torch.devices import pick_device
from glassrun._torch.distributed.processes import ALONE, join_processes
from glassrun._training.forking import settings_of_fork
from glassrun._training.options import Options
from glassrun._training.replay import ReplayProgram
from glassrun._training.starting import start
from glassrun._training.step import Step
from glassrun._training.trial import TrialProgram
from glassrun._util.errors import log
from glassrun._util.signals import StopSignals

# A command sets it to take a script's Trainer at its start, as a debugger would. It is called in
# place of training, and ends the script by raising.
on_start: ContextVar[Callable[["Trainer"], None] | None] = ContextVar("on_start", default=None)
_SECONDS_TO_CHECK = 30.0
_iterations: weakref.WeakSet[Generator[Step]] = weakref.WeakSet()


@dataclass(eq=False, repr=False)
class Trainer(Options):
    """Trains `model` on `loss(model, batch)`. Running it again resumes, bit for bit.

        train = InputReader(data, batch_size=64)
        run = Trainer(net, loss, train, run_dir="runs/a", steps=500).run()

    `model` is a module, or a function that builds one. docs/training.md describes each option.
    """

    def run(self) -> Run:
        """Train to the end, from the newest checkpoint if there is one."""
        for _ in self._train(pauses=False):
            pass
        return Run(self.run_dir)

    def iterate(self) -> Generator[Step]:
        """Train, yielding each step after its hooks. Leaving the loop early saves the last one."""
        _iterations.add(steps := self._train(pauses=True))
        return steps

    def _replay_program(self, together: bool) -> Program:
        """As it was at each step of its run. `together` joins the processes, if there are any."""
        device = pick_device(self.device)
        return ReplayProgram(self, join_processes(device) if together else ALONE, device)

    def _trial_program(self) -> Program:
        """As it is now, with no run directory and no hooks."""
        return TrialProgram(self, pick_device(self.device))

    def _forked(self, target: Store, parent: Store) -> tuple[Self, dict[str, Any], list[Path]]:
        """The trainer of a fork, its changes to `run.json`, and the parent's folders to copy."""
        child = copy.copy(self)
        child.run_dir, child.resume = target.location, "auto"
        return child, {}, []

    def _settings_as_fork(
        self, parents: Mapping[str, Any], start: Checkpoint, weights: Mapping[str, Any]
    ) -> dict[str, Any]:
        return settings_of_fork(self, parents, start, weights)

    def _train(self, pauses: bool) -> Generator[Step]:
        if take_over := on_start.get():
            take_over(self)
        if self.check:
            self._check_before_training()
        with warnings.catch_warnings():  # Python forgets what it has shown, so a rerun warns too.
            device = pick_device(self.device)
        with StopSignals() as signals, ExitStack() as cleanup:
            if loop := start(self, device, signals, cleanup):
                # The last to be registered runs first, while the processes can still talk.
                atexit.unregister(_close_iterations)
                atexit.register(_close_iterations)
                yield from loop.steps(signals, pauses)

    def _check_before_training(self) -> None:
        """For a fresh run, on the first process. It only reports, and changes no result."""
        is_fresh = self.resume == "restart" or not Store(self.run_dir).checkpoints.steps()
        if not is_fresh or os.environ.get("RANK", "0") != "0":
            return
        # Alone, one process would wait for ever in a collective, or lack the memory for the model.
        if dist.is_initialized() or (self.parallel == "fsdp" and "WORLD_SIZE" in os.environ):
            log.info("The program is not checked, since it needs all its processes.")
            return
        program = self._trial_program()
        report = check_program(program, seconds=_SECONDS_TO_CHECK, read_iterators=False)
        for finding in report.findings:
            log.warning(str(finding))
        if report.passed or report.findings:
            log.info(f"Checked the program. {report.summary}")
        else:
            log.info(f"The program is not checked: {next(iter(report.not_run.values()))}.")


def _close_iterations() -> None:
    """A loop that an error or Ctrl-C left paused saves its last step before Python exits."""
    for steps in list(_iterations):
        if steps.gi_suspended:  # type: ignore[attr-defined]
            steps.close()
