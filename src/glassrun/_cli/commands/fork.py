"""`glassrun fork`"""

import copy
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

import glassrun
from glassrun._cli.app import (
    DataDir,
    Device,
    Imports,
    Overrides,
    TrainSteps,
    app,
    requeue_if_interrupted,
)
from glassrun._cli.subjects import (
    TAKES_A_SCRIPT,
    OptionalRunDir,
    Script,
    refuse_changes,
    script_of,
    subject_of,
)
from glassrun._util.errors import GlassrunError


@app.command(context_settings=TAKES_A_SCRIPT)
def fork(
    context: Context,
    step: Annotated[int, Option(help="The last step that the fork shares with its parent.")],
    output: Annotated[str, Option(help="The new run directory.")],
    script: Script = None,
    run_dir: OptionalRunDir = None,
    skip_examples: Annotated[
        str, Option(help="Examples to leave out, by number, as in 17,905.")
    ] = "",
    skip_steps: Annotated[str, Option(help="Make no update in these steps, as in 120-125.")] = "",
    hparams: Overrides = None,
    train_steps: TrainSteps = None,
    data_dir: DataDir = None,
    device: Device = None,
    imports: Imports = None,
) -> None:
    """Train on from any step, in a new directory. The same command again resumes."""
    from glassrun._cli.own_trainer import at_trainer_of
    from glassrun._runs.recorded import is_recording
    from glassrun._runs.store import Store

    examples = _numbers("--skip-examples", skip_examples)
    steps = _numbers("--skip-steps", skip_steps)

    def job(run: Any) -> None:
        glassrun.debug.fork(run, output, step=step, skip_examples=examples, skip_steps=steps).run()

    def in_script(trainer: Any) -> None:
        trainer = copy.copy(trainer)
        trainer.run_dir, trainer.device = run_dir or trainer.run_dir, device or trainer.device
        job(trainer)

    changes = {"hparams": ",".join(hparams or ()), "train_steps": train_steps, "data_dir": data_dir}
    if run_dir and is_recording(Store(run_dir).read_config()):
        raise GlassrunError(
            f"{run_dir} is the recording of a script, and only the script itself can train on. "
            "Mend it, and record it again: it may resume from a checkpoint of its own."
        )
    with requeue_if_interrupted():
        if words := script_of(context, script):
            refuse_changes(changes)
            at_trainer_of(Path(words[0]), words[1:], in_script)
        else:
            with subject_of(run_dir, (), imports, changes=changes | {"device": device}) as run:
                job(run)


def _numbers(flag: str, text: str) -> Iterator[int]:
    ranges = []
    for part in filter(str.strip, text.split(",")):
        found = re.fullmatch(r"\s*(\d{1,18})(?:-(\d{1,18}))?\s*", part)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise GlassrunError(f"{flag} cannot take {part!r}. Write numbers as 3,17,120-125.")
        ranges.append(range(int(found[1]), int(found[2] or found[1]) + 1))
    return itertools.chain(*ranges)
