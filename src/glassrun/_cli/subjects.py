"""The run that a debugging command is about: a directory, a script, or both."""

import json
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from glassrun._cli.problem_flags import flag_of
from glassrun._util.errors import GlassrunError

# Whatever follows a script's name is the script's own, and so is `-m`.
TAKES_A_SCRIPT = {"allow_interspersed_args": False, "ignore_unknown_options": True}
Script = Annotated[
    list[str] | None,
    Argument(metavar="[SCRIPT [ITS ARGUMENTS]]", help="The script that trained the run."),
]
OptionalRunDir = Annotated[
    Path | None,
    Option(
        "--run-dir", "--output-dir", "--logdir", help="The run directory. It overrides a script's."
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print the answer as one JSON object.")]
AllowPrograms = Annotated[
    bool,
    Option(
        "--allow-programs",
        help="Let the script start other programs, whose effects cannot be held back.",
    ),
]


def script_of(context: Context, script: Sequence[str] | None) -> list[str]:
    """The script and its own arguments, as they were before `--a_b` was respelled as `--a-b`."""
    return list(context.obj[-len(script) :]) if script else []


@contextmanager
def subject_of(
    run_dir: Path | None,
    script: Sequence[str] = (),
    imports: Sequence[str] | None = None,
    *,
    as_json: bool = False,
    changes: dict[str, Any] | None = None,
    **question: Any,
) -> Iterator[Any]:
    """A hosted script, a Trainer if there are `changes`, which are flags, or else the Run.

    What needs no replay then works even when the data or the model's code is gone.
    """
    from glassrun._cli.runs import open_run
    from glassrun._cli.scripts import HostedScript
    from glassrun._recording.question import Question

    changes = {name: value for name, value in (changes or {}).items() if value}
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        if not script:
            if run_dir is None:
                raise GlassrunError("Give --run-dir, or the script that trains the run.")
            run = open_run(run_dir, imports)
            yield run.trainer(**changes) if changes else run
            return
        device = changes.pop("device", None)
        refuse_changes(changes)
        folder = str(run_dir) if run_dir else None
        asked = Question(words=list(script), run_dir=folder, device=device, **question)
        with HostedScript(asked, is_quiet=as_json) as hosted:
            yield hosted


@contextmanager
def subjects_of(
    sides: Sequence[str], imports: Sequence[str] | None, data_dir: Any, device: Any, **how: Any
) -> Iterator[list[Any]]:
    """Each side is a run directory, a script and its arguments, or both."""
    with ExitStack() as stack:
        runs = []
        for run_dir, words in map(run_and_script, sides):
            changes = {"device": device, "data_dir": None if words else data_dir}
            runs.append(
                stack.enter_context(subject_of(run_dir, words, imports, changes=changes, **how))
            )
        yield runs


def run_and_script(side: str) -> tuple[Path | None, list[str]]:
    try:
        words = [side] if Path(side).exists() else shlex.split(side)
    except ValueError as error:
        raise GlassrunError(f"Cannot read {side!r}: {error}.") from error
    if words and Path(words[0]).is_file():
        return None, words
    return (Path(words[0]), words[1:]) if words and Path(words[0]).is_dir() else (Path(side), [])


def refuse_changes(changes: dict[str, Any]) -> None:
    for name in (name for name, value in changes.items() if value):
        raise GlassrunError(
            f"{flag_of(name)} is for a registered model. Change the script instead."
        )


def show(result: Any, as_json: bool) -> None:
    """As JSON it has its documented fields, in which what is not finite is null."""
    fields = {name: value for name, value in vars(result).items() if name[0] != "_"}
    plain = (
        json.loads(json.dumps(fields, default=vars), parse_constant=lambda _: None)
        if as_json
        else None
    )
    print(json.dumps(plain, indent=2) if as_json else result)
