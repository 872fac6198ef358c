"""Runs a user's script up to the start of its Trainer, for `fork`, which really trains."""

import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from glassrun._training.trainer import Trainer, on_start
from glassrun._util.errors import GlassrunError, in_command

T = TypeVar("T")


class _TakenOver(BaseException):
    """No Exception, so that the script's own `except` lets it through."""


def at_trainer_of(script: Path, arguments: Sequence[str], job: Callable[[Trainer], T]) -> T:
    """The job runs inside the script, where its open files and temporary folders still exist."""
    if not script.is_file():
        raise GlassrunError(f"There is no script {script}.")
    outcomes: list[T] = []
    failures: list[Exception] = []

    def take_over(trainer: Trainer) -> None:
        on_start.set(None)
        in_command.set(True)
        try:
            outcomes.append(job(trainer))
        except Exception as error:
            failures.append(error)
        raise _TakenOver

    argv, path = sys.argv, list(sys.path)
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    starting, speaking = on_start.set(take_over), in_command.set(False)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except _TakenOver:
        pass
    except SystemExit as stop:
        if stop.code and not (outcomes or failures):
            raise
    except Exception:
        # Its `finally` blocks may count on training that never happened.
        if not (outcomes or failures):
            raise
    finally:
        sys.argv, sys.path[:] = argv, path
        on_start.reset(starting)
        in_command.reset(speaking)
    if failures:
        raise failures[0]
    if not outcomes:
        raise GlassrunError(
            f"{script} ended without starting a glassrun.Trainer. It must call run() or iterate() "
            "on one. Give any arguments that it needs after its name."
        )
    return outcomes[0]
