"""What watches a registered model while it trains: evaluations and the other hooks."""

import math
from typing import Any

from glassrun._data.kinds import arrays_of
from glassrun._data.readers.reader import InputReader, reading_of
from glassrun._data.several import Datasets
from glassrun._experiments.options import DEFAULT_STEPS, TrainOptions
from glassrun._experiments.problems import evaluator_of
from glassrun._experiments.recipe import Recipe, recipe_task
from glassrun._runs.building import construct
from glassrun._runs.store import Monitor
from glassrun._tasks.text import TextTask
from glassrun._torch.modules import is_on_meta
from glassrun._training.hooks import Hook, Periodic, every
from glassrun._training.probe_summaries import ProbeSummaries
from glassrun._training.watchers import Histograms, Profile, SampleImages
from glassrun._util.errors import unknown_name


def evaluation_period(recipe: Recipe, reader: InputReader, steps: int | None) -> int:
    """At most 20 evaluations, and no more than cost about a twentieth of the training."""
    sizes, steps_per_epoch = recipe.data.sizes, reading_of(reader).steps_per_epoch()
    task = recipe_task(recipe)
    per_batch = task.evaluation_cost if isinstance(task, TextTask) else 0.5
    cost = per_batch * steps_per_epoch * sizes.get("eval", 0) / sizes["train"]
    epochs = recipe.hparams.epochs
    total = steps or (epochs * steps_per_epoch if epochs else 20 * DEFAULT_STEPS)
    return 10 * math.ceil(max(total / 20, 20 * cost) / 10)


def check_monitor(recipe: Recipe, dataset: Datasets, text: str) -> None:
    """Only the loss knows its metrics, and the first evaluation may be hours away."""
    metric = Monitor.parse(text, map(results_folder, dataset.info.sizes)).metric
    evaluator = evaluator_of(recipe, dataset.records("eval"), max_batches=1)
    model = construct(recipe.build, recipe.hparams.seed)
    if is_on_meta(model):  # It may be too large to run here.
        return
    if metric not in (results := evaluator.run(model)):
        raise unknown_name("metric to monitor", metric, results.keys() - {"examples", "partial"})


def hooks_of(
    recipe: Recipe, dataset: Datasets, options: TrainOptions, *, from_the_start: bool
) -> dict[str, Any]:
    hooks: dict[str, Hook | Periodic] = {}
    period = options.period
    evaluation = period("eval_every")
    splits = options.eval_splits or ["eval"] * ("eval" in dataset.info.sizes)
    for split in splits if evaluation else ():
        evaluator = evaluator_of(recipe, dataset.records(split), options.eval_steps)
        hooks[results_folder(split)] = Periodic(evaluation, evaluator, at_first_step=from_the_start)
    watching = evaluation or DEFAULT_STEPS
    others: dict[str, Hook | Periodic] = dict(recipe.hooks())
    arrays, shape = arrays_of(recipe.data.kind), recipe.data.input_shape
    if arrays and len(shape) == 3 and shape[-1] in (1, 3, 4):
        others.setdefault("samples", SampleImages(arrays.input_key))
    if options.probe:
        # Also at the first step, so that a pattern that matches nothing fails at once.
        probes = ProbeSummaries(*options.probe)
        others["probes"] = Periodic(period("probe_every") or watching, probes, at_first_step=True)
    for name, hook in (("histograms", Histograms()), ("profile", Profile())):
        if period(f"{name}_every"):
            others[name] = every(period(f"{name}_every"), hook)
    return hooks | {
        k: v if isinstance(v, Periodic) else every(watching, v) for k, v in others.items()
    }


def results_folder(split: str) -> str:
    """Where a split's results go. `train/` belongs to the trainer."""
    return "eval" if split == "eval" else f"eval_{split}"
