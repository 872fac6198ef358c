"""`glassrun fit`"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from glassrun._cli.app import REQUEUE_STATUS, Device, Overrides, RunDir, app
from glassrun._cli.problem_flags import TAKES_FURTHER_FLAGS, further_flags, refuse_unknown
from glassrun._util.allocator import keep_freed_memory
from glassrun._util.errors import GlassrunError

_OWN_FLAGS = (
    "--run-dir",
    "--label",
    "--pretrained",
    "--seconds",
    "--hparams",
    "--device",
    "--resume",
)


@app.command(context_settings=TAKES_FURTHER_FLAGS)
def fit(
    context: typer.Context,
    source: Annotated[str, Argument(help="A table, a folder of images, a .npz file or TFRecords.")],
    run_dir: RunDir,
    label: Annotated[
        list[str] | None, Option(help="The column to predict, or several as A,B.")
    ] = None,
    pretrained: Annotated[
        str | None,
        Option(help="A Hugging Face model or a folder, for text or images. none: from scratch."),
    ] = None,
    seconds: Annotated[
        float | None, Option(help="About the most time to take. Default: by the data's size.")
    ] = None,
    hparams: Overrides = None,
    device: Device = None,
    resume: Annotated[
        str, Option(help="auto, never, or restart, which deletes the run and starts afresh.")
    ] = "auto",
) -> None:
    """Train a model that suits your data, and say how good it is. The same command resumes.

    After SOURCE it takes the flags of the source's problem too, such as --ignore and --no-header.
    `glassrun datagen --problem table --help` explains them.
    """
    from glassrun._experiments.fit.fitting import fitted, problem_of
    from glassrun._experiments.fit.scores import summary
    from glassrun._util.names import find
    from glassrun._util.signals import Interrupted

    if source.startswith("--"):
        raise GlassrunError(f"Give the source first, and {source} after it.")
    options = further_flags(context.args, "Give one source, and test data with --test-source.")
    if options and Path(source).exists():
        refuse_unknown(options, find("problem", problem_of(source)), _OWN_FLAGS)
    keep_freed_memory()
    try:
        run = fitted(
            source,
            run_dir,
            label=label or None,
            pretrained=pretrained,
            seconds=seconds,
            hparams=",".join(hparams or ()),
            device=device,
            options={**options, "resume": resume},
        )
    except Interrupted:
        raise typer.Exit(REQUEUE_STATUS) from None
    print(summary(run, device))
