"""Turns today's Trainer into the one that took an earlier step."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from glassrun._core.journal import Entries
from glassrun._data.readers.reader import InputReader
from glassrun._experiments.assembly import RecipeTrainer, recipe_trainer
from glassrun._runs.history import Sitting, unpacked
from glassrun._runs.store import Store
from glassrun._training.evaluation.by_problem import ProblemsEvaluator
from glassrun._training.evaluation.evaluator import Evaluator
from glassrun._training.hooks import Hook, Periodic, every
from glassrun._training.probe_summaries import ProbeSummaries
from glassrun._training.program import Program
from glassrun._training.step import Step
from glassrun._training.trainer import Trainer
from glassrun._training.watchers import Histograms, Profile, SampleImages
from glassrun._util.redaction import is_redacted

_OF_THE_SITTING = (
    *("seed", "steps", "epochs", "monitor", "clip_norm", "ema", "nonfinite"),
    *("microbatches", "recompute", "precision", "compile", "deterministic"),
)


def trainer_then(trainer: Trainer, sitting: Sitting | None, store: Store) -> Trainer:
    settings = sitting.settings if sitting else store.read_config()
    if isinstance(trainer, RecipeTrainer):
        names, hparams = trainer.names, settings["hparams"]
        hparams = {k: trainer.hparams[k] if is_redacted(v) else v for k, v in hparams.items()}
        trainer = recipe_trainer(
            store.location, overrides=hparams, data_dir=names["data_dir"], options=names["options"]
        )
    then, stored = copy.copy(trainer), settings["trainer"]
    vars(then).update({name: stored[name] for name in _OF_THE_SITTING if name in stored})
    # A step that is not finite is there to be looked at, and sharded weights could not be.
    then.nonfinite, then.parallel = "skip" if then.nonfinite == "stop" else then.nonfinite, "ddp"
    if hasattr(then.data, "state_dict"):
        then.data = copy.copy(then.data)
    if isinstance(then.data, InputReader):
        past = {name: settings["data"][name] for name in reader_changes(then.data, settings)}
        if mixture := then.data._mixture:
            past["source"] = mixture._as_stored(settings.get("mixture"))
        then.data = replace(then.data, **past) if past else then.data
    if sitting and sitting.schedulers and not unpacked(sitting.schedulers):
        then.scheduler = None
    hooks = trainer.hooks
    then.hooks = {k: _replayed(k, hooks[k], store) for k in stored["hooks"] if k in hooks}
    return then


def reader_changes(data: object, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a script's reader that a fork may change, where they differ from those."""
    names = ("batch_size", "batch_tokens", "seed") if isinstance(data, InputReader) else ()
    own = {name: getattr(data, name) for name in names}
    return {k: value for k, value in own.items() if settings["data"].get(k, value) != value}


def take_past_rates(program: Program, sitting: Sitting | None, journal: Entries) -> None:
    """Have the optimizers and schedulers start out as they did, so that a restore acts alike."""
    optimizers, schedulers = program.state.optimizers, program.state.schedulers
    optimizers.schedule = _recorded(optimizers.schedule, journal)
    if sitting is None:
        return
    if (initial := unpacked(sitting.optimizers)) != optimizers.initial:
        as_built, optimizers.initial = optimizers.state_dict(), initial
        optimizers.load_state_dict(as_built, scale_rates=bool(schedulers.all))
    as_built = schedulers.state_dict()
    if sitting.schedulers and len(initial := unpacked(sitting.schedulers)) == len(schedulers.all):
        schedulers._initial = initial
        schedulers.load_state_dict(as_built)


def _recorded(own: Callable[[int], float] | None, journal: Entries) -> Callable[[int], float]:
    factors, known = journal["factor"], journal["step"]

    def schedule(index: int) -> float:
        if index >= len(known) or not known[index]:
            return own(index) if own else 1.0
        try:  # Where they agree the user's own value is better, since its type decides rounding.
            factor = own(index) if own else 1.0
        except (LookupError, ArithmeticError, ValueError):  # It may be meant for later steps only.
            return float(factors[index])
        return factor if float(factor) == factors[index] else float(factors[index])

    return schedule


def _replayed(name: str, given: Hook | Periodic, store: Store) -> Periodic:
    """Hooks that are known only to watch are not worth their time."""
    periodic = given if isinstance(given, Periodic) else every(1, given)
    hook = periodic.hook

    def evaluation(step: Step) -> Mapping[str, Any]:
        stored = store.sound_results(name, step.number)
        if not stored or stored.get("watched") or None in stored.values():
            return hook(step)  # type: ignore[no-any-return]
        return {metric: value for metric, value in stored.items() if metric != "step"}

    if type(hook) in (Histograms, Profile, ProbeSummaries, SampleImages):
        return replace(periodic, hook=lambda step: None)
    is_evaluator = type(hook) in (Evaluator, ProblemsEvaluator)
    return replace(periodic, hook=evaluation) if is_evaluator else periodic
