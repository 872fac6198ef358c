"""Gathers what the report shows. A part that cannot be made gives way to the reason."""

import importlib.util
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import glassrun
from glassrun._checks.report import Finding, Report
from glassrun._core.journal import Entries
from glassrun._core.program import Program, ask
from glassrun._core.spikes import Spike
from glassrun._runs.checkpoints import STATE, redacted_config
from glassrun._runs.differences import differences, flat_settings
from glassrun._runs.history import History
from glassrun._runs.outputs import check_output
from glassrun._runs.past import journal_of
from glassrun._runs.recorded import is_recording
from glassrun._runs.store import Monitor, Store
from glassrun._util.errors import GlassrunError, import_extra
from glassrun._util.files import StrPath, output_file, read_json
from glassrun._util.redaction import redacted
from glassrun.debug._check import check
from glassrun.debug._commands import command_for, with_script
from glassrun.debug._explain.episodes import spikes_of
from glassrun.debug._explain.explain import explain_spike, unrecorded
from glassrun.debug._explain.verdict import Explanation
from glassrun.debug._replay import Subject, can_rebuild, replaying, store_of, trainer_of
from glassrun.debug._report.curves import packed_curves
from glassrun.debug._report.results import Results, results_of
from glassrun.debug._shown import render, spans
from glassrun.debug._suspects import Suspects, rank_examples

_MOST_EXPLAINED, _MOST_MARKED, _MOST_EVALUATIONS, _MOST_SETTINGS = 5, 200, 500, 1500
_BY_RUNNING = "all that takes running the model"
_STEP = "STEP-OF-THE-POINT"


@dataclass
class _Inquiries:
    """The parts that take running the model."""

    explanations: list[Explanation] = field(default_factory=list)
    check: Report | None = None
    suspects: Suspects | None = None
    results: Results | None = None
    notes: list[str] = field(default_factory=list)

    def attempt(self, part: str, job: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return job(*arguments)
        except GlassrunError as error:
            self.notes.append(f"Left out: {part}. {error}")
        except Exception as error:  # The user's own code runs here, on input that is new to it.
            self.notes.append(redacted(f"Left out: {part}. It failed with {error!r}."))
        return None


class _Verdict(NamedTuple):
    mood: str  # A class in the style sheet
    headline: str
    lines: list[str]


def report(run: Subject, output: StrPath = "report.html", *, quick: bool = False) -> Path:
    """Write one page about a run, which opens offline, and return its path.

        report(trainer, "report.html")

    `run` is a Trainer, built as for training, or a Run. With `quick`, the page shows only what
    was recorded, and the model is not run. It needs the extra `report`.
    """
    check_output(path := Path(output), store_of(run))
    page = report_page(run, quick=quick)
    with output_file(path) as file:
        file.write(page.encode())
    return path


def report_page(run: Subject, *, quick: bool = False) -> str:
    """One HTML file that needs no other."""
    chart, store = _chart_library(), store_of(run)
    journal, history = journal_of(store), History.read(store.path)
    config = redacted_config(store.read_config())
    spikes = spikes_of(store, journal)
    highest = sorted(spikes, key=lambda one: -one.rise)
    found = _Inquiries(notes=[gap] if (gap := unrecorded(journal)) else [])
    if quick or not len(journal):
        pass
    elif is_recording(config) and not can_rebuild(run):
        found.notes.append(with_script(store, f"Left out: {_BY_RUNNING}. For that", "report"))
    else:
        chosen = sorted(highest[:_MOST_EXPLAINED])
        found = found.attempt(_BY_RUNNING, ask, run, _inquire, found, chosen, spikes) or found
    if is_recording(config):  # Its loop was watched throughout.
        seen = [Finding(**one) for one in config["recording"].get("findings", ())]
        found.check = Report(seen) if seen else None
    evaluations = _evaluations(store, config)
    events = _events(history)
    at_a_step = "rewind" if is_recording(config) else "probe"
    marked = sorted(highest[:_MOST_MARKED])
    data = packed_curves(journal) | {
        "spikes": [[one.step, one.last] for one in marked],
        "events": [[step, kind] for step, kind, _ in events],
        "evaluations": [
            [k, v["loss"]] for k, v in evaluations.items() if v.get("loss") is not None
        ],
        "command": command_for(store, at_a_step, "--step", _STEP).split(_STEP, 1),
    }
    return render(
        "report.html",
        chart=chart,
        data=data,
        name=store.path.name,
        about=" on ".join(
            filter(None, [config.get("model"), ", ".join(config.get("problems", ()))])
        ),
        verdict=_verdict(store, journal, spikes, found),
        tiles=_tiles(journal, spikes, evaluations),
        found=found,
        spikes=marked,
        spike_count=len(spikes),
        explain_command=command_for(store, "explain", "--step", "N"),
        events=events,
        command=shlex.join(config.get("definition", {}).get("command", [])),
        settings=_settings(config),
        version=glassrun.__version__,
    )


def _chart_library() -> dict[str, str]:
    """uPlot's own files. The package around them is not imported, since it brings in IPython."""
    spec = importlib.util.find_spec("uplot") or import_extra("uplot", "report").__spec__
    assert spec and spec.origin
    folder = Path(spec.origin).parent / "static"
    files = {"script": "uPlot.iife.js", "style": "uPlot.min.css"}
    return {part: (folder / name).read_text("utf-8") for part, name in files.items()}


def _inquire(
    run: Subject, found: _Inquiries, chosen: list[Spike], spikes: list[Spike]
) -> _Inquiries:
    run = run if isinstance(run, Program) else trainer_of(run)
    if not is_recording(store_of(run).read_config()):
        found.check = found.attempt("the check", check, run)
    with replaying(run) as replay:
        for spike in chosen:
            part = f"the spike at step {spike.step}"
            if explanation := found.attempt(part, explain_spike, replay, spike, spikes):
                found.explanations.append(explanation)
        found.suspects = found.attempt("the suspects", rank_examples, replay)
        found.results = found.attempt("the results", results_of, replay)
    found.notes += replay.notes
    return found


def _evaluations(store: Store, config: dict[str, Any]) -> dict[int, dict[str, Any]]:
    hook = Monitor.parse(config["trainer"]["monitor"], config["trainer"]["hooks"]).hook
    steps = sorted(int(p.stem) for p in (store.path / hook).glob("*.json") if p.stem.isdigit())
    steps = steps[:: -(len(steps) // _MOST_EVALUATIONS + 1)][::-1]
    return {step: store.sound_results(hook, step) for step in steps}


def _events(history: History) -> list[tuple[int, str, str]]:
    """Each resume and fork: after which step, and what changed there."""
    events, forks = [], {fork.after: fork for fork in history.forks}
    for before, attempt in zip([None, *history.attempts], history.attempts, strict=False):
        changed = differences(before.settings, attempt.settings) if before else {}
        lines = [f"{name}: {old} → {new}" for name, (old, new) in changed.items()][:12]
        if fork := forks.get(attempt.after):
            skips = {"examples": fork.skip_examples, "steps": fork.skip_steps}
            skipped = [f"without the {k} {spans(v)[:200]}" for k, v in skips.items() if v]
            lines = [f"from {fork.parent}", *skipped, *lines]
        if fork or attempt.after:
            events.append((attempt.after, "fork" if fork else "resume", "; ".join(lines)))
    return events[-_MOST_MARKED:]


def _verdict(store: Store, journal: Entries, spikes: list[Spike], found: _Inquiries) -> _Verdict:
    steps = store.checkpoints.steps()
    ending = steps and read_json(store.checkpoints.path(steps[-1]) / STATE)["finished"]
    if ending and steps[-1] == len(journal):
        lines = [f"It ended at step {len(journal):,}: {ending['because']}."]
    else:
        state = "is training, and has reached" if store.has_trainer() else "has stopped at"
        lines = [f"It {state} step {len(journal):,}."]
    troubles, losses = [], journal["loss"][journal["step"] > 0]
    if len(losses) and not np.isfinite(losses[-1]):
        troubles.append("its last loss is not finite")
    elif len(losses) > 1:
        first, last = _ends(losses)
        lines.append(f"The loss went from {first:.4g} to {last:.4g}.")
        if not last < first:
            troubles.append("its loss did not fall")
    if spikes:
        troubles.append(
            f"its loss spiked {'once' if len(spikes) == 1 else f'{len(spikes):,} times'}"
        )
    for one in found.explanations:
        cause = {"state": "the state of training", "both": "both the data and the state"}
        blamed = f", through {len(one.examples)} of its examples" * bool(one.examples)
        lines.append(
            f"At step {one.step:,} the cause was {cause.get(str(one.cause), 'the data')}{blamed}."
        )
    if findings := found.check and found.check.findings:
        troubles.append(f"the check has {len(findings)} finding{'s' * (len(findings) > 1)}")
    if troubles:
        return _Verdict("trouble", f"Look closer: {' and '.join(troubles)}.", lines)
    if not len(losses):
        return _Verdict("unknown", "This run has no journal to judge.", lines)
    clean = ", and the check finds nothing wrong" * bool(found.check)
    return _Verdict("calm", f"The loss has no spike{clean}.", lines)


def _ends(losses: Any) -> tuple[float, float]:
    """The typical loss at the start of the run, and at its end."""
    count = max(1, min(50, len(losses) // 20))
    return float(np.nanmedian(losses[: min(count, 5)])), float(np.nanmedian(losses[-count:]))


def _tiles(journal: Entries, spikes: list[Spike], evaluations: dict[int, Any]) -> dict[str, str]:
    tiles = {"steps": f"{len(journal):,}", "spikes": f"{len(spikes):,}"}
    if len(losses := journal["loss"][np.isfinite(journal["loss"])]):
        tiles["training loss"] = f"{_ends(losses)[1]:.4g}"
    latest = evaluations[max(evaluations)] if evaluations else {}
    metrics = [(k, v) for k, v in latest.items() if isinstance(v, float) and "/" not in k]
    return tiles | {f"held-out {name}": f"{value:.4g}" for name, value in metrics[:3]}


def _settings(config: dict[str, Any]) -> dict[str, dict[str, str]]:
    groups: dict[str, dict[str, str]] = {}
    for name, value in flat_settings(config).items():
        group, _, rest = name.partition(".")
        own = groups.setdefault(group if rest else "run", {})
        if len(own) < _MOST_SETTINGS and value is not None:
            own[rest or name] = str(value)[:200]
    return {name: own for name, own in groups.items() if own}
