"""Turns today's options into those that took an earlier step."""

import ast
import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from glassrun._core.attributes import SCALARS
from glassrun._core.journal import Entries
from glassrun._data.readers.mixture import layout_of, with_layout
from glassrun._data.readers.reader import InputReader
from glassrun._runs.checkpoints import PARTS, Checkpoint
from glassrun._runs.history import Attempt, unpacked
from glassrun._runs.store import Store
from glassrun._runs.tensor_files import read_tree
from glassrun._torch.modules import named_modules, named_weights
from glassrun._training.evaluation.by_problem import ProblemsEvaluator
from glassrun._training.evaluation.evaluator import Evaluator
from glassrun._training.hooks import Hook, Periodic, every
from glassrun._training.options import Options, assembly_of, replayed_settings
from glassrun._training.probe_summaries import ProbeSummaries
from glassrun._training.state import TrainState
from glassrun._training.step import Step
from glassrun._training.watchers import Histograms, Profile, SampleImages


def options_then(
    today: Options, attempt: Attempt | None, settings: Mapping[str, Any], store: Store
) -> Options:
    rebuild, stored = assembly_of(today).with_hparams, settings["trainer"]
    then = copy.copy(rebuild(settings["hparams"]) if rebuild else today)
    vars(then).update({name: stored[name] for name in replayed_settings() if name in stored})
    # A step that is not finite is there to be looked at, and sharded weights could not be.
    then.nonfinite, then.parallel = "skip" if then.nonfinite == "stop" else then.nonfinite, "ddp"
    if hasattr(then.data, "state_dict"):
        then.data = copy.copy(then.data)
    if isinstance(then.data, InputReader):
        past = {name: settings["data"][name] for name in reader_changes(then.data, settings)}
        if layout := layout_of(mixture := then.data.source):
            past["source"] = with_layout(mixture, layout.as_stored(settings.get("mixture")))
        then.data = replace(then.data, **past) if past else then.data
    if attempt and attempt.schedulers and not unpacked(attempt.schedulers):
        then.scheduler = None
    hooks = then.hooks
    then.hooks = {k: _replayed(k, hooks[k], store) for k in stored["hooks"] if k in hooks}
    return then


def reader_changes(data: object, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a script's reader that a fork may change, where they differ from those."""
    names = ("batch_size", "batch_tokens", "seed") if isinstance(data, InputReader) else ()
    own = {name: getattr(data, name) for name in names}
    return {k: value for k, value in own.items() if settings["data"].get(k, value) != value}


def take_rates(state: TrainState, attempt: Attempt | None, journal: Entries) -> None:
    """Have the optimizers and schedulers start out as they did, so that a restore acts alike."""
    optimizers, schedulers = state.optimizers, state.schedulers
    optimizers.schedule = _recorded(optimizers.schedule, journal)
    if attempt is None:
        return
    if (initial := unpacked(attempt.optimizers)) != optimizers.initial:
        as_built, optimizers.initial = optimizers.state_dict(), initial
        optimizers.load_state_dict(as_built, scale_rates=bool(schedulers.all))
    if attempt.schedulers:
        schedulers.start_from(unpacked(attempt.schedulers))


def reset_settings(model: nn.Module, first: Checkpoint, newest: Checkpoint) -> None:
    """Take back what hooks did to a module's settings, since checkpoints hold only changes."""
    if first.state["format"] == 1:
        return
    holders: dict[str, Any] = {**named_modules(model), **named_weights(model)}
    as_built = _part(first, "structure")["settings"]
    for (path, name), value in _part(newest, "attributes")["values"].items():
        present = getattr(holders.get(path), name, ...)
        if isinstance(present, SCALARS) and isinstance(value, SCALARS):
            shown = repr(not value) if name == "training" else as_built.get((path, name), "")
            with suppress(ValueError, SyntaxError):
                setattr(holders[path], name, ast.literal_eval(shown))


def _part(checkpoint: Checkpoint, name: str) -> Mapping[str, Any]:
    part: Mapping[str, Any] = read_tree(checkpoint.folder / PARTS, only={name})[name][0]
    return part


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
