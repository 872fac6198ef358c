"""`glassrun check`"""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from glassrun._cli.app import DataDir, Device, Imports, Overrides, app
from glassrun._cli.subjects import (
    TAKES_A_SCRIPT,
    AllowPrograms,
    AsJson,
    Script,
    script_of,
    show,
    subject_of,
)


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
    as_json: AsJson = False,
    allow_programs: AllowPrograms = False,
) -> None:
    """Look for silent bugs in a training program. Exits with 1 if it finds an error."""
    from glassrun._core.program import ask
    from glassrun._util.errors import GlassrunError

    if bool(script) == bool(run_dir):
        raise GlassrunError(
            "Give either a training script, or the --run-dir of a registered model."
        )
    if script and (hparams or data_dir or imports or device):
        raise GlassrunError("--hparams, --data-dir, --import and --device go with --run-dir.")
    changes = {"hparams": ",".join(hparams or ()), "data_dir": data_dir, "device": device}
    how: Any = {"as_json": as_json, "allow_programs": allow_programs, "changes": changes}
    with subject_of(run_dir, script_of(context, script), imports, is_check=True, **how) as run:
        report = ask(run, _check, waive or ())
    if os.environ.get("RANK", "0") != "0":  # Under torchrun, the first process answers for all.
        return
    show(report, as_json)
    if any(finding.level == "error" for finding in report.findings):
        raise typer.Exit(1)


def _check(subject: Any, waive: list[str]) -> Any:
    import glassrun
    from glassrun._recording.checking import CheckedScript

    if isinstance(subject, CheckedScript):
        return subject.check(waive)
    return glassrun.debug.check(subject, waive=waive)
