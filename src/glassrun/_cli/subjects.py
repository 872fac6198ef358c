"""The run that a debugging command is about: a directory, a script, or both."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Context, Option

from glassrun._cli.problem_flags import flag_of
from glassrun._util.errors import GlassrunError

T = TypeVar("T")
# Whatever follows a script's name is the script's own.
TAKES_A_SCRIPT = {"allow_interspersed_args": False, "ignore_unknown_options": True}
Script = Annotated[
    list[str] | None,
    Argument(metavar="[SCRIPT [ITS ARGUMENTS]]", help="A script that starts the run's Trainer."),
]
OptionalRunDir = Annotated[
    Path | None,
    Option(
        "--run-dir", "--output-dir", "--logdir", help="The run directory. It overrides a script's."
    ),
]


def script_of(context: Context, script: Sequence[str] | None) -> list[str]:
    """The script and its own arguments, as they were before `--a_b` was respelled as `--a-b`."""
    return list(context.obj[-len(script) :]) if script else []


def on_run(
    job: Callable[[Any], T],
    run_dir: Path | None,
    script: Sequence[str] = (),
    imports: Sequence[str] | None = None,
    **changes: Any,
) -> T:
    """`job` gets a Trainer if there is a script or `changes`, which are flags, or else the Run.

    What needs no replay then works even when the data or the model's code is gone.
    """
    from glassrun._cli.runs import open_run
    from glassrun._cli.scripts import at_trainer_of

    changes = {name: value for name, value in changes.items() if value}
    if not script:
        if run_dir is None:
            raise GlassrunError("Give --run-dir, or the script that trains the run.")
        run = open_run(run_dir, imports)
        return job(run.trainer(**changes) if changes else run)
    device = changes.pop("device", None)
    for name in changes:
        flag = flag_of(name)
        raise GlassrunError(f"{flag} is for a registered model. Change the script instead.")

    def with_trainer(trainer: Any) -> T:
        trainer = copy.copy(trainer)
        trainer.run_dir, trainer.device = run_dir or trainer.run_dir, device or trainer.device
        return job(trainer)

    return at_trainer_of(Path(script[0]), script[1:], with_trainer)
