"""`glassrun score`"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from glassrun._cli.app import Checkpoint, Device, Encoding, Imports, RunDir, WhichProblem, app
from glassrun._util.errors import GlassrunError


@app.command()
def score(
    run_dir: RunDir,
    source: Annotated[
        Path | None,
        typer.Option(
            "--input",
            "--score-file",
            help="A file of lines, or of sources and targets with a tab between. "
            "Default: standard input.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "--decode-to-file", help="The file to write. Default: standard output."
        ),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a JSON object for each line.")
    ] = False,
    batch_size: Annotated[
        int, typer.Option(min=1, help="The lines in one call of the model.")
    ] = 32,
    encoding: Encoding = None,
    checkpoint: Checkpoint = None,
    device: Device = None,
    problem: WhichProblem = None,
    imports: Imports = None,
) -> None:
    """Print each line's natural log-probability, perplexity and number of tokens."""
    from glassrun._cli.output import check_output, files_among, write_lines
    from glassrun._cli.runs import open_run
    from glassrun._cli.text import input_lines, vocabulary_of
    from glassrun._tasks import decoding
    from glassrun._tasks.decoding.model import reads_source
    from glassrun._tasks.decoding.text import Scored
    from glassrun._torch.devices import pick_device

    check_output(output, run_dir, source or "/dev/stdin", checkpoint, *files_among(imports))
    run = open_run(run_dir, imports, problem)
    model = run.load(step=checkpoint).to(pick_device(device))
    if (vocabulary := vocabulary_of(run, model)) is None:
        raise GlassrunError(
            f"{run.path} only answers questions. Use `glassrun decode` or `glassrun eval`."
        )
    lines: Any = input_lines(source, encoding)
    if reads_source(model):
        lines = (_pair(line, number, source) for number, line in enumerate(lines, 1))

    def results() -> Iterator[str]:
        whole = Scored(0.0, 0)
        for one in decoding.score(model, vocabulary, lines, batch_size=batch_size):
            whole = Scored(whole.log_prob + one.log_prob, whole.tokens + one.tokens)
            if as_json:
                yield json.dumps({**one._asdict(), "perplexity": one.perplexity})
            else:
                yield f"{one.log_prob:.4f}\t{one.perplexity:.4f}\t{one.tokens}"
        if whole.tokens:
            print(
                f"perplexity {whole.perplexity:.2f} over {whole.tokens:,} tokens", file=sys.stderr
            )

    write_lines(results(), output)


def _pair(line: str, number: int, path: Path | None) -> tuple[str, str]:
    source, _, target = line.partition("\t")
    if line.strip() and line.count("\t") != 1:
        raise GlassrunError(
            f"{path or 'Standard input'}, line {number}, has {line.count(chr(9))} tabs. This model "
            "scores pairs: a source, one tab, and a target. `paste` joins two files that way."
        )
    return source, target
