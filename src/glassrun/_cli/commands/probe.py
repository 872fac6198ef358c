"""`glassrun probe`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from glassrun._cli.app import Checkpoint, DataDir, Device, Imports, RunDir, app
from glassrun._util.errors import GlassrunError, log


@app.command()
def probe(
    run_dir: RunDir,
    patterns: Annotated[
        list[str] | None, Argument(help="Globs over probes and module paths. None: list them.")
    ] = None,
    output: Annotated[Path | None, Option(help="A folder for .npz files and pictures.")] = None,
    time: Annotated[int | None, Option(help="Keep only this run of each line, from 0.")] = None,
    split: Annotated[str, Option(help="The split to take the batch from.")] = "eval",
    example: Annotated[int, Option(min=0, help="The batch's first example.")] = 0,
    batch_size: Annotated[int, Option(min=1, help="At most the run's own.")] = 1,
    checkpoint: Checkpoint = None,
    data_dir: DataDir = None,
    device: Device = None,
    imports: Imports = None,
) -> None:
    """Run a checkpoint on a batch, and show the tensors inside it."""
    from glassrun._cli.runs import open_run
    from glassrun._probes import probing
    from glassrun._torch.devices import pick_device

    if not patterns and (output or time is not None):
        raise GlassrunError("--output and --time need a pattern. '*' matches everything.")
    run = open_run(run_dir, imports)
    recipe = run.recipe()
    reader = recipe.reader(run.records(split, data_dir), False)
    batch = probing.take_examples(reader, example, batch_size)
    model = run.load(step=checkpoint).to(pick_device(device))
    if not patterns:
        print("\n".join(probing.list_probes(model, recipe.loss, batch)))
        return
    found = probing.run_probes(model, recipe.loss, batch, *patterns, time=time)
    if output:
        probing.save_probes(found, output)
        log.info(f"Saved the arrays and pictures in {output}")
    print("\n\n".join(probing.describe(name, values) for name, values in found.items()))
