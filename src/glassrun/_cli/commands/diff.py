"""`glassrun diff`"""

import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import glassrun
from glassrun._cli.app import DataDir, Device, Imports, app
from glassrun._cli.subjects import AllowPrograms, AsJson, show, subject_of
from glassrun._util.errors import GlassrunError

Side = Annotated[
    str,
    Argument(help="A run directory, a script and its arguments, or both in that order, in quotes."),
]


@app.command()
def diff(
    a: Side,
    b: Side,
    as_json: AsJson = False,
    allow_programs: AllowPrograms = False,
    data_dir: DataDir = None,
    device: Device = None,
    imports: Imports = None,
) -> None:
    """Find the first step at which two runs differ, and what differs in it."""
    how: Any = {"as_json": as_json, "allow_programs": allow_programs}
    with ExitStack() as stack:
        runs = []
        for run_dir, words in map(_run_and_script, (a, b)):
            changes = {"device": device, "data_dir": None if words else data_dir}
            runs.append(
                stack.enter_context(subject_of(run_dir, words, imports, changes=changes, **how))
            )
        found = glassrun.debug.diff(*runs)
    show(found, as_json)


def _run_and_script(side: str) -> tuple[Path | None, list[str]]:
    try:
        words = [side] if Path(side).exists() else shlex.split(side)
    except ValueError as error:
        raise GlassrunError(f"Cannot read {side!r}: {error}.") from error
    if words and Path(words[0]).is_file():
        return None, words
    return (Path(words[0]), words[1:]) if words and Path(words[0]).is_dir() else (Path(side), [])
