"""`glassrun record`"""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from glassrun._cli.app import RunDir, app
from glassrun._cli.subjects import TAKES_A_SCRIPT, script_of
from glassrun._util.errors import GlassrunError
from glassrun._util.files import url_in


@app.command(context_settings=TAKES_A_SCRIPT)
def record(
    context: Context,
    script: Annotated[
        list[str],
        Argument(metavar="SCRIPT [ITS ARGUMENTS]", help="Any PyTorch script, or -m and a module."),
    ],
    run_dir: RunDir,
    earlier_gb: Annotated[
        float, Option(min=0, help="The most disk that snapshots may take, in gigabytes.")
    ] = 2.0,
) -> None:
    """Run a training script unchanged, and record it so that its steps can be questioned."""
    from glassrun._recording.record.process import become
    from glassrun._recording.running import check_command

    check_command(words := script_of(context, script))
    if url_in(run_dir):
        raise GlassrunError("A recording needs a local folder. It can be copied to a bucket later.")
    nearest = next(one for one in (run_dir, *Path(run_dir).absolute().parents) if one.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise GlassrunError(f"{run_dir} cannot be written: {nearest} is no writable folder.")
    become(run_dir, words, earlier_gb)
