"""What `fit` says at its end: the scores beside those of a constant guess, and what to do next."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from glassrun._data.chats.kind import Chats
from glassrun._data.readers.reader import InputReader
from glassrun._data.statistics import one_feature
from glassrun._experiments.fit.answers import before_and_after
from glassrun._experiments.watching import results_folder
from glassrun._runs.checkpoints import STATE
from glassrun._runs.run import Run, find_checkpoint, run_store
from glassrun._serving.sources import task_of
from glassrun._torch.devices import pick_device
from glassrun._training.evaluation.evaluator import Evaluator
from glassrun._util.errors import in_command, option, warn
from glassrun._util.files import read_json
from glassrun._util.redaction import redacted

_SHOWN = ("accuracy", "auc", "f1", "f1_micro", "rmse", "mae", "r2")
_TITLES = {"eval": "validation", "test": "test"}


def summary(run: Run, device: str | torch.device | None) -> str:
    step = read_json(run.checkpoint() / STATE)["step"]
    lines = [f"The best weights are those of step {step:,}. Other commands use them."]
    answers = isinstance(run.data.kind, Chats)
    if run.config["hparams"].get("tuning", "frozen") != "frozen" and step == 1 and not answers:
        lines[0] += " They are the frozen encoder's."
    last, limit = (
        read_json(find_checkpoint(run, "latest") / STATE),
        run.config["trainer"]["seconds"],
    )
    advice = "Check the label and the inputs."
    if limit and step == last["step"] and last["seconds"] >= limit:
        advice = f"It was still improving when the time ran out, so raise {option('seconds')}."
        lines.append(advice)
    splits = (split for split in _TITLES if split in run.data.sizes)
    results = {split: _results(run, split, step, device) for split in splits}
    if answers:
        lines += before_and_after(run, results, pick_device(device))
    else:
        lines += _beside_a_guess(run, results, advice)
    return "\n".join([*lines, "", "Next:", *(f"  {line}" for line in _next_steps(run, answers))])


def _beside_a_guess(run: Run, results: Mapping[str, Mapping[str, Any]], advice: str) -> list[str]:
    lines = []
    for split, own in results.items():
        trivial = _trivial_results(run, split)
        lines += ["", *_table(_TITLES[split], own, trivial)]
        if split == "eval" and not _is_better(own, trivial):
            warn(f"The model is no better than a constant guess. {advice}")
    return lines


def _is_better(results: Mapping[str, Any], trivial: Mapping[str, Any]) -> bool:
    """A stored result that was not finite is None."""
    lower_loss = results["loss"] is not None and results["loss"] < trivial["loss"]
    return bool(lower_loss or (results.get("accuracy") or 0) > trivial.get("accuracy", 0))


def _table(title: str, results: Mapping[str, Any], trivial: Mapping[str, Any]) -> list[str]:
    per_target = [name for name in results if name.startswith("rmse/")][:20]
    names = [name for name in (*_SHOWN, *per_target) if results.get(name) is not None]
    heading = f"{title} ({results['examples']:,} examples)"
    width = max(map(len, [heading, *names])) + 2
    return [
        f"{heading:{width + 2}}{'model':>10}{'constant guess':>16}",
        *(f"  {n:{width}}{_shown(results[n]):>10}{_shown(trivial[n]):>16}" for n in names),
    ]


def _shown(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e8 else f"{value:.4g}"


def _results(run: Run, split: str, step: int, device: Any) -> Mapping[str, Any]:
    """The test split is scored here for the first time, when nothing is left to choose."""
    if stored := run_store(run).sound_results(results_folder(split), step):
        return stored
    recipe = run.recipe()
    evaluator = Evaluator(recipe.loss, recipe.reader(run.records(split), False))
    results = {"step": step, **evaluator.run(run.load().to(pick_device(device)))}
    run_store(run).write_results(results_folder(split), step, results)
    return run_store(run).read_results(results_folder(split), step)


def _trivial_results(run: Run, split: str) -> Mapping[str, Any]:
    """Of always answering with the training split's mean, or its shares of the classes."""
    task: Any = task_of(run)
    stored = [values for _, values in one_feature(run.records(split), task.kind.label)]
    labels, guess = task.kind._targets(np.concatenate(stored)), task.trivial_output()

    def loss(model: nn.Module, batch: Any) -> Any:
        return task.score(guess.expand(len(batch["y"]), *guess.shape), batch["y"], False)

    return Evaluator(loss, InputReader({"y": labels}, batch_size=1024)).run(nn.Identity())


def _next_steps(run: Run, answers: bool) -> list[str]:
    here = redacted(run_store(run).location).removeprefix(f"{Path.cwd()}{os.sep}")
    if not in_command.get():
        return [
            "glassrun.predict(run, new_data)",
            "glassrun.serve(run)",
            'glassrun.export(run, "model", format="huggingface")'
            if answers
            else 'glassrun.export(run, "model.onnx")',
        ]
    flag = f"--run-dir {shlex.quote(here)}"
    output = "--format huggingface --output model" if answers else "--output model.onnx"
    return [
        f"glassrun predict {flag} --input NEW_DATA",
        f"glassrun serve {flag}",
        f"glassrun export {flag} {output}",
    ]
