"""Opens a run for the commands that use one."""

from collections.abc import Iterable
from pathlib import Path

from glassrun._runs.run import Run
from glassrun._util.names import import_user_code


def open_run(run_dir: Path, imports: Iterable[str] | None, problem: str | None = None) -> Run:
    run = Run(run_dir, problem=problem)
    import_user_code(imports or ())
    return run
