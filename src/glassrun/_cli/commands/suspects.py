"""`glassrun suspects`"""

from collections.abc import Iterator
from pathlib import Path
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
def suspects(
    context: Context,
    script: Script = None,
    run_dir: OptionalRunDir = None,
    output: Annotated[Path | None, Option(help="A CSV file for the whole ranking.")] = None,
    as_json: AsJson = False,
    allow_programs: AllowPrograms = False,
    data_dir: DataDir = None,
    device: Device = None,
    imports: Imports = None,
) -> None:
    """Rank the training examples by how likely their label is to be wrong."""
    from glassrun._cli.output import check_output, files_among, write_lines
    from glassrun.debug._replay import store_of

    words = script_of(context, script)
    changes = {"data_dir": data_dir, "device": device}
    how: Any = {"as_json": as_json, "allow_programs": allow_programs, "changes": changes}
    with subject_of(run_dir, words, imports, **how) as run:
        check_output(output, store_of(run).location, *files_among(words, imports))
        found = glassrun.debug.suspects(run)
    show(found, as_json)
    if output:
        write_lines(_table(found), output)


def _table(found: Any) -> Iterator[str]:
    from glassrun._util.spreadsheet import csv_cell

    columns = {"example": found.examples, "score": [f"{score:.6g}" for score in found.scores]}
    if found.sources:
        columns |= {"source": found.sources}
    if found.labels:
        columns |= {"label": found.labels, "preferred": found.preferred}
    columns |= {k: one for k, one in (("place", found.places), ("id", found.ids)) if one}
    for row in (columns, *zip(*columns.values(), strict=True)):
        yield ",".join(csv_cell(str(cell)) for cell in row)
