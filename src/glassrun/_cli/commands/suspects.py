"""`glassrun suspects`"""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

import glassrun
from glassrun._cli.app import DataDir, Device, Imports, app
from glassrun._cli.subjects import TAKES_A_SCRIPT, OptionalRunDir, Script, on_run, script_of


@app.command(context_settings=TAKES_A_SCRIPT)
def suspects(
    context: Context,
    script: Script = None,
    run_dir: OptionalRunDir = None,
    output: Annotated[Path | None, Option(help="A CSV file for the whole ranking.")] = None,
    data_dir: DataDir = None,
    device: Device = None,
    imports: Imports = None,
) -> None:
    """Rank the training examples by how likely their label is to be wrong."""
    from glassrun._cli.output import check_output, files_among, write_lines
    from glassrun.debug._replay import store_of

    words = script_of(context, script)

    def job(run: Any) -> None:
        check_output(output, store_of(run).location, *files_among(words, imports))
        print(found := glassrun.debug.suspects(run))
        if output:
            write_lines(_table(found), output)

    on_run(job, run_dir, words, imports, data_dir=data_dir, device=device)


def _table(found: Any) -> Iterator[str]:
    from glassrun._util.spreadsheet import csv_cell

    columns = {"example": found.examples, "score": [f"{score:.6g}" for score in found.scores]}
    if found.sources:
        columns |= {"source": found.sources}
    if found.labels:
        columns |= {"label": found.labels, "preferred": found.preferred}
    for row in (columns, *zip(*columns.values(), strict=True)):
        yield ",".join(csv_cell(str(cell)) for cell in row)
