"""The top of the report: whether the run is sound, and its main figures."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from glassrun._checks.report import Report
from glassrun._core.journal import Entries
from glassrun._core.spikes import Spike
from glassrun._runs.checkpoints import STATE
from glassrun._runs.monitor import Monitor
from glassrun._runs.run import Run, all_rows_of
from glassrun._runs.store import Store
from glassrun._util.files import read_json
from glassrun.debug._errors import intervals
from glassrun.debug._errors.held_out import answering_step
from glassrun.debug._explain.verdict import Explanation
from glassrun.debug._report.results import Results

_MOST_EVALUATIONS, _MOST_METRICS = 500, 9
_NAMES = {"r2": "R²", "bleu": "BLEU", "auc": "AUC", "rmse": "RMSE", "mae": "MAE", "f1": "F1"}
_OF_DECISIONS = ("accuracy", "f1", "f1_micro")  # A threshold changes these.


class Verdict(NamedTuple):
    mood: str  # A class in the style sheet
    headline: str
    lines: list[str]
    tiles: dict[str, str]


class Evaluations:
    """What the run has stored of its held-out data, by step."""

    def __init__(self, store: Store, journal: Entries) -> None:
        settings = store.read_config()["trainer"]
        self.monitor = Monitor.parse(settings["monitor"], settings["hooks"])
        self.step = answering_step(store, len(journal))
        # The monitored hook is the one. A run that monitors none may have called its own anything.
        names = dict.fromkeys([self.monitor.hook, "eval", *settings["hooks"]])
        each = {name: _steps_in(store, name) for name in names}
        hook = next((name for name, steps in each.items() if steps), "eval")
        steps = each[hook][:: -(len(each[hook]) // _MOST_EVALUATIONS + 1)][::-1]
        own = max((one for one in each[hook] if one <= self.step), default=None)
        self.results = {step: store.sound_results(hook, step) for step in steps}
        self.of_model = {} if own is None else store.sound_results(hook, own)

    @property
    def losses(self) -> list[tuple[int, float]]:
        return [(k, v["loss"]) for k, v in self.results.items() if v.get("loss") is not None]


def _steps_in(store: Store, hook: str) -> list[int]:
    return sorted(int(one.stem) for one in (store.path / hook).glob("*.json") if one.stem.isdigit())


def verdict_of(
    store: Store,
    journal: Entries,
    spikes: Sequence[Spike],
    evaluations: Evaluations,
    explanations: Sequence[Explanation],
    check: Report | None,
    results: Results | None,
) -> Verdict:
    run = Run(store.location)
    data = run.data if "model" in run.config else None
    lines, troubles = [_ending(store, journal)], []
    tiles = {"steps": f"{len(journal):,}", "spikes": f"{len(spikes):,}"}
    losses = journal["loss"][journal["step"] > 0]
    first, last = _ends(finite) if len(finite := losses[np.isfinite(losses)]) else (np.nan, np.nan)
    tiles |= {"training loss": f"{last:.4g}"} if len(finite) else {}
    if len(losses) and not np.isfinite(losses[-1]):
        troubles.append("its last loss is not finite")
    elif len(losses) > 1:
        lines.append(f"The loss went from {first:.4g} to {last:.4g}.")
        troubles += ["its loss did not fall"] * (not last < first)
    if 0 < evaluations.step < len(journal):
        lines.append(
            f"Its model has the weights of step {evaluations.step:,}, which are scored here."
        )
    if all_rows_of(run):
        lines.append(
            "The model that is served was then trained again, on the held-out examples too."
        )
    if run.config.get("fit", {}).get("folds"):
        lines.append("The scores that fit printed are cross-validated, and so more exact.")
    if guess := results.chance if results else _stored_guess(evaluations.of_model, data):
        troubles.append(f"on held-out data it does no better than {guess}")
    if rise := _rise(evaluations, abs(first)):
        troubles.append("its held-out loss has risen")
        lines.append(rise)
    if spikes:
        troubles.append(
            f"its loss spiked {'once' if len(spikes) == 1 else f'{len(spikes):,} times'}"
        )
    for one in explanations:
        cause = {"state": "the state of training", "both": "both the data and the state"}
        blamed = f", through {len(one.examples)} of its examples" * bool(one.examples)
        lines.append(
            f"At step {one.step:,} the cause was {cause.get(str(one.cause), 'the data')}{blamed}."
        )
    if findings := check and check.findings:
        troubles.append(f"the check has {len(findings)} finding{'s' * (len(findings) > 1)}")
    scores = evaluations.of_model
    if data and data.thresholds:
        scores = {k: v for k, v in scores.items() if k not in _OF_DECISIONS}
    tiles |= _tiles({**scores, **(results.scores if results else {})}, evaluations.monitor.metric)
    if troubles:
        return Verdict("trouble", f"Look closer: {' and '.join(troubles)}.", lines, tiles)
    if not len(losses):
        return Verdict("unknown", "This run has no journal to judge.", lines, tiles)
    clean = ", and the check finds nothing wrong" * bool(check)
    return Verdict("calm", f"The loss has no spike{clean}.", lines, tiles)


def _ending(store: Store, journal: Entries) -> str:
    steps = store.checkpoints.steps()
    ending = steps and read_json(store.checkpoints.path(steps[-1]) / STATE)["finished"]
    if ending and steps[-1] == len(journal):
        return f"It ended at step {len(journal):,}: {ending['because']}."
    state = "is training, and has reached" if store.has_trainer() else "has stopped at"
    return f"It {state} step {len(journal):,}."


def _ends(losses: Any) -> tuple[float, float]:
    """The typical loss at the start of the run, and at its end."""
    count = max(1, min(50, len(losses) // 20))
    return float(np.median(losses[: min(count, 5)])), float(np.median(losses[-count:]))


def _rise(evaluations: Evaluations, first_loss: float) -> str | None:
    """A loss near zero may double and mean nothing, so the rise must also be of some size."""
    earlier = [(loss, step) for step, loss in evaluations.losses if step <= evaluations.step]
    if not earlier or (now := evaluations.of_model.get("loss")) is None:
        return None
    least, step = min(earlier)
    rise = now - least
    if any(
        rise > share * abs(least) and rise > size * first_loss
        for share, size in ((1, 0.01), (0.25, 0.1))
    ):
        return f"The held-out loss was {least:.4g} at step {step:,}, and is now {now:.4g}."
    return None


def _stored_guess(scores: Mapping[str, Any], data: Any) -> str | None:
    """Where the model was not run, its stored results may still show it to be at chance."""
    if (scores.get("auc") or 0) > 0.6:
        return None
    if scores.get("r2") is not None:
        return "always answering the mean" if scores["r2"] < 0.01 else None
    if not (data and data.class_counts and scores.get("accuracy") is not None):
        return None
    if data.features[data.kind.label].shape not in ((), (1,)):
        return None
    surely = intervals.of_share(scores["accuracy"] * scores["examples"], scores["examples"])[0]
    is_guess = surely <= max(data.class_counts) / sum(data.class_counts)
    return "always answering the commonest class" if is_guess else None


def _tiles(scores: Mapping[str, Any], monitored: str) -> dict[str, str]:
    names = [k for k, v in scores.items() if isinstance(v, float) and "/" not in k]
    names = [one for one in names if not (one == "mse" and "rmse" in names)]
    names.sort(key=lambda one: (one != monitored, one not in _NAMES))
    return {f"held-out {_NAMES.get(k, k)}": f"{scores[k]:.4g}" for k in names[:_MOST_METRICS]}
