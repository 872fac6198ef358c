"""`glassrun train`"""

import os
import sys
from contextlib import ExitStack
from typing import Annotated, Any

import typer
from typer import Option

from glassrun._cli.app import (
    HParamsSet,
    Imports,
    ModelName,
    Overrides,
    ProblemName,
    RunDir,
    TrainingData,
    TrainSteps,
    app,
    requeue_if_interrupted,
)
from glassrun._cli.option_flags import option_flags
from glassrun._util.allocator import keep_freed_memory


@app.command()
@option_flags(check=True)
def train(
    context: typer.Context,
    run_dir: RunDir,
    problem: ProblemName = None,
    model: ModelName = None,
    hparams_set: HParamsSet = None,
    hparams: Overrides = None,
    data_dir: TrainingData = None,
    imports: Imports = None,
    seed: Annotated[
        int | None, Option("--seed", "--random-seed", help="Sets the hparam seed.")
    ] = None,
    train_steps: TrainSteps = None,
    epochs: Annotated[
        float | None, Option(help="Stop after this many passes over the data.")
    ] = None,
    processes: Annotated[
        int, Option(min=1, help="Train in this many processes on this machine.")
    ] = 1,
    tensorboard: Annotated[
        bool, Option("--tensorboard", help="Serve TensorBoard during training.")
    ] = False,
    **options: Any,
) -> None:
    """Train a model. The same command again, or --run-dir alone, resumes."""
    from glassrun._cli.tensorboard import serve
    from glassrun._experiments.assembly import trainer_by_name
    from glassrun._runs.store import Store
    from glassrun._torch.distributed.launcher import end_with_parent, launch
    from glassrun._torch.distributed.processes import RENDEZVOUS_VARIABLE
    from glassrun._util.names import import_user_code

    if RENDEZVOUS_VARIABLE in os.environ:
        end_with_parent()
    import_user_code(imports or ())
    trainer = trainer_by_name(
        run_dir,
        problem=problem,
        model=model,
        hparams_set=hparams_set,
        hparams=",".join(hparams or ()),
        data_dir=data_dir,
        seed=seed,
        train_steps=train_steps,
        epochs=epochs,
        **options,
    )
    with ExitStack() as cleanup:
        first = os.environ.get("RANK", "0") == "0" and RENDEZVOUS_VARIABLE not in os.environ
        if tensorboard and first:
            address = cleanup.enter_context(serve(Store(run_dir, training=True).path))
            print(f"TensorBoard is at {address}", file=sys.stderr)
        if processes > 1 and "WORLD_SIZE" not in os.environ:
            raise typer.Exit(launch(context.obj, processes))
        keep_freed_memory()
        with requeue_if_interrupted():
            trainer.run()
