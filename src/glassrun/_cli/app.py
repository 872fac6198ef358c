"""The Typer app that each command module adds itself to, and the flags that they share."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperGroup

import glassrun
from glassrun._util.files import local_path
from glassrun._util.redaction import redacted
from glassrun._util.signals import Interrupted

F = TypeVar("F", bound=Callable[..., Any])
_MAY_BE_URLS = ("run_dir", "data_dir", "warm_start")
_EX_TEMPFAIL = 75
_BY_TASK = {
    "Start with your own script": "demo record check",
    "Find out what happened in a run": "explain rewind diff probe fork report",
    "Find out why a model is wrong": "eval why suspects compare",
    "Train or fine-tune a model": "fit datagen train tune average list",
    "Use a model": "predict serve export decode score",
    "Look at curves and records": "board scalars records",
}
_TASK_OF = {name: task for task, names in _BY_TASK.items() for name in names.split()}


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


class _Commands(TyperGroup):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        in_order = {name: self.commands[name] for name in _TASK_OF if name in self.commands}
        self.commands = {**in_order, **self.commands}
        for name, command in self.commands.items():
            vars(command)["rich_help_panel"] = _TASK_OF.get(name)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:  # Typer does not export its usage error, which quotes arguments.
            if hasattr(error, "format_message") and hasattr(error, "message"):
                error.message = redacted(error.message)
            raise


app = _App(
    cls=_Commands,
    name="glassrun",
    help="Record, check and question PyTorch training runs, or train and serve a model.",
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
        help="Which weights: latest, best, a step, an average's name or a folder. Default: latest, "
        "or the model that fit chose."
    ),
]
Device = Annotated[
    str | None, typer.Option(help="Such as cpu, cuda:1 or mps. Default: the fastest present.")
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
        "--problem", "--problems", help="A name from `glassrun list problems`, or several as a,b."
    ),
]
WhichProblem = Annotated[
    str | None,
    typer.Option(
        "--problem", "--problems", help="The problem that is meant, if the run has several."
    ),
]
DecodePrecision = Annotated[
    str | None,
    typer.Option("--precision", help="Generate text with CTranslate2, in int8 or float32."),
]
ModelName = Annotated[
    str | None, typer.Option("--model", help="A name from `glassrun list models`.")
]
HParamsSet = Annotated[
    str | None, typer.Option("--hparams-set", help="A name from `glassrun list hparams`.")
]
Overrides = Annotated[
    list[str] | None, typer.Option("--hparams", help="Set some hparams, as in 'a=1,b=[2,3]'.")
]
TrainingData = Annotated[
    Path | None,
    typer.Option("--data-dir", "--input-data-dir", help="The folder that datagen wrote."),
]
TrainSteps = Annotated[
    int | None,
    typer.Option("--train-steps", "--max-steps", help="The step at which training ends."),
]
Encoding = Annotated[str | None, typer.Option(help="The input's text encoding, such as cp1251.")]


@contextmanager
def requeue_if_interrupted() -> Iterator[None]:
    """The run is saved, and a scheduler that starts the same command again will carry it on."""
    try:
        yield
    except Interrupted:
        raise typer.Exit(_EX_TEMPFAIL) from None
