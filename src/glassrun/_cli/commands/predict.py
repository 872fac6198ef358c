"""`glassrun predict`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from glassrun._base.errors import GlassrunError, unknown_name
from glassrun._cli.app import Checkpoint, Device, Imports, RunDir, app


@app.command()
def predict(
    run_dir: RunDir,
    source: Annotated[
        str, Option("--input", help="A table, an image or a folder of them, arrays, or TFRecords.")
    ],
    output: Annotated[Path | None, Option(help="Default: standard output.")] = None,
    file_format: Annotated[
        str | None, Option("--format", help="csv or jsonl. Default: by the suffix, or csv.")
    ] = None,
    top: Annotated[int, Option(min=1, help="How many of the likeliest classes to write.")] = 1,
    keep_column: Annotated[
        list[str] | None, Option(help="Copy this column, such as an id. Repeatable.")
    ] = None,
    decimal: Annotated[
        str | None, Option(help="The decimal mark, where a table does not show it.")
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="Examples in one call of the model.")] = 256,
    checkpoint: Checkpoint = "latest",
    device: Device = None,
    imports: Imports = None,
) -> None:
    """Run a model on new input, and write one line of results for each example, in order."""
    from glassrun._cli.runs import open_run
    from glassrun._cli.text import write_lines
    from glassrun._pipeline.predict import results, writing

    writers = {"csv": writing.as_csv, "jsonl": writing.as_json_lines}
    is_json = output is not None and output.suffix.lower() in (".jsonl", ".ndjson", ".json")
    name = file_format or ("jsonl" if is_json else "csv")
    if name not in writers:
        raise unknown_name("--format", name, writers)
    if output and output.exists() and Path(source).exists() and output.samefile(source):
        raise GlassrunError(f"--output would replace the input, {source}. Choose another file.")
    options: dict[str, Any] = {"top": top, "keep_columns": keep_column or (), "decimal": decimal}
    run = open_run(run_dir, imports)
    batches = results.predict(
        run, source, step=checkpoint, batch_size=batch_size, device=device, **options
    )
    write_lines(writers[name](batches), output)
