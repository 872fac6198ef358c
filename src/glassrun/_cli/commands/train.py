"""`glassrun train`"""

import os
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from glassrun._cli.app import (
    Device,
    HParamsSet,
    Imports,
    MixtureTemperature,
    ModelName,
    Overrides,
    ProblemName,
    RunDir,
    TrainingData,
    TrainSteps,
    Weights,
    app,
    requeue_if_interrupted,
)
from glassrun._util.allocator import keep_freed_memory

_stop = partial(Option, rich_help_panel="When to stop")
_watch = partial(Option, rich_help_panel="What to watch")
_keep = partial(Option, rich_help_panel="What to keep")
_PERIOD = "as steps (500) or a time (30s, 5m)."


@app.command()
def train(
    context: typer.Context,
    run_dir: RunDir,
    problem: ProblemName = None,
    model: ModelName = None,
    hparams_set: HParamsSet = None,
    hparams: Overrides = None,
    data_dir: TrainingData = None,
    weights: Weights = None,
    mixture_temperature: MixtureTemperature = None,
    imports: Imports = None,
    seed: Annotated[
        int | None, Option("--seed", "--random-seed", help="Sets the hparam seed.")
    ] = None,
    train_steps: TrainSteps = None,
    epochs: Annotated[
        float | None, _stop(help="Stop after this many passes over the data.")
    ] = None,
    seconds: Annotated[
        float | None, _stop(help="Stop after this much training time in all.")
    ] = None,
    tolerance: Annotated[
        float | None, _stop(help="Stop when the mean loss of 50 steps changes by less than this.")
    ] = None,
    patience: Annotated[
        int | None, _stop(help="Stop after this many evaluations without a new best.")
    ] = None,
    monitor: Annotated[str | None, _stop(help="The metric that picks the best checkpoint.")] = None,
    nonfinite: Annotated[
        str | None,
        _stop(help="What to do at a step that is not finite: stop (default), skip or ignore."),
    ] = None,
    log_every: Annotated[int | None, _watch(help="Log every this many steps. Default: 10.")] = None,
    eval_every: Annotated[
        str | None,
        _watch(
            "--eval-every",
            "--local-eval-frequency",
            help=f"How often to evaluate, {_PERIOD} 0 is never.",
        ),
    ] = None,
    eval_steps: Annotated[
        int | None, _watch(min=1, help="The most batches in an evaluation during training.")
    ] = None,
    eval_splits: Annotated[
        list[str] | None,
        _watch("--eval-split", help="A split to evaluate. Default: eval. Repeatable."),
    ] = None,
    histograms_every: Annotated[
        str | None, _watch(help="How often to log histograms of weights and gradients.")
    ] = None,
    profile_every: Annotated[str | None, _watch(help="How often to profile five steps.")] = None,
    probe: Annotated[
        list[str] | None, _watch(help="Log the probes or modules that match this pattern.")
    ] = None,
    probe_every: Annotated[
        str | None, _watch(help="How often to log --probe. Default: at each evaluation.")
    ] = None,
    check: Annotated[bool, _watch(help="Look for silent bugs before a fresh run.")] = True,
    tensorboard: Annotated[
        bool, _watch("--tensorboard", help="Serve TensorBoard during training.")
    ] = False,
    tracker: Annotated[
        str | None, _watch(help="Send settings and curves to mlflow or wandb too.")
    ] = None,
    save_every: Annotated[
        str | None, _keep(help=f"How often to save, {_PERIOD} Default: 5m.")
    ] = None,
    keep: Annotated[
        int | None,
        _keep(
            "--keep",
            "--keep-checkpoint-max",
            help="How many recent checkpoints to keep, besides the best. Default: 3. 0 keeps all.",
        ),
    ] = None,
    earlier_gb: Annotated[
        float | None, _keep(help="Gigabytes for older checkpoints, to rewind from. Default: 2.")
    ] = None,
    save_frozen: Annotated[
        bool | None, _keep(help="Whether checkpoints hold frozen weights.")
    ] = None,
    resume: Annotated[
        str | None,
        _keep(help="If the run exists, auto (default) resumes, never refuses, restart deletes it."),
    ] = None,
    warm_start: Annotated[
        Path | None,
        _keep("--warm-start", "--warm-start-from", help="Start from this run's weights."),
    ] = None,
    processes: Annotated[
        int, Option(min=1, help="Train in this many processes on this machine.")
    ] = 1,
    parallel: Annotated[
        str | None,
        Option(help="How processes share the model: ddp (default) copies it, fsdp shards it."),
    ] = None,
    recompute: Annotated[
        bool | None, Option(help="Save memory by running each block again in the backward pass.")
    ] = None,
    deterministic: Annotated[
        bool | None, Option(help="Use only kernels whose results repeat exactly, also on a GPU.")
    ] = None,
    cudnn_benchmark: Annotated[
        bool | None, Option(help="Let cuDNN pick the fastest convolutions. It suits fixed shapes.")
    ] = None,
    device: Device = None,
) -> None:
    """Train a model. The same command again, or --run-dir alone, resumes."""
    from glassrun._cli.tensorboard import serve
    from glassrun._experiments.assembly import HPARAMS_WITH_FLAGS, trainer_by_name
    from glassrun._experiments.options import TrainOptions
    from glassrun._runs.store import Store
    from glassrun._torch.distributed.launcher import end_with_parent, launch
    from glassrun._torch.distributed.processes import RENDEZVOUS_VARIABLE
    from glassrun._util.names import import_user_code

    if RENDEZVOUS_VARIABLE in os.environ:
        end_with_parent()
    import_user_code(imports or ())
    flags = {name: context.params[name] for name in (*HPARAMS_WITH_FLAGS, *TrainOptions.names())}
    trainer = trainer_by_name(
        run_dir,
        problem=problem,
        model=model,
        hparams_set=hparams_set,
        hparams=",".join(hparams or ()),
        data_dir=data_dir,
        **{name: value for name, value in flags.items() if value not in ((), [])},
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
