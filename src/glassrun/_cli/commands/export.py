"""`glassrun export`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from glassrun._cli.app import Checkpoint, Imports, RunDir, WhichProblem, app
from glassrun._util.files import is_stream


@app.command()
def export(
    run_dir: RunDir,
    output: Annotated[Path, Option(help="The file or folder to write.")],
    file_format: Annotated[
        str | None,
        Option(
            "--format",
            help="safetensors, pt2 or onnx write a file. table (which takes raw rows), "
            "huggingface, peft (the adapter alone) and ctranslate2 write a folder. "
            "Default: the suffix of --output.",
        ),
    ] = None,
    checkpoint: Checkpoint = None,
    length: Annotated[
        int | None, Option(min=1, help="Fix the length of sequences. Default: it stays free.")
    ] = None,
    problem: WhichProblem = None,
    imports: Imports = None,
) -> None:
    """Write a run's model for use without glassrun, and check that the two agree."""
    from glassrun._cli.output import check_output, files_among
    from glassrun._cli.runs import open_run
    from glassrun._serving.export import export as write

    options: dict[str, Any] = {"format": file_format, "step": checkpoint, "length": length}
    check_output(output, run_dir, *files_among(imports))
    difference = write(open_run(run_dir, imports, problem), output, **options)
    if is_stream(output):
        return
    files = output.iterdir() if output.is_dir() else [output]
    size = sum(file.stat().st_size for file in files) / 1e6
    print(f"Wrote {output} ({size:.3g} MB). It agrees with the model within {difference:.1g}.")
