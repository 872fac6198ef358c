"""`glassrun report`"""

from pathlib import Path
from types import SimpleNamespace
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
from glassrun._util.errors import log


@app.command(context_settings=TAKES_A_SCRIPT)
def report(
    context: Context,
    script: Script = None,
    run_dir: OptionalRunDir = None,
    output: Annotated[Path | None, Option(help="The file to write. Default: report.html.")] = None,
    quick: Annotated[
        bool, Option("--quick", help="Show what was recorded, without running the model.")
    ] = False,
    as_json: AsJson = False,
    allow_programs: AllowPrograms = False,
    data_dir: DataDir = None,
    device: Device = None,
    imports: Imports = None,
) -> None:
    """Write one page about a run: its curves, spikes, findings, suspects and settings."""
    from glassrun._cli.output import check_output, files_among, write_lines
    from glassrun.debug._replay import store_of
    from glassrun.debug._report.page import report_page

    words = script_of(context, script)
    if output is None and words[-2:-1] == ["--output"] and words[-1].endswith(".html"):
        *words, _, name = words
        output = Path(name)
    page = output or Path("report.html")
    changes = {"data_dir": data_dir, "device": device}
    how: Any = {"as_json": as_json, "allow_programs": allow_programs, "changes": changes}
    with subject_of(run_dir, words, imports, **how) as run:
        check_output(page, store_of(run).location, *files_among(words, imports))
        text = report_page(run, quick=quick)
    write_lines([text], page)
    log.info(f"Wrote {page}")
    if as_json:
        show(SimpleNamespace(output=str(page)), as_json)
