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
    HParamsSet,
    Imports,
    ModelName,
    Overrides,
    ProblemName,
    TrainingData,
    TrainSteps,
    app,
    requeue_if_interrupted,
)
from glassrun._cli.option_flags import option_flags
from glassrun._cli.problem_flags import flag_of
from glassrun._runs.sweep_files import SWEEP_FLAGS
from glassrun._util.errors import GlassrunError, log
from glassrun._util.files import read_json, url_in, write_json
from glassrun._util.redaction import redacted

_OPTIONS = ("weights", "mixture_temperature", "monitor", "eval_every", "eval_steps")
# Not the imports, which are code, the storage, which may hold a password, or a worker's device.
_STORED = (
    *("ranges", "problem", "model", "hparams_set", "hparams", "data_dir", "trials", "train_steps"),
    *("epochs", "prune", "search_seed", "study", *_OPTIONS),
)


@app.command()
@option_flags(*_OPTIONS, "device")
def tune(
    context: typer.Context,
    sweep_dir: Annotated[
        Path, Option("--sweep-dir", "--run-dir", "--output-dir", help="The folder of the trials.")
    ],
    ranges: Annotated[
        list[str] | None,
        Option("--range", help="NAME=LOW..HIGH, NAME=LOW..HIGH:log or NAME=A,B,C. Repeatable."),
    ] = None,
    problem: ProblemName = None,
    model: ModelName = None,
    hparams_set: HParamsSet = None,
    hparams: Overrides = None,
    data_dir: TrainingData = None,
    imports: Imports = None,
    trials: Annotated[int, Option(min=1, help="The number of trials in all.")] = 20,
    train_steps: TrainSteps = None,
    epochs: Annotated[float | None, Option(help="Each trial's passes over the data.")] = None,
    prune: Annotated[bool, Option(help="Whether to stop poor trials early.")] = True,
    search_seed: Annotated[
        int, Option(help="Seeds the search. The hparam seed seeds training.")
    ] = 0,
    storage: Annotated[
        str | None,
        Option(envvar="GLASSRUN_STORAGE", help="A database URL. Default: SQLite, in the folder."),
    ] = None,
    study: Annotated[
        str | None, Option(help="The sweep's name in --storage. Default: the folder's.")
    ] = None,
    **options: Any,
) -> None:
    """Search ranges of hparams. The same command again, or --sweep-dir alone, resumes."""
    place = data_dir and (url_in(data_dir) or str(data_dir.absolute()))
    flags = context.params | {"data_dir": place}
    if not ranges:
        flags |= {k: v for k, v in _stored_flags(sweep_dir).items() if _is_default(context, k)}
    _search(sweep_dir, flags, imports or [])


def _is_default(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return name in _STORED and source is not None and source.name == "DEFAULT"


def _stored_flags(sweep_dir: Path) -> dict[str, Any]:
    if not (sweep_dir / SWEEP_FLAGS).is_file():
        raise GlassrunError(f"{sweep_dir} has no {SWEEP_FLAGS} to resume from. Give each --range.")
    return dict(read_json(sweep_dir / SWEEP_FLAGS, "Delete it, and give each --range again."))


def _search(sweep_dir: Path, flags: Mapping[str, Any], imports: list[str]) -> None:
    from glassrun._experiments.assembly import resolve_hparams, trainer_by_name
    from glassrun._experiments.tune import search
    from glassrun._experiments.tune.ranges import ranges_from_flags, spelled
    from glassrun._torch.devices import pick_device
    from glassrun._util.names import import_user_code
    from glassrun._util.settings import parse_overrides
    from glassrun._util.signals import StopSignals

    def given(*names: str) -> dict[str, Any]:
        return {name: flags[name] for name in names if flags[name] is not None}

    def make_trainer(values: dict[str, Any], run_dir: Path) -> Any:
        if run_dir != sweep_dir:  # A trial starts, so the sweep has accepted these flags.
            write_json(sweep_dir / SWEEP_FLAGS, redacted({name: flags[name] for name in _STORED}))
        return trainer_by_name(run_dir, **names, hparams=fixed | values, **options)

    if (path := sweep_dir / SWEEP_FLAGS).exists() and "ranges" not in read_json(path, "Move it."):
        raise GlassrunError(f"glassrun did not write {path}, and needs that name. Move it.")
    import_user_code(imports)
    fixed = parse_overrides(",".join(flags["hparams"] or ())) | given("train_steps", "epochs")
    usual = resolve_hparams(flags["model"], flags["hparams_set"], fixed)[1]
    space = ranges_from_flags(flags["ranges"], usual)
    for name in fixed.keys() & space.keys():
        raise GlassrunError(f"The hparam {name!r} has both a value and a --range. Leave one out.")
    names = given("problem", "model", "hparams_set", "data_dir")
    options = given(*_OPTIONS, "device")
    pick_device(flags["device"])  # A device that is not there fails now, and not in every trial.
    how = given("trials", "prune", "search_seed", "storage", "study")
    with requeue_if_interrupted(), StopSignals(at_once=True):
        best = search.tune(make_trainer, space, sweep_dir=sweep_dir, **how)
    values = ",".join(f"{k}={spelled(value)}" for k, value in (fixed | best.hparams).items())
    again = {"hparams": values, "run_dir": sweep_dir / f"best-{best.number:04}"}
    print(f"The best is trial {best.number}, with {best.metric} {best.value:.5g}: {best.run_dir}")
    log.info("That result is of its --checkpoint best. This command trains it again:")
    print(_train_command(names | options | again, imports))


def _train_command(flags: Mapping[str, Any], imports: list[str]) -> str:
    pairs = [*(("import", target) for target in imports), *flags.items()]
    words = [word for name, value in pairs for word in (flag_of(name), str(value))]
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join(redacted(["glassrun", "train", *words]))
