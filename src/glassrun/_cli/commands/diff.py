"""`glassrun diff`"""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import glassrun
from glassrun._cli.app import DataDir, Device, Imports, app
from glassrun._cli.subjects import on_run
from glassrun._util.errors import GlassrunError

Side = Annotated[str, Argument(help="A run directory, or a script and its arguments in quotes.")]


@app.command()
def diff(
    a: Side, b: Side, data_dir: DataDir = None, device: Device = None, imports: Imports = None
) -> None:
    """Find the first step at which two runs differ, and what differs in it."""

    def on(side: str, job: Callable[[Any], None]) -> None:
        try:
            words = [side] if Path(side).exists() else shlex.split(side)
        except ValueError as error:
            raise GlassrunError(f"Cannot read {side!r}: {error}.") from error
        is_script = bool(words) and Path(words[0]).is_file()
        if is_script:
            on_run(job, None, words, imports, device=device)
        else:
            on_run(job, Path(side), (), imports, data_dir=data_dir, device=device)

    on(a, lambda first: on(b, lambda second: print(glassrun.debug.diff(first, second))))
