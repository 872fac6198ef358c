"""`glassrun fit`"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from glassrun._cli.app import Device, Overrides, RunDir, app, requeue_if_interrupted
from glassrun._cli.problem_flags import TAKES_FURTHER_FLAGS, further_flags, refuse_unknown
from glassrun._util.allocator import keep_freed_memory
from glassrun._util.errors import GlassrunError


@app.command(context_settings=TAKES_FURTHER_FLAGS)
def fit(
    context: typer.Context,
    source: Annotated[
        str, Argument(help="A table, chats, a folder of images, a .npz file or TFRecords.")
    ],
    run_dir: RunDir,
    label: Annotated[
        list[str] | None, Option(help="The column to predict, or several as A,B.")
    ] = None,
    prompt: Annotated[
        str | None, Option(help="To tune a language model on pairs: the column of prompts.")
    ] = None,
    answer: Annotated[str | None, Option(help="The column of their answers.")] = None,
    pretrained: Annotated[
        str | None,
        Option(help="For text or images: a Hugging Face model, its folder, or the word none."),
    ] = None,
    seconds: Annotated[
        float | None, Option(help="A rough limit on the time. Default: it suits the data's size.")
    ] = None,
    threshold: Annotated[
        str | None,
        Option(help="From which probability to say yes: 0.3, f1, recall=0.8 or precision=0.9."),
    ] = None,
    warm_start: Annotated[
        str | None, Option(help="An earlier run, whose reading and weights to go on from.")
    ] = None,
    hparams: Overrides = None,
    device: Device = None,
    resume: Annotated[
        str, Option(help="If the run exists, auto resumes, never refuses, and restart deletes it.")
    ] = "auto",
    recompute: Annotated[
        bool | None, Option(help="Save memory by running each block again in the backward pass.")
    ] = None,
) -> None:
    """Train a model that suits your data, and say how good it is. The same command resumes.

    After SOURCE it takes the flags of the source's problem too, such as --eval-source, --ignore
    and --max-length. `glassrun datagen --problem table --help` explains a table's, and `--problem
    chats` those of chats and pairs.
    """
    from glassrun._experiments.fit.fitting import Request
    from glassrun._experiments.fit.source import problem_of
    from glassrun._util.names import find

    if source.startswith("--"):
        raise GlassrunError(f"Give the source first, and {source} after it.")
    options = further_flags(context.args, "Give one source, and test data with --test-source.")
    pair = {name: one for name, one in (("prompt", prompt), ("answer", answer)) if one is not None}
    if options and Path(source).exists():
        told = {**options, **pair, **({"label": label} if label else {})}
        refuse_unknown(options, find("problem", problem_of(source, told)), context)
    keep_freed_memory()
    request = Request(
        run_dir=run_dir,
        label=label or None,
        pretrained=pretrained,
        seconds=seconds,
        threshold=threshold,
        warm_start=warm_start,
        hparams=",".join(hparams or ()),
        device=device,
        resume=resume,
        recompute=recompute,
    )
    with requeue_if_interrupted():
        print(request.carry_out(source, {**options, **pair}))
