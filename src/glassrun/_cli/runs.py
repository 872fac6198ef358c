"""Opens a run for the commands that use one."""

from collections.abc import Iterable
from pathlib import Path

from glassrun._pipeline.registered.registry import import_user_code
from glassrun._pipeline.run import Run


def open_run(run_dir: Path, imports: Iterable[str] | None) -> Run:
    run = Run(run_dir)
    import_user_code(imports or ())
    return run
