"""`glassrun explain`"""

from typing import Annotated, Any

from typer import Context, Option

import glassrun
from glassrun._cli.app import DataDir, Device, Imports, app
from glassrun._cli.subjects import (
    TAKES_A_SCRIPT,
    AllowPrograms,
    AsJson,
    OptionalRunDir,
    Script,
    script_of,
    show,
    subject_of,
)


@app.command(context_settings=TAKES_A_SCRIPT)
def explain(
    context: Context,
    script: Script = None,
    run_dir: OptionalRunDir = None,
    step: Annotated[
        int | None, Option(help="The step to explain. Default: the highest spike.")
    ] = None,
    as_json: AsJson = False,
    allow_programs: AllowPrograms = False,
    data_dir: DataDir = None,
    device: Device = None,
    imports: Imports = None,
) -> None:
    """Say what caused a spike in the loss, and how to avoid it."""
    words = script_of(context, script)
    changes = {"data_dir": data_dir, "device": device}
    how: Any = {"as_json": as_json, "allow_programs": allow_programs, "changes": changes}
    with subject_of(run_dir, words, imports, **how) as run:
        found = glassrun.debug.explain(run, step)
    show(found, as_json)
