"""`glassrun rewind`"""

import os
from typing import Annotated, Any

from typer import Context, Option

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
def rewind(
    context: Context,
    step: Annotated[int, Option(help="The first step to take again, counted from 1.")],
    script: Script = None,
    run_dir: OptionalRunDir = None,
    steps: Annotated[int, Option(min=1, help="How many steps to take.")] = 1,
    pdb: Annotated[bool, Option("--pdb", help="Stop in your own code as the step begins.")] = False,
    as_json: AsJson = False,
    allow_programs: AllowPrograms = False,
    data_dir: DataDir = None,
    device: Device = None,
    imports: Imports = None,
) -> None:
    """Take steps of a run again, in your own code, and say whether they were exact."""
    from glassrun.debug._retake import retake

    if os.environ.get("RANK", "0") != "0":  # The first process starts all that a replay needs.
        return
    words = script_of(context, script)
    changes = {"data_dir": data_dir, "device": device}
    how: Any = {"as_json": as_json, "allow_programs": allow_programs, "changes": changes}
    with subject_of(run_dir, words, imports, is_shown=step == 1, **how) as run:
        found = retake(run, step, steps, pdb)
    show(found, as_json)
