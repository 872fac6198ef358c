"""Trains one trial after another, and stops the poor ones early."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt

from glassrun._experiments.assembly import RecipeTrainer
from glassrun._experiments.options import MIXING
from glassrun._experiments.tune.ranges import Range, Written, read_range, spelled
from glassrun._experiments.tune.sweep import Sweep, Trial
from glassrun._runs.store import Monitor, Store
from glassrun._training.nonfinite import NonFiniteError
from glassrun._training.step import Step, context_of
from glassrun._training.trainer import Trainer
from glassrun._util.errors import GlassrunError, in_command, log
from glassrun._util.files import StrPath, read_json
from glassrun._util.settings import checked

MakeTrainer = Callable[[dict[str, Any], Path], Trainer]
_MOST_REFUSALS_IN_A_ROW = 10
_STAGES = 20
_SPARED_SHARE = 0.25


@dataclass(frozen=True)
class BestTrial:
    """`value` is the trial's best evaluation of `metric`, and `hparams` are those searched."""

    number: int
    run_dir: Path
    hparams: dict[str, Any]
    metric: str
    value: float


def tune(
    make_trainer: MakeTrainer,
    ranges: Mapping[str, Written],
    *,
    sweep_dir: StrPath,
    trials: int = 20,
    prune: bool = True,
    search_seed: int = 0,
    storage: str | None = None,
    study: str | None = None,
) -> BestTrial:
    """Search for the values whose trainer reaches the best of its `monitor`.

        def trainer(hparams, run_dir):
            return Trainer(..., run_dir=run_dir, hooks={"eval": every(100, evaluator)})

        best = tune(trainer, {"rate": "1e-4..1e-1:log", "width": [32, 64]}, sweep_dir="sweep")

    A range is a list of choices, or an interval written "LOW..HIGH" or "LOW..HIGH:log". `trials`
    is the total for the sweep: calling it again resumes, and several workers share them. It ends
    sooner if every combination has been tried. With `prune`, poor trials stop early. `storage` is
    a database's URL, for workers on several machines, and `study` is the sweep's name there.
    """
    trials = checked("argument", "trials", trials, PositiveInt)
    if not ranges:
        raise GlassrunError("There is nothing to search. Give at least one range.")
    space = {name: read_range(name, written) for name, written in ranges.items()}
    with ExitStack() as cleanup:
        sweep = Sweep(Path(sweep_dir), space, cleanup)
        sample = make_trainer({k: one.first for k, one in space.items()}, sweep.folder)
        monitor = _monitor_of(sample)
        name = study or (sweep.folder.resolve().name if storage else "sweep")
        sweep.open(storage, name, monitor, _settings(sample, space))
        refusals = 0
        while True:
            with sweep.next_trial(trials, search_seed) as taken:
                if taken is None:
                    return _best(sweep, monitor)
                trial, values = taken
                described = ",".join(f"{k}={spelled(value)}" for k, value in values.items())
                log.info(f"Trial {trial.number}: {described}")
                run_dir = sweep.run_dir(trial.number)
                outcome, value, detail = _run_trial(make_trainer, values, run_dir, trial, prune)
                sweep.finish(trial, outcome, value)
                log.info(f"Trial {trial.number}, {outcome}: {detail}")
            refusals = refusals + 1 if outcome == "refused" else 0
            if refusals == _MOST_REFUSALS_IN_A_ROW:
                raise GlassrunError(f"{refusals} trials in a row could not start: {detail}")


def _monitor_of(trainer: object) -> Monitor:
    if not isinstance(trainer, Trainer):
        raise GlassrunError(
            f"make_trainer(hparams, run_dir) must return a Trainer, and gave {trainer!r:.60}."
        )
    monitor = Monitor.parse(trainer.monitor, trainer.hooks)
    if monitor.hook not in trainer.hooks:
        raise GlassrunError(
            "Trials are judged by their evaluations, and these would have none. The data needs "
            + (
                "an eval split, and --eval-every must not be 0."
                if in_command.get()
                else f'an eval split: hooks={{"{monitor.hook}": every(100, evaluator)}}.'
            )
        )
    return monitor


def _settings(trainer: Trainer, space: Mapping[str, Range]) -> dict[str, str]:
    """What must stay the same for trials to be comparable."""
    settings = {name: getattr(trainer, name) for name in ("monitor", "steps", "epochs", "seconds")}
    if isinstance(trainer, RecipeTrainer):
        settings |= {name: trainer.names[name] for name in ("problem", "model")}
        settings |= {f"option {name}": trainer.names["options"].get(name) for name in MIXING}
        settings["data"] = ",".join(trainer.dataset.fingerprints().values())
    return {
        name: spelled(value) for name, value in {**settings, **trainer.hparams, **space}.items()
    }


def _run_trial(
    make_trainer: MakeTrainer, values: dict[str, Any], run_dir: Path, trial: Trial, prune: bool
) -> tuple[str, float | None, str]:
    """The outcome, the value, and a few words on them."""
    store, started = Store(run_dir), False
    try:
        trainer = make_trainer(dict(values), run_dir)
        monitor, trainer.run_dir = _monitor_of(trainer), run_dir
        trainer.monitor = monitor.directed(trainer.monitor)  # An older sweep may have it bare.
        shown = {k: v if isinstance(v, int | float) else spelled(v) for k, v in values.items()}
        trainer.hparams = {**shown, **trainer.hparams}
        if trainer.compile:  # Or earlier trials' graphs would use up the limit on recompiling.
            torch.compiler.reset()
        with closing(trainer.iterate()) as steps:
            for step in steps:
                started = True
                if results := store.read_results(monitor.hook, step.number):
                    _judge(trial, step, monitor.sign * monitor.merit(results), prune)
    except NonFiniteError as error:
        return "diverged", None, str(error).splitlines()[0]
    except (GlassrunError, torch.OutOfMemoryError) as error:
        # Values that do not go together fail at once. A later error would meet every trial.
        # Nor are the values at fault if another trainer holds the trial's directory.
        if started or store.has_trainer():
            raise
        return "refused", None, str(error)
    evaluations = [read_json(path) for path in (run_dir / monitor.hook).glob("[0-9]*.json")]
    if not evaluations:
        raise GlassrunError(f"The hook {monitor.hook!r} left no results. It must be an Evaluator.")
    value = monitor.sign * max(map(monitor.merit, evaluations))
    if not math.isfinite(value):
        return "diverged", None, f"No evaluation gave a finite {monitor.metric}."
    return trial.user_attrs.get("outcome", "complete"), value, f"{monitor.metric} {value:.5g}"


def _judge(trial: Trial, step: Step, value: float, prune: bool) -> None:
    """Trials meet at equal shares of their length, since the batch size may be searched too."""
    total = context_of(step).stopping.steps
    stage = _STAGES * step.number // total if total else step.number
    with warnings.catch_warnings(action="ignore"):  # Optuna keeps a stage's first report.
        trial.report(value, stage)
    exposed = prune and (not total or _SPARED_SHARE <= step.number / total < 1)
    # A worker may have died between this verdict and its last checkpoint.
    if exposed and (trial.user_attrs.get("outcome") == "pruned" or trial.should_prune()):
        trial.set_user_attr("outcome", "pruned")
        step.stop()


def _best(sweep: Sweep, monitor: Monitor) -> BestTrial:
    outcomes = Counter(t.user_attrs.get("outcome", "running") for t in sweep.trials if t.params)
    tally = ", ".join(f"{count} {outcome}" for outcome, count in sorted(outcomes.items()))
    if (best := sweep.best) is None:
        advice = (
            "Run this again once the other workers have ended."
            if "running" in outcomes
            else "Search other values in a new folder, or ask for more trials if some are untried."
        )
        raise GlassrunError(f"No trial is complete ({tally}). {advice}")
    log.info(f"Trials: {tally}.")
    hparams = {name: one.value(best.params[name]) for name, one in sweep.ranges.items()}
    return BestTrial(best.number, sweep.run_dir(best.number), hparams, monitor.metric, best.value)
