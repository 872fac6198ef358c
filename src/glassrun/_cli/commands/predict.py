"""`glassrun predict`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from glassrun._cli.app import Checkpoint, Device, Encoding, Imports, RunDir, WhichProblem, app
from glassrun._cli.search_flags import WRITING, Alpha, BeamSize, MaxNewTokens, given
from glassrun._cli.table_flags import DateOrder, Decimal, NoHeader, Sheet
from glassrun._util.errors import GlassrunError, unknown_name


@app.command()
def predict(
    run_dir: RunDir,
    source: Annotated[
        str,
        Option(
            "--input", help="A table, images, arrays or TFRecords, or a file of prompts or chats."
        ),
    ],
    output: Annotated[
        Path | None, Option(help="The file to write. Default: standard output.")
    ] = None,
    file_format: Annotated[
        str | None, Option("--format", help="csv or jsonl. Default: by the suffix, or csv.")
    ] = None,
    top: Annotated[int, Option(min=1, help="How many of the likeliest classes to write.")] = 1,
    keep_column: Annotated[
        list[str] | None,
        Option(help="Copy this column, such as an id, to the results. Repeatable."),
    ] = None,
    reasons: Annotated[
        bool, Option("--reasons", help="Add the three columns that move each answer most.")
    ] = False,
    decimal: Decimal = None,
    date_order: DateOrder = None,
    encoding: Encoding = None,
    no_header: NoHeader = False,
    sheet: Sheet = None,
    batch_size: Annotated[
        int | None,
        Option(min=1, help="Examples in one call of the model. Default: 256, or 32 prompts."),
    ] = None,
    prompt: Annotated[
        str | None,
        Option(help="The column of prompts. Default: as in training.", rich_help_panel=WRITING),
    ] = None,
    beam_size: BeamSize = None,
    alpha: Alpha = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Annotated[
        float | None, Option(help="Sample at this temperature.", rich_help_panel=WRITING)
    ] = None,
    top_p: Annotated[
        float | None,
        Option(
            help="Sample from the likeliest tokens that add up to this.", rich_help_panel=WRITING
        ),
    ] = None,
    seed: Annotated[
        int | None, Option(help="For sampling. Default: 0.", rich_help_panel=WRITING)
    ] = None,
    checkpoint: Checkpoint = None,
    device: Device = None,
    problem: WhichProblem = None,
    imports: Imports = None,
) -> None:
    """Run a model on new input, and write one line of results for each example, in order."""
    from glassrun._cli.output import check_output, files_among, write_lines
    from glassrun._cli.runs import open_run
    from glassrun._data.images.folder import ImageFolder
    from glassrun._data.images.pictures import is_picture
    from glassrun._serving.predict import results, writing
    from glassrun._serving.sources import task_of
    from glassrun._tasks.decoding import DecodeOptions
    from glassrun._tasks.text import TextTask

    writers = {"csv": writing.as_csv, "jsonl": writing.as_json_lines}
    suffix = Path(str(output).lower().removesuffix(".gz")).suffix
    name = file_format or ("jsonl" if suffix in (".jsonl", ".ndjson", ".json") else "csv")
    if name not in writers:
        raise unknown_name("--format", name, writers)
    # Of a folder of pictures only those are read, so the results may lie beside them.
    is_other = output and output.exists() and not is_picture(output.resolve())
    is_beside = is_other and Path(source).is_dir() and ImageFolder(Path(source)).files
    check_output(output, run_dir, None if is_beside else source, checkpoint, *files_among(imports))
    if suffix in (".tsv", ".parquet", ".xlsx", ".npz", ".npy") and not file_format:
        raise GlassrunError(f"predict writes CSV or JSON lines. End {output} in .csv or .jsonl.")
    options: dict[str, Any] = {"top": top, "keep_columns": keep_column or (), "decimal": decimal}
    options |= {"encoding": encoding, "no_header": no_header, "sheet": sheet}
    options |= {"date_order": date_order, "reasons": reasons}
    search = given(beam_size=beam_size, alpha=alpha, max_new_tokens=max_new_tokens)
    search |= given(temperature=temperature, top_p=top_p, seed=seed)
    run = open_run(run_dir, imports, problem)
    options |= given(batch_size=batch_size, prompt=prompt)
    if search or isinstance(task_of(run), TextTask):
        options["options"] = DecodeOptions(**search, **given(batch_size=batch_size))
    batches = results.predict(run, source, step=checkpoint, device=device, **options)
    write_lines(writers[name](batches), output)
