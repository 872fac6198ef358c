"""`glassrun decode`"""

import itertools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from glassrun._cli.app import (
    Checkpoint,
    DataDir,
    DecodePrecision,
    Device,
    Encoding,
    Imports,
    RunDir,
    WhichProblem,
    app,
)
from glassrun._util.errors import GlassrunError, warn


@app.command()
def decode(
    run_dir: RunDir,
    source: Annotated[
        Path | None,
        Option("--input", "--decode-from-file", help="A file of lines. Default: standard input."),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "--decode-to-file", help="The file to write. Default: standard output."),
    ] = None,
    interactive: Annotated[
        bool,
        Option("--interactive", "--decode-interactive", help="Answer each line as it is typed."),
    ] = False,
    split: Annotated[str | None, Option(help="Decode this split of the run's data.")] = None,
    samples: Annotated[
        int | None,
        Option("--samples", "--num-samples", min=1, help="Sample this many lines with no prompt."),
    ] = None,
    beam_size: Annotated[
        int | None,
        Option(
            "--beam-size",
            "--decode-beam-size",
            help="Default: 4 for text to text, 1 for a language model.",
        ),
    ] = None,
    alpha: Annotated[
        float | None,
        Option("--alpha", "--decode-alpha", help="Length penalty. Default: 0.6."),
    ] = None,
    n_best: Annotated[
        int | None, Option(help="Give this many results a line, with tabs between.")
    ] = None,
    temperature: Annotated[
        float | None, Option(help="Sample at this temperature. 0 turns sampling off.")
    ] = None,
    top_k: Annotated[
        int | None, Option(help="Sample from this many of the likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None,
        Option(help="Sample from the likeliest tokens that add up to this probability."),
    ] = None,
    seed: Annotated[int | None, Option(help="The seed for sampling. Default: 0.")] = None,
    max_new_tokens: Annotated[
        int | None, Option(help="The most new tokens. Default: 100 more than the source.")
    ] = None,
    batch_size: Annotated[
        int | None,
        Option("--batch-size", "--decode-batch-size", help="Lines decoded together. Default: 32."),
    ] = None,
    decode_hparams: Annotated[
        list[str] | None, Option(help="These options in one flag, as in 'beam_size=4,alpha=1'.")
    ] = None,
    scores: Annotated[bool, Option("--scores", help="Follow each result with its score.")] = False,
    encoding: Encoding = None,
    checkpoint: Checkpoint = None,
    data_dir: DataDir = None,
    device: Device = None,
    problem: WhichProblem = None,
    precision: DecodePrecision = None,
    model_name: Annotated[
        str | None, Option("--model", help="Optional. It must be the run's model.")
    ] = None,
    hparams_set: Annotated[
        str | None, Option(help="Optional. It must be for the run's model.")
    ] = None,
    imports: Imports = None,
) -> None:
    """Continue, translate or answer lines of text. Each gives one line of output."""
    from glassrun._cli.output import check_output, files_among, write_lines
    from glassrun._cli.runs import open_run
    from glassrun._cli.text import input_lines, vocabulary_of
    from glassrun._data.text.sources import stored_rows
    from glassrun._serving.sources import task_of
    from glassrun._serving.writers import ChatWriter, writer_of
    from glassrun._tasks import decoding
    from glassrun._tasks.decoding.model import reads_source
    from glassrun._tasks.decoding.text import one_line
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
    options = construct("decode hparam", decoding.DecodeOptions, settings | {"scores": scores})

    check_output(output, run_dir, source or "/dev/stdin", checkpoint, *files_among(imports))
    run = open_run(run_dir, imports, problem)
    _check_names(run, model_name, hparams_set)
    model = run.load(step=checkpoint).to(pick_device(device))
    typed = () if samples or split else input_lines(source, encoding)
    lines = _prompting(typed) if interactive else typed
    if isinstance(writer := writer_of(model, task_of(run)), ChatWriter):
        if samples or split or scores:
            raise GlassrunError(
                f"{run_dir} answers each line as a user's message. Leave out --samples, --split "
                "and --scores, or use `glassrun eval`."
            )
        # Typed lines are answered one by one, and a file's all in one stream of random numbers.
        parts = ([line] for line in lines) if interactive else [lines]
        found = (writer.write([*map(writer.of_question, part)], options) for part in parts)
        write_lines((one_line(one.text) for part in found for one in part), output)
        return
    if (vocabulary := vocabulary_of(run, model)) is None:
        if settings.keys() - {"batch_size"} or split or scores:
            raise GlassrunError(
                f"{run_dir} gives each line one answer, and neither searches nor samples. Of the "
                "flags for decoding it takes --input, --interactive, --output and --batch-size."
            )
        decoder = task_of(run).decoder(model)
        write_lines(_answers(decoder, lines, options.batch_size), output)
        return
    translates = reads_source(model)
    if samples and translates:
        raise GlassrunError("--samples needs a language model. Give this one lines with --input.")
    if samples:
        lines = itertools.repeat("", samples)
    elif split:
        # A language model is given the first half of each line.
        rows = stored_rows(run.records(split, data_dir), "inputs" if translates else "targets")
        lines = (vocabulary.decode(row if translates else row[: len(row) // 2]) for row in rows)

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
    if named and find("model", named).recipe_class is not type(run.recipe()):
        raise GlassrunError(
            f"{run.path} holds the model {run.config['model']!r}, and --model or --hparams-set is "
            "for another. Leave them out, since the run knows them."
        )


def _answers(decoder: Any, lines: Iterable[str], batch_size: int) -> Iterator[str]:
    """A line that cannot be answered gets a warning and a blank, and the rest go on."""
    from glassrun._tasks.decoding.text import chunks_of

    def alone(number: int, line: str) -> list[str]:
        try:
            return list(decoder([line]))
        except GlassrunError as error:
            warn(f"Line {number} is left blank. {error}")
            return [""]

    for chunk in chunks_of(enumerate(lines, 1), batch_size):
        try:
            yield from decoder([line for _, line in chunk])
        except GlassrunError:
            for number, line in chunk:
                yield from alone(number, line)


def _prompting(lines: Iterable[str]) -> Iterator[str]:
    end = "Ctrl-Z" if sys.platform == "win32" else "Ctrl-D"
    print(f"Type a line and press Enter. {end} ends.\n> ", end="", file=sys.stderr, flush=True)
    for line in lines:
        yield line
        print("> ", end="", file=sys.stderr, flush=True)
    print(file=sys.stderr)
