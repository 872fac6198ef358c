"""`glassrun eval`"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from typer import Option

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


@app.command("eval")
def evaluate(
    run_dir: RunDir,
    watch: Annotated[bool, Option("--watch", help="Score each checkpoint as it appears.")] = False,
    split: Annotated[str, Option(help="The split to score.")] = "eval",
    checkpoint: Checkpoint = None,
    as_json: Annotated[bool, Option("--json", help="Print each result as a JSON object.")] = False,
    batch_size: Annotated[int | None, Option(min=1, help="Default: the run's own.")] = None,
    data_dir: DataDir = None,
    device: Device = None,
    problem: WhichProblem = None,
    precision: DecodePrecision = None,
    imports: Imports = None,
) -> None:
    """Score a run on every example of a split."""
    from glassrun._cli.runs import open_run
    from glassrun._experiments.problems import evaluator_of
    from glassrun._experiments.recipe import recipe_task
    from glassrun._experiments.watching import results_folder
    from glassrun._runs.checkpoints import STATE
    from glassrun._runs.run import find_checkpoint
    from glassrun._runs.store import Store, strict_json
    from glassrun._tasks.text import search_in
    from glassrun._torch.devices import pick_device
    from glassrun._training.evaluation.evaluator import describe, wait_for_checkpoint
    from glassrun._util.errors import GlassrunError
    from glassrun._util.files import read_json

    def show(results: Mapping[str, Any]) -> None:
        text = describe(split, results["step"], results)
        print(json.dumps(strict_json(results)) if as_json else text, flush=True)

    store, name, chosen = Store(run_dir), results_folder(split), pick_device(device)
    if watch and problem:
        raise GlassrunError("--watch scores each of the run's problems. Leave out --problem.")
    if watch and precision:
        raise GlassrunError("--watch stores the model's own results. Leave out --precision.")
    if watch:
        wait_for_checkpoint(store)
    run = open_run(run_dir, imports, problem)
    if batch_size:
        run.config["hparams"]["eval_batch_size"] = batch_size
    recipe = run.recipe()
    if precision:
        search_in(recipe_task(recipe), precision, evaluating=True)
    evaluator = evaluator_of(recipe, run.records(split, data_dir))
    if watch:
        evaluator.watch(run_dir, name=name, device=chosen, on_result=show)
        return
    folder = find_checkpoint(run, checkpoint)
    step = read_json(folder / STATE)["step"]
    results = {"step": step, **evaluator.run(run.load(step=folder).to(chosen))}
    show(results)
    # Only the checkpoint's plain results belong in the run.
    own = not (data_dir or problem or precision) and folder == store.checkpoints.path(step)
    stored = store.sound_results(name, step)
    if own and (not stored or "partial" in stored):
        with suppress(OSError):  # A run may be read-only.
            store.write_results(name, step, results)
            store.publish()
