"""`glassrun check`"""

import dataclasses
import json
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from glassrun._cli.app import DataDir, Device, Imports, Overrides, app
from glassrun._cli.subjects import TAKES_A_SCRIPT, Script, script_of


@app.command(context_settings=TAKES_A_SCRIPT)
def check(
    context: typer.Context,
    script: Script = None,
    run_dir: Annotated[Path | None, Option(help="The run of a registered model.")] = None,
    hparams: Overrides = None,
    data_dir: DataDir = None,
    imports: Imports = None,
    device: Device = None,
    waive: Annotated[
        list[str] | None, Option(help="Ignore the finding of this name. Repeatable.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Look for silent bugs in a training program. Exits with 1 if it finds an error."""
    import glassrun
    from glassrun._cli.runs import open_run
    from glassrun._cli.scripts import at_trainer_of
    from glassrun._util.errors import GlassrunError

    if bool(script) == bool(run_dir):
        raise GlassrunError("Give either a script that starts a Trainer, or --run-dir.")
    if script and (hparams or data_dir or imports or device):
        raise GlassrunError("--hparams, --data-dir, --import and --device go with --run-dir.")
    job = partial(glassrun.debug.check, waive=waive or ())
    # What the program prints must not get into the JSON.
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        if run_dir:
            changes = {"hparams": ",".join(hparams or ()), "data_dir": data_dir, "device": device}
            report = job(open_run(run_dir, imports).trainer(**changes))
        else:
            path, *arguments = script_of(context, script)
            report = at_trainer_of(Path(path), arguments, job)
    print(json.dumps(dataclasses.asdict(report), indent=2) if as_json else report)
    if any(finding.level == "error" for finding in report.findings):
        raise typer.Exit(1)
