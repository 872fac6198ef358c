"""`glassrun tune`"""

import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from glassrun._cli.app import (
    REQUEUE_STATUS,
    Device,
    HParamsSet,
    Imports,
    ModelName,
    Overrides,
    ProblemName,
    TrainingData,
    TrainSteps,
    app,
)
from glassrun._util.errors import GlassrunError, log


@app.command()
def tune(
    sweep_dir: Annotated[
        Path, Option("--sweep-dir", "--run-dir", "--output-dir", help="The folder of the trials.")
    ],
    ranges: Annotated[
        list[str],
        Option("--range", help="NAME=LOW..HIGH, NAME=LOW..HIGH:log or NAME=A,B,C. Repeatable."),
    ],
    problem: ProblemName = None,
    model: ModelName = None,
    hparams_set: HParamsSet = None,
    hparams: Overrides = None,
    data_dir: TrainingData = None,
    imports: Imports = None,
    trials: Annotated[int, Option(min=1, help="The number of trials in all.")] = 20,
    train_steps: TrainSteps = None,
    epochs: Annotated[float | None, Option(help="Passes over the data.")] = None,
    monitor: Annotated[str | None, Option(help="The metric that decides the best.")] = None,
    eval_every: Annotated[str | None, Option(help="Steps (500) or a time (30s, 5m).")] = None,
    eval_steps: Annotated[int | None, Option(min=1, help="Cap each evaluation's batches.")] = None,
    prune: Annotated[bool, Option(help="Whether to stop poor trials early.")] = True,
    search_seed: Annotated[int, Option(help="Training has its own, the hparam seed.")] = 0,
    storage: Annotated[
        str | None,
        Option(envvar="GLASSRUN_STORAGE", help="A database URL. Default: SQLite, in the folder."),
    ] = None,
    study: Annotated[
        str | None, Option(help="The sweep's name in --storage. Default: the folder's.")
    ] = None,
    device: Device = None,
) -> None:
    """Search ranges of hparams. The same command again resumes, or adds a worker."""
    from glassrun._experiments.assembly import recipe_trainer, resolve_hparams
    from glassrun._experiments.tune import search
    from glassrun._experiments.tune.ranges import ranges_from_flags, spelled
    from glassrun._torch.devices import pick_device
    from glassrun._util.names import import_user_code
    from glassrun._util.settings import parse_overrides
    from glassrun._util.signals import Interrupted, StopSignals

    import_user_code(imports or ())
    fixed = parse_overrides(",".join(hparams or ())) | _given(
        train_steps=train_steps, epochs=epochs
    )
    space = ranges_from_flags(ranges, resolve_hparams(model, hparams_set, fixed)[1])
    for name in fixed.keys() & space.keys():
        raise GlassrunError(f"The hparam {name!r} has both a value and a --range. Leave one out.")
    names = _given(problem=problem, model=model, hparams_set=hparams_set, data_dir=data_dir)
    options = _given(monitor=monitor, eval_every=eval_every, eval_steps=eval_steps, device=device)
    pick_device(device)  # A device that is not there fails now, and not in every trial.
    try:
        with StopSignals(at_once=True):
            best = search.tune(
                lambda values, run_dir: recipe_trainer(
                    run_dir, **names, overrides=fixed | values, options=options
                ),
                space,
                sweep_dir=sweep_dir,
                trials=trials,
                prune=prune,
                search_seed=search_seed,
                storage=storage,
                study=study,
            )
    except Interrupted:
        raise typer.Exit(REQUEUE_STATUS) from None
    values = ",".join(f"{k}={spelled(value)}" for k, value in (fixed | best.hparams).items())
    again = {"hparams": values, "run_dir": sweep_dir / f"best-{best.number:04}"}
    print(f"The best is trial {best.number}, with {best.metric} {best.value:.5g}: {best.run_dir}")
    log.info("That result is of its --checkpoint best. This command trains it again:")
    print(_train_command(names | options | again, imports or []))


def _given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _train_command(flags: Mapping[str, Any], imports: list[str]) -> str:
    pairs = [*(("import", target) for target in imports), *flags.items()]
    words = [word for name, value in pairs for word in (f"--{name.replace('_', '-')}", str(value))]
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join(["glassrun", "train", *words])
