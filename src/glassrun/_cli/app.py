"""The Typer app that each command module adds itself to, and the flags that they share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

import glassrun
from glassrun._util.files import local_path

F = TypeVar("F", bound=Callable[..., Any])
_MAY_BE_URLS = ("run_dir", "data_dir", "warm_start")


class _App(typer.Typer):
    """Its commands refuse a URL wherever only a local path will do."""

    def command(self, *arguments: Any, **options: Any) -> Callable[[F], F]:
        register = super().command(*arguments, **options)

        def decorate(command: F) -> F:
            @functools.wraps(command)
            def checked(**given: Any) -> Any:
                for value in (given[name] for name in given.keys() - _MAY_BE_URLS):
                    for path in value if isinstance(value, list) else [value]:
                        if isinstance(path, Path):
                            local_path(path)
                return command(**given)

            register(checked)
            return command

        return decorate


app = _App(
    name="glassrun",
    help="From raw data to a trained, evaluated, exported PyTorch model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(glassrun.__version__)
        raise typer.Exit


@app.callback()
def _own_flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


RunDir = Annotated[
    Path, typer.Option("--run-dir", "--output-dir", "--logdir", help="The run directory.")
]
DataDir = Annotated[
    Path | None,
    typer.Option(
        "--data-dir", "--input-data-dir", help="Where the data is, if it moved since training."
    ),
]
Checkpoint = Annotated[
    str | None,
    typer.Option(
        help="latest, best, a step, an average or a folder. Default: latest, or after fit, best."
    ),
]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda, cuda:1, mps. Default: the fastest present.")
]
Imports = Annotated[
    list[str] | None,
    typer.Option(
        "--import", "--t2t-usr-dir", help="A file, folder or module with your problems and models."
    ),
]
ProblemName = Annotated[
    str | None,
    typer.Option(
        "--problem", "--problems", help="One, or several as a,b. See `glassrun list problems`."
    ),
]
WhichProblem = Annotated[
    str | None, typer.Option("--problem", "--problems", help="Which, in a run of several problems.")
]
DecodePrecision = Annotated[
    str | None,
    typer.Option("--precision", help="int8 or float32: search for text with CTranslate2."),
]
ModelName = Annotated[str | None, typer.Option("--model", help="See `glassrun list models`.")]
HParamsSet = Annotated[
    str | None, typer.Option("--hparams-set", help="See `glassrun list hparams`.")
]
Overrides = Annotated[
    list[str] | None, typer.Option("--hparams", help="Overrides, as 'a=1,b=[2,3]'.")
]
TrainingData = Annotated[
    Path | None,
    typer.Option("--data-dir", "--input-data-dir", help="The folder that datagen wrote."),
]
TrainSteps = Annotated[
    int | None, typer.Option("--train-steps", "--max-steps", help="The number of steps in all.")
]

# EX_TEMPFAIL: the run is saved, and the same command will carry it on.
REQUEUE_STATUS = 75
