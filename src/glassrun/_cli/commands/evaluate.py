"""`glassrun eval`"""

import json
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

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
from glassrun._cli.search_flags import Alpha, BeamSize, MaxNewTokens, given
from glassrun._cli.subjects import AllowPrograms, Script, script_of, subject_of
from glassrun._cli.table_flags import DateOrder, Decimal, NoHeader, Sheet


@app.command("eval", context_settings={"allow_interspersed_args": False})
def evaluate(
    context: Context,
    run_dir: RunDir,
    script: Script = None,
    watch: Annotated[bool, Option("--watch", help="Score each checkpoint as it appears.")] = False,
    split: Annotated[str, Option(help="The split to score.")] = "eval",
    source: Annotated[
        Path | None,
        Option("--input", help="A labelled file or folder to score, in place of a split."),
    ] = None,
    checkpoint: Checkpoint = None,
    as_json: Annotated[bool, Option("--json", help="Print each result as a JSON object.")] = False,
    with_slices: Annotated[
        bool, Option("--slices", help="Add the weak slices to that object.")
    ] = False,
    batch_size: Annotated[int | None, Option(min=1, help="Default: the run's own.")] = None,
    data_dir: DataDir = None,
    device: Device = None,
    problem: WhichProblem = None,
    precision: DecodePrecision = None,
    beam_size: BeamSize = None,
    alpha: Alpha = None,
    max_new_tokens: MaxNewTokens = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
    encoding: Encoding = None,
    no_header: NoHeader = False,
    sheet: Sheet = None,
    allow_programs: AllowPrograms = False,
    imports: Imports = None,
) -> None:
    """Score a run on every example of a split or of a file, and show where it is worst."""
    from glassrun._cli.runs import open_run
    from glassrun._core.program import Setup
    from glassrun._data.labelled import LabelledKind
    from glassrun._data.tables.cells import Dialect
    from glassrun._experiments.problems import evaluator_of
    from glassrun._experiments.recipe import recipe_task
    from glassrun._experiments.watching import results_folder
    from glassrun._runs.checkpoints import STATE
    from glassrun._runs.run import ALL_ROWS, find_checkpoint, validated_checkpoint
    from glassrun._runs.store import Store, strict_json
    from glassrun._serving import answer_scores, labelled_input
    from glassrun._serving.writers import ChatWriter
    from glassrun._tasks.chats import ChatTask
    from glassrun._tasks.decoding import DecodeOptions
    from glassrun._tasks.text import search_in
    from glassrun._torch.devices import pick_device
    from glassrun._training.evaluation.evaluator import describe, wait_for_checkpoint
    from glassrun._util.errors import GlassrunError
    from glassrun._util.files import read_json
    from glassrun._util.settings import construct
    from glassrun._util.terminal import printable
    from glassrun.debug._answers import ERRORS
    from glassrun.debug._errors.scoring import Listening, results_of, scored
    from glassrun.debug._errors.slices import slice_lines, weak_slices

    def show(results: Mapping[str, Any], answers: Any = None, setup: Any = None) -> None:
        slices = weak_slices(answers, setup) if answers and answers.form in ERRORS else None
        if as_json:
            listed = {"slices": [*map(vars, slices or ())]} if with_slices else {}
            print(json.dumps(strict_json(results) | listed), flush=True)
            return
        print(describe(str(source or split), results["step"], results), flush=True)
        for line in () if slices is None else slice_lines(slices, answers):
            print(printable(line))

    if words := script_of(context, script):
        if watch or source or checkpoint or problem or precision or split != "eval":
            raise GlassrunError(
                "A script is scored on its own held-out data, with its last weights."
            )
        changes = {"data_dir": data_dir, "device": device, "batch_size": batch_size}
        how: Any = {"as_json": as_json, "allow_programs": allow_programs, "changes": changes}
        with subject_of(run_dir, words, imports, **how) as hosted:
            step, answers, setup = scored(hosted)
        show({"step": step, **results_of(answers)}, answers, setup)
        return
    store, name, chosen = Store(run_dir), results_folder(split), pick_device(device)
    if watch and problem:
        raise GlassrunError("--watch scores each of the run's problems. Leave out --problem.")
    if watch and precision:
        raise GlassrunError("--watch stores the model's own results. Leave out --precision.")
    search = given(beam_size=beam_size, alpha=alpha, max_new_tokens=max_new_tokens)
    options = DecodeOptions(**search, **given(batch_size=batch_size))
    if source and (watch or data_dir or split != "eval"):
        raise GlassrunError(
            "--input says what to score. Leave out --watch, --split and --data-dir."
        )
    if watch:
        wait_for_checkpoint(store)
    run = open_run(run_dir, imports, problem)
    if batch_size:
        run.config["hparams"]["eval_batch_size"] = batch_size
    recipe = run.recipe()
    task = recipe_task(recipe)
    if precision:
        search_in(task, precision, evaluating=True)
    if search and (watch or not isinstance(task, ChatTask)):
        raise GlassrunError(
            "--beam-size, --alpha and --max-new-tokens are for a run on chats or pairs, "
            "without --watch."
        )
    if watch:
        evaluator = evaluator_of(recipe, run.records(split, data_dir))
        evaluator.watch(run_dir, name=name, device=chosen, on_result=show)
        return
    is_held_out = split in ("eval", "spare") and not source
    folder = (
        validated_checkpoint(run)
        if is_held_out and not checkpoint
        else find_checkpoint(run, checkpoint)
    )
    if is_held_out and folder.name == ALL_ROWS and not data_dir:
        raise GlassrunError(
            f"{ALL_ROWS} has trained on {split!r}. Leave out --checkpoint, or give --input."
        )
    step, unknown = read_json(folder / STATE)["step"], 0
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "input.tfrecord")
        if source is None:
            records = run.records(split, data_dir)
        elif isinstance(task, ChatTask):
            records = answer_scores.records_of(source, task, scratch)
        else:
            reading = given(decimal=decimal, date_order=date_order, encoding=encoding, sheet=sheet)
            dialect = construct("option", Dialect, reading | {"no_header": no_header})
            records, unknown = labelled_input.records_of(source, task, dialect, scratch)
            learnt = (
                [one for one in run.data.sizes if one != "test"]
                if folder.name == ALL_ROWS
                else ["train"]
            )
            labelled_input.warn_of_trained_rows(run, records, learnt)
        model, written = run.load(step=folder).to(chosen), {}
        evaluator, data = evaluator_of(recipe, records), recipe.data
        setup = Setup(kind=data.kind, thresholds=data.thresholds, unit=data.label_std)
        listening = Listening(evaluator.loss, setup)
        if isinstance(data.kind, LabelledKind) and (with_slices or not as_json):
            evaluator.loss = listening
        results = {"step": step, **evaluator.run(model)}
        if isinstance(task, ChatTask):
            writer = ChatWriter(model, task)
            written = answer_scores.scores_of(writer, task.stored_chats(records), options)
    if unknown:
        results["examples"] += unknown
        results["accuracy"] *= 1 - unknown / results["examples"]
    show(results | written, listening.answers, setup)
    # Only the checkpoint's plain results belong in the run.
    is_plain = not (data_dir or source or problem or precision or run.data.thresholds)
    own = is_plain and folder == store.checkpoints.path(step)
    stored = store.sound_results(name, step)
    if own and (not stored or "partial" in stored):
        with suppress(OSError):  # A run may be read-only.
            store.write_results(name, step, results)
            store.publish()
