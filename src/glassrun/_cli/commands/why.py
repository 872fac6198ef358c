"""`glassrun why`"""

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
def why(
    context: Context,
    example: Annotated[int, Option(min=0, help="An index in the evaluation data, from 0.")],
    script: Script = None,
    run_dir: OptionalRunDir = None,
    top: Annotated[int, Option(min=1, help="How many examples to name and to leave out.")] = 10,
    steps: Annotated[
        int | None,
        Option(min=1, help="Cover this many last steps. Default: all, up to ten minutes' worth."),
    ] = None,
    as_json: AsJson = False,
    allow_programs: AllowPrograms = False,
    data_dir: DataDir = None,
    device: Device = None,
    imports: Imports = None,
) -> None:
    """Name the training examples that taught a wrong answer, and train again without them."""
    changes = {"data_dir": data_dir, "device": device}
    how: Any = {"as_json": as_json, "allow_programs": allow_programs, "changes": changes}
    with subject_of(run_dir, script_of(context, script), imports, **how) as run:
        found = glassrun.debug.why(run, example, top=top, steps=steps)
    show(found, as_json)
