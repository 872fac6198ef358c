"""What `fit` says at its end: the scores beside those of a constant guess, and what to do next."""

import math
import os
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from glassrun._data.chats.kind import Chats
from glassrun._data.info import is_of_a_table
from glassrun._data.readers.reader import InputReader
from glassrun._data.statistics import one_feature
from glassrun._experiments.assembly import RecipeTrainer
from glassrun._experiments.fit.answers import before_and_after
from glassrun._experiments.fit.folds import Choice, cross_validate, suits_folds
from glassrun._experiments.fit.held_out import Trial, Trials, answers_of, importances, scores_of
from glassrun._experiments.fit.thresholds import Goal, store_thresholds
from glassrun._experiments.watching import results_folder
from glassrun._runs.checkpoints import STATE
from glassrun._runs.run import Run, all_rows_of, find_checkpoint, run_store, validated_checkpoint
from glassrun._runs.store import strict_json
from glassrun._serving.influence import has_columns
from glassrun._serving.sources import task_of
from glassrun._torch.devices import pick_device
from glassrun._training.evaluation.evaluator import Evaluator
from glassrun._util.errors import in_command, option, warn
from glassrun._util.files import read_json
from glassrun._util.redaction import redacted

_SHOWN = ("accuracy", "auc", "precision", "recall", "f1", "f1_micro", "rmse", "mae", "r2")
_MOST_COLUMNS, _FEWEST_TO_TRUST = 10, 50


def summary(run: Run, trainer: RecipeTrainer, choice: Choice | None, goal: Goal | None) -> str:
    """With a `goal`, this chooses the thresholds too, since it has the held-out answers."""
    step, device = read_json(validated_checkpoint(run) / STATE)["step"], pick_device(trainer.device)
    answers, by_folds = isinstance(run.data.kind, Chats), run.config["fit"].get("folds")
    lines = [] if by_folds else [f"The best weights are those of step {step:,}."]
    if run.config["hparams"].get("tuning", "frozen") != "frozen" and step == 1 and not answers:
        lines.append("They are the frozen encoder's.")
    if all_rows_of(run):
        rows = sum(size for split, size in run.data.sizes.items() if split != "test")
        lines.append(
            f"Other commands use a model that was trained alike, on all {rows:,} examples."
        )
    elif not by_folds:
        lines.append("Other commands use them.")
    lines = [" ".join(lines)]
    last, limit = (
        read_json(find_checkpoint(run, "latest") / STATE),
        run.config["trainer"]["seconds"],
    )
    advice = "Check the label and the inputs."
    if limit and step == last["step"] and last["seconds"] >= limit:
        advice = f"It was still improving when the time ran out, so raise {option('seconds')}."
        lines.append(advice)
    if answers:
        splits = (split for split in ("eval", "test") if split in run.data.sizes)
        lines += before_and_after(run, {one: _results(run, one, device) for one in splits}, device)
    else:
        trials = _held_out(run, trainer, choice, device)
        if goal:
            store_thresholds(run, goal.thresholds(run.data, *answers_of(trials)))
            run = Run(run_store(run).location)
        lines += _beside_a_guess(run, trials, advice, device)
    return "\n".join([*lines, "", "Next:", *(f"  {line}" for line in _next_steps(run, answers))])


def _held_out(
    run: Run, trainer: RecipeTrainer, choice: Choice | None, device: torch.device
) -> Iterable[Trial]:
    recipe, (dataset,) = trainer.recipe, trainer.dataset.each.values()
    if choice is None and run.config["fit"].get("folds") and suits_folds(recipe, dataset):
        choice = cross_validate(recipe, dataset, {*run.config["hparams"]})
    if choice:
        return choice.trials
    return Trials(
        recipe, run.load(step=validated_checkpoint(run)).to(device), dataset.records("eval")
    )


def _beside_a_guess(
    run: Run, trials: Iterable[Trial], advice: str, device: torch.device
) -> list[str]:
    task, by_folds = task_of(run), not isinstance(trials, Trials)
    results = scores_of(task, trials)
    trivial = _trivial_results(run, ["train", "eval"] if by_folds else ["eval"])
    lines = ["", *_table("cross-validation" if by_folds else "validation", results, trivial)]
    if results["examples"] < _FEWEST_TO_TRUST:
        lines.append("So few examples say little of how new ones will fare.")
    if not _is_better(results, trivial):
        warn(f"The model is no better than a constant guess. {advice}")
    if "test" in run.data.sizes:
        lines += [
            "",
            *_table("test", _results(run, "test", device), _trivial_results(run, ["test"])),
        ]
    if thresholds := [*run.data.thresholds.items()]:
        shown = ", ".join(f"{name!r} from {value:.3g}" for name, value in thresholds[:10])
        lines += [
            "",
            f"A class is chosen by its probability: {shown}{', ...' * (len(thresholds) > 10)}.",
        ]
    if has_columns(task) and (rises := importances(task, trials, results["examples"])):
        top = [*rises.items()][:_MOST_COLUMNS]
        width = max(len(name) for name, _ in top)
        lines += [
            "",
            "The columns that matter, by their share of the loss that shuffling them adds:",
        ]
        lines += [f"  {name:{width}}{rise / sum(rises.values()):8.1%}" for name, rise in top]
    return lines


def _is_better(results: Mapping[str, Any], trivial: Mapping[str, Any]) -> bool:
    """A stored result that was not finite is None."""
    lower_loss = results["loss"] is not None and results["loss"] < trivial["loss"]
    return bool(lower_loss or (results.get("accuracy") or 0) > trivial.get("accuracy", 0))


def _table(title: str, results: Mapping[str, Any], trivial: Mapping[str, Any]) -> list[str]:
    per_target = [name for name in results if name.startswith("rmse/")][:20]
    results = strict_json({name: one for name, one in results.items() if one is not None})
    names = [name for name in (*_SHOWN, *per_target) if results.get(name) is not None]
    heading = f"{title} ({results['examples']:,} examples)"
    width = max(map(len, [heading, *names])) + 2
    return [
        f"{heading:{width + 2}}{'model':>10}{'constant guess':>16}",
        *(f"  {n:{width}}{_shown(results[n]):>10}{_shown(trivial[n]):>16}" for n in names),
    ]


def _shown(value: float) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e8 else f"{value:.4g}"


def _results(run: Run, split: str, device: torch.device) -> Mapping[str, Any]:
    """Of the model that is served. The test split is scored when nothing is left to choose."""
    store, step = run_store(run), read_json(run.checkpoint() / STATE)["step"]
    # Only a step's own results are stored.
    is_plain = not (all_rows_of(run) or run.data.thresholds)
    if is_plain and (stored := store.sound_results(results_folder(split), step)):
        return stored
    run = Run(store.location)  # One that has given the split `eval` would warn of this model.
    recipe = run.recipe()
    evaluator = Evaluator(recipe.loss, recipe.reader(run.records(split), False))
    results = {"step": step, **evaluator.run(run.load().to(device))}
    if is_plain:
        store.write_results(results_folder(split), step, results)
    return strict_json(results)


def _trivial_results(run: Run, splits: list[str]) -> Mapping[str, Any]:
    """Of always answering with the training split's mean, or its shares of the classes."""
    task: Any = task_of(run)
    each = (one_feature(run.records(split), task.kind.label) for split in splits)
    stored = [values for parts in each for _, values in parts]
    labels, guess = task.kind._targets(np.concatenate(stored)), task.trivial_output()

    def loss(model: nn.Module, batch: Any) -> Any:
        return task.score(guess.expand(len(batch["y"]), *guess.shape), batch["y"], False)

    results = Evaluator(loss, InputReader({"y": labels}, batch_size=256)).run(nn.Identity())
    if "recall" in results:  # A threshold must not make the guess look worse than it need be.
        results["accuracy"] = max(results["accuracy"], 1 - results["accuracy"])
    return results


def _next_steps(run: Run, answers: bool) -> list[str]:
    here = redacted(run_store(run).location).removeprefix(f"{Path.cwd()}{os.sep}")
    is_table = is_of_a_table(run.data)
    if not in_command.get():
        if is_table:
            return [
                "glassrun.predict_frame(run, new_rows)",
                "glassrun.serve(run)",
                'glassrun.export(run, "model", format="table")',
            ]
        return [
            "glassrun.predict(run, new_data)",
            "glassrun.serve(run)",
            'glassrun.export(run, "model", format="huggingface")'
            if answers
            else 'glassrun.export(run, "model.onnx")',
        ]
    flag = f"--run-dir {shlex.quote(here)}"
    output = "--format huggingface --output model" if answers else "--output model.onnx"
    output = "--format table --output model" if is_table else output
    return [
        f"glassrun predict {flag} --input NEW_DATA",
        f"glassrun serve {flag}",
        f"glassrun export {flag} {output}",
    ]
