"""`glassrun diff`"""

from typing import Annotated, Any

from typer import Argument

import glassrun
from glassrun._cli.app import DataDir, Device, Imports, app
from glassrun._cli.subjects import AllowPrograms, AsJson, show, subjects_of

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
    with subjects_of([a, b], imports, data_dir, device, **how) as runs:
        found = glassrun.debug.diff(*runs)
    show(found, as_json)
