"""Sets a program up for the checks, runs them, and puts everything back."""

import math
import os
import time
import warnings
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from glassrun._checks.lab import Lab
from glassrun._checks.registry import all_checks, described, run_checks
from glassrun._checks.report import Finding, Report
from glassrun._core.program import Program
from glassrun._core.snapshot import Snapshot
from glassrun._torch.seeding import globals_preserved
from glassrun._util.errors import log, unknown_name


def check_program(
    program: Program,
    *,
    eval_data: Iterable[Any] | None = None,
    waive: Collection[str] = (),
    seconds: float | None = None,
    read_iterators: bool = True,
    is_bare: bool = False,
    knows_optimizer: bool = True,
    processes: int | None = None,
    skipped: Mapping[str, str] | None = None,
) -> Report:
    """A program `is_bare` if it was made up from a model, a loss and batches of someone's loop.

    `processes` share each batch. `skipped` gives the reason for each check that is not to run.
    """
    waive = [waive] if isinstance(waive, str) else waive
    for name in set(waive) - all_checks().keys():
        raise unknown_name("check", name, all_checks())
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    eval_data = program.setup.held_out if eval_data is None else eval_data
    with ExitStack() as cleanup:
        _isolate(cleanup, program.device)
        original = cleanup.enter_context(Snapshot())
        original.add_reachable(program.objects() | {"eval_data": eval_data})
        if (iterators := original.iterators()) and not read_iterators:
            reason = f"`{iterators[0]}` is an iterator, which cannot be put back"
            return Report(not_run=dict.fromkeys(all_checks(), reason))
        try:
            cleanup.enter_context(program.opened(original))
            lab = Lab(
                program=program,
                original=original,
                eval_data=eval_data,
                is_bare=is_bare,
                knows_optimizer=knows_optimizer,
                processes=processes or int(os.environ.get("WORLD_SIZE", "1")),
                deadline=deadline,
            )
            lab.prepare()
        except Exception as error:
            message = f"The program cannot be set up for training: {described(error)}"
            not_run = dict.fromkeys(all_checks(), "mend failing-step first")
            del not_run["failing-step"]
            return Report([Finding("failing-step", "error", message)], not_run=not_run)
        lab.notes += [
            f"`{path}` is an iterator, so the batches that were read are gone."
            for path in iterators
            if path.startswith(("data", "eval_data")) and (is_bare or path != "data")
        ]
        return run_checks(lab, waive, skipped or {})


def _isolate(cleanup: ExitStack, device: torch.device) -> None:
    """Keep the generators as they are, keep quiet, and have every operation run in plain view."""
    cleanup.enter_context(globals_preserved(device))
    cleanup.enter_context(warnings.catch_warnings(action="ignore"))
    cleanup.callback(log.setLevel, log.level)
    log.setLevel("ERROR")
    cleanup.enter_context(torch.enable_grad())
    cleanup.enter_context(torch.compiler.set_stance("force_eager"))
    fast_path = torch.backends.mha
    cleanup.callback(fast_path.set_fastpath_enabled, fast_path.get_fastpath_enabled())
    fast_path.set_fastpath_enabled(False)
