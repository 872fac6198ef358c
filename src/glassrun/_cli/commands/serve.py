"""`glassrun serve`"""

from typing import Annotated

from typer import Option

from glassrun._cli.app import (
    Checkpoint,
    DecodePrecision,
    Device,
    Imports,
    RunDir,
    WhichProblem,
    app,
)
from glassrun._util.allocator import keep_freed_memory


@app.command()
def serve(
    run_dir: RunDir,
    port: Annotated[int, Option(min=0, max=65535, help="The port. 0 takes any free one.")] = 8000,
    host: Annotated[
        str, Option(help="The address. 0.0.0.0 lets other machines in, with no login.")
    ] = "127.0.0.1",
    top: Annotated[int, Option(min=1, help="How many of the likeliest classes to give.")] = 1,
    batch_size: Annotated[
        int, Option(min=1, help="The most inputs in one call of the model.")
    ] = 64,
    checkpoint: Checkpoint = None,
    device: Device = None,
    problem: WhichProblem = None,
    precision: DecodePrecision = None,
    imports: Imports = None,
) -> None:
    """Serve a run's model over HTTP. POST /predict takes rows, sentences or a picture."""
    from glassrun._cli.runs import open_run
    from glassrun._serving.serve import serve as answer

    keep_freed_memory()
    run = open_run(run_dir, imports, problem)
    answer(
        run,
        host=host,
        port=port,
        step=checkpoint,
        top=top,
        batch_size=batch_size,
        device=device,
        precision=precision,
    )
