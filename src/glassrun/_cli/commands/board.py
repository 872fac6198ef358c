"""`glassrun board`"""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from glassrun._cli.app import app


@app.command()
def board(
    folder: Annotated[
        Path | None,
        typer.Argument(metavar="LOGDIR", help="A run, or a folder of runs. Default: runs."),
    ] = None,
    logdir: Annotated[
        Path, typer.Option("--logdir", "--run-dir", "--output-dir", hidden=True, help="As LOGDIR.")
    ] = Path("runs"),
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Default: the first free one from 6006.")
    ] = None,
) -> None:
    """Open runs in TensorBoard, on this machine only."""
    from glassrun._cli.tensorboard import serve
    from glassrun._util.errors import GlassrunError

    folder = folder or logdir
    if not folder.is_dir():
        raise GlassrunError(f"{folder} is not a folder. Give a run, or a folder of runs.")
    with serve(folder, port) as url:
        print(url, flush=True)
        if (folder / "run.json").exists():
            print(
                "For metrics in the HParams table, open the folder above this run.", file=sys.stderr
            )
        print("Press Ctrl-C to stop.", file=sys.stderr)
        try:
            while True:
                time.sleep(3600)
        except KeyboardInterrupt:
            pass
