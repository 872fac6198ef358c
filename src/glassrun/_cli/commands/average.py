"""`glassrun average`"""

from typing import Annotated

from typer import Option

from glassrun._cli.app import RunDir, app
from glassrun._util.errors import GlassrunError, log, warn


@app.command()
def average(
    run_dir: RunDir,
    last: Annotated[
        int | None, Option(min=1, help="Average this many of the newest. Default: all.")
    ] = None,
    step: Annotated[list[int] | None, Option(help="A step to include. Repeatable.")] = None,
    name: Annotated[str, Option(help="The result's name, for --checkpoint.")] = "average",
) -> None:
    """Average checkpoints into one that every command accepts."""
    from glassrun._runs.average import average_checkpoints
    from glassrun._runs.run import Run

    if last and step:
        raise GlassrunError("--last and --step each say what to average. Give one of them.")
    run = Run(run_dir)
    steps = sorted(set(step)) if step else run.steps[-(last or 0) :]
    # One that is kept only as the best may be far older, and would spoil the mean.
    if last and (keep := run.config["trainer"].get("keep")) and last > keep:
        steps = steps[-keep:]
        warn(f"The run keeps only its newest {keep}. To average {last}, train with --keep {last}.")
    print(average_checkpoints(run, steps, name=name))
    log.info(f"Averaged the steps {steps}. Use it with --checkpoint {name}")
