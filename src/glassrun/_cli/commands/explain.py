"""`glassrun explain`"""

from typing import Annotated

from typer import Context, Option

import glassrun
from glassrun._cli.app import DataDir, Device, Imports, app
from glassrun._cli.subjects import TAKES_A_SCRIPT, OptionalRunDir, Script, on_run, script_of


@app.command(context_settings=TAKES_A_SCRIPT)
def explain(
    context: Context,
    script: Script = None,
    run_dir: OptionalRunDir = None,
    step: Annotated[
        int | None, Option(help="The step to explain. Default: the highest spike.")
    ] = None,
    data_dir: DataDir = None,
    device: Device = None,
    imports: Imports = None,
) -> None:
    """Say what caused a spike in the loss, and how to avoid it."""
    on_run(
        lambda run: print(glassrun.debug.explain(run, step)),
        run_dir,
        script_of(context, script),
        imports,
        data_dir=data_dir,
        device=device,
    )
