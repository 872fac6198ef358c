"""`glassrun decode`"""

import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from glassrun._cli.app import (
    Checkpoint,
    DataDir,
    DecodePrecision,
    Device,
    Imports,
    RunDir,
    WhichProblem,
    app,
)
from glassrun._util.errors import GlassrunError


@app.command()
def decode(
    run_dir: RunDir,
    source: Annotated[
        Path | None,
        typer.Option("--input", "--decode-from-file", help="Default: standard input."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "--decode-to-file", help="Default: standard output.")
    ] = None,
    interactive: Annotated[
        bool,
        typer.Option("--interactive", "--decode-interactive", help="Answer each line at once."),
    ] = False,
    split: Annotated[str | None, typer.Option(help="Decode this split of the run's data.")] = None,
    samples: Annotated[
        int | None,
        typer.Option(
            "--samples", "--num-samples", min=1, help="Sample this many lines with no prompt."
        ),
    ] = None,
    beam_size: Annotated[
        int | None,
        typer.Option("--beam-size", "--decode-beam-size", help="Default: 4 to translate, else 1."),
    ] = None,
    alpha: Annotated[
        float | None,
        typer.Option("--alpha", "--decode-alpha", help="Length penalty. Default: 0.6."),
    ] = None,
    n_best: Annotated[int | None, typer.Option(help="Results a line, between tabs.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Sample. 0 does not.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from the k likeliest.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from this much mass.")] = None,
    seed: Annotated[int | None, typer.Option(help="For sampling. Default: 0.")] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(help="The most new tokens. Default: 100 more than the source.")
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option("--batch-size", "--decode-batch-size", help="Lines at once. Default: 32."),
    ] = None,
    decode_hparams: Annotated[
        list[str] | None, typer.Option(help="The same, as 'beam_size=4,alpha=1'.")
    ] = None,
    scores: Annotated[
        bool, typer.Option("--scores", help="Follow each result with its score.")
    ] = False,
    encoding: Annotated[str | None, typer.Option(help="The input's, such as cp1251.")] = None,
    checkpoint: Checkpoint = None,
    data_dir: DataDir = None,
    device: Device = None,
    problem: WhichProblem = None,
    precision: DecodePrecision = None,
    model_name: Annotated[str | None, typer.Option("--model", help="Must be the run's.")] = None,
    hparams_set: Annotated[str | None, typer.Option(help="Must be for the run's model.")] = None,
    imports: Imports = None,
) -> None:
    """Continue, translate or answer each line. One line out for each line in."""
    from glassrun._cli.output import check_output, write_lines
    from glassrun._cli.runs import open_run
    from glassrun._cli.text import input_lines, vocabulary_of
    from glassrun._text import decoding
    from glassrun._text.decoding.model import reads_source
    from glassrun._text.decoding.text import chunks_of
    from glassrun._text.sources import stored_rows
    from glassrun._torch.devices import pick_device
    from glassrun._util.settings import construct, parse_overrides

    ways = {"--input": source, "--interactive": interactive, "--split": split, "--samples": samples}
    if len(chosen := [flag for flag, value in ways.items() if value]) > 1:
        raise GlassrunError(f"{' and '.join(chosen)} each say what to decode. Give one of them.")
    interactive = interactive or (not chosen and sys.stdin.isatty())
    flags: dict[str, Any] = {"beam_size": beam_size, "alpha": alpha, "n_best": n_best}
    flags |= {"temperature": temperature, "precision": precision}
    flags |= {"top_k": top_k, "top_p": top_p, "seed": seed, "max_new_tokens": max_new_tokens}
    flags |= {"batch_size": 1 if interactive else batch_size}
    settings: dict[str, Any] = parse_overrides(",".join(decode_hparams or ()))
    settings |= {name: value for name, value in flags.items() if value is not None}
    if samples:
        settings.setdefault("temperature", 1.0)
    options = construct("decode hparam", decoding.DecodeOptions, settings)

    check_output(output, source, run_dir)
    run = open_run(run_dir, imports, problem)
    _check_names(run, model_name, hparams_set)
    model = run.load(step=checkpoint).to(pick_device(device))
    if respond := run.recipe()._task.responder(model):
        if settings.keys() - {"batch_size"} or split or scores:
            raise GlassrunError(
                f"{run_dir} gives each line one answer, and neither searches nor samples. Of the "
                "flags for decoding it takes --input, --interactive, --output and --batch-size."
            )
        typed = input_lines(source, encoding)
        if interactive:
            write_lines(_patiently(respond, _prompting(typed)), output)
        else:
            chunks = chunks_of(typed, options.batch_size)
            write_lines(itertools.chain.from_iterable(map(respond, chunks)), output)
        return
    vocabulary = vocabulary_of(run, model)
    translates = reads_source(model)
    if samples and translates:
        raise GlassrunError("--samples needs a language model. Give this one lines with --input.")
    lines: Iterator[str]
    if samples:
        lines = itertools.repeat("", samples)
    elif split:
        # A language model is given the first half of each line.
        rows = stored_rows(run.records(split, data_dir), "inputs" if translates else "targets")
        lines = (vocabulary.decode(row if translates else row[: len(row) // 2]) for row in rows)
    else:
        lines = (
            _prompting(input_lines(None, encoding))
            if interactive
            else input_lines(source, encoding)
        )

    def as_line(results: list[Any]) -> str:
        if options.n_best == 1 and not scores:
            return str(results[0].text)
        columns = [(one.text.replace("\t", " "), f"{one.score:.4f}") for one in results]
        return "\t".join(cell for pair in columns for cell in pair[: 1 + scores])

    write_lines(map(as_line, decoding.decode(model, vocabulary, lines, options=options)), output)


def _check_names(run: Any, model: str | None, hparams_set: str | None) -> None:
    """A command line of tensor2tensor's repeats what the run knows."""
    from glassrun._experiments.assembly import resolve_hparams
    from glassrun._util.names import find

    named = (model or hparams_set) and resolve_hparams(model, hparams_set, {})[0]
    if named and find("model", named) is not type(run.recipe()):
        raise GlassrunError(
            f"{run.path} holds the model {run.config['model']!r}, and --model or --hparams-set is "
            "for another. Leave them out, since the run knows them."
        )


def _patiently(respond: Callable[[list[str]], list[str]], lines: Iterator[str]) -> Iterator[str]:
    """A slip in typing does not end the conversation."""
    for line in lines:
        try:
            yield from respond([line])
        except GlassrunError as error:
            print(error, file=sys.stderr)
            yield ""


def _prompting(lines: Iterator[str]) -> Iterator[str]:
    end = "Ctrl-Z" if sys.platform == "win32" else "Ctrl-D"
    print(f"Type a line and press Enter. {end} ends.\n> ", end="", file=sys.stderr, flush=True)
    for line in lines:
        yield line
        print("> ", end="", file=sys.stderr, flush=True)
    print(file=sys.stderr)
