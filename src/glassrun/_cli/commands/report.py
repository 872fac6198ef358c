"""`glassrun report`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from glassrun._cli.app import DataDir, Device, Imports, app
from glassrun._cli.subjects import TAKES_A_SCRIPT, OptionalRunDir, Script, on_run, script_of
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

    def job(run: Any) -> None:
        check_output(page, store_of(run).location, *files_among(words, imports))
        write_lines([report_page(run, quick=quick)], page)
        log.info(f"Wrote {page}")

    on_run(job, run_dir, words, imports, data_dir=data_dir, device=device)
