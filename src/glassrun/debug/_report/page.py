"""Gathers what the report shows. A part that cannot be made gives way to the reason."""

import importlib.util
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import glassrun
from glassrun._checks.report import Finding, Report
from glassrun._core.program import Program, ask
from glassrun._core.spikes import Spike, blips_among
from glassrun._runs.checkpoints import redacted_config
from glassrun._runs.differences import differences, flat_settings
from glassrun._runs.history import History
from glassrun._runs.outputs import check_output
from glassrun._runs.past import journal_of
from glassrun._runs.recorded import is_recording
from glassrun._util.errors import GlassrunError, import_extra
from glassrun._util.files import StrPath, output_file
from glassrun._util.redaction import redacted
from glassrun.debug._check import check
from glassrun.debug._commands import command_for, with_script
from glassrun.debug._explain.episodes import spikes_of
from glassrun.debug._explain.explain import explain_spike, unrecorded
from glassrun.debug._explain.verdict import Explanation
from glassrun.debug._replay import Subject, can_rebuild, replaying, store_of, trainer_of
from glassrun.debug._report.curves import packed_curves
from glassrun.debug._report.results import Results, results_of, samples_of
from glassrun.debug._report.verdict import Evaluations, verdict_of
from glassrun.debug._shown import render, spans
from glassrun.debug._suspects import Suspects, rank_examples

_MOST_EXPLAINED, _MOST_MARKED, _MOST_SETTINGS = 5, 200, 1500
_BY_RUNNING = "all that takes running the model"
_STEP = "STEP-OF-THE-POINT"


@dataclass
class _Inquiries:
    """The parts that take running the model."""

    explanations: list[Explanation] = field(default_factory=list)
    check: Report | None = None
    suspects: Suspects | None = None
    results: Results | None = None
    samples: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def attempt(self, part: str, job: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return job(*arguments)
        except GlassrunError as error:
            self.notes.append(f"Left out: {part}. {error}")
        except Exception as error:  # The user's own code runs here, on input that is new to it.
            self.notes.append(redacted(f"Left out: {part}. It failed with {error!r}."))
        return None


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
    leaps = spikes_of(store, journal)
    blips = set(blips_among(leaps, journal))
    spikes = [one for one in leaps if one not in blips]
    highest = sorted(spikes, key=lambda one: -one.rise)
    found = _Inquiries(notes=[gap] if (gap := unrecorded(journal)) else [])
    if quick or not len(journal):
        pass
    elif is_recording(config) and not can_rebuild(run):
        found.notes.append(with_script(store, f"Left out: {_BY_RUNNING}. For that", "report"))
    else:
        chosen = sorted(highest[:_MOST_EXPLAINED])
        found = found.attempt(_BY_RUNNING, ask, run, _inquire, found, chosen, leaps) or found
    if is_recording(config):  # Its loop was watched throughout.
        seen = [Finding(**one) for one in config["recording"].get("findings", ())]
        found.check = Report(seen) if seen else None
    evaluations = Evaluations(store, journal)
    rises = {one.step: one.rise for one in spikes}
    found.explanations.sort(key=lambda one: -rises[one.step or 0])
    events = _events(history)
    at_a_step = "rewind" if is_recording(config) else "probe"
    marked = sorted(highest[:_MOST_MARKED])
    data = packed_curves(journal) | {
        "spikes": [[one.step, one.last] for one in marked],
        "events": [[step, kind] for step, kind, _ in events],
        "evaluations": evaluations.losses,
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
        verdict=verdict_of(
            store, journal, spikes, evaluations, found.explanations, found.check, found.results
        ),
        blip_count=len(blips),
        why_command=command_for(
            store, "why", "--example", found.results and found.results.worst_number
        ),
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
            part, suffix = f"the spike at step {spike.step}", f"-fork-{spike.step}"
            if explanation := found.attempt(part, explain_spike, replay, spike, spikes, suffix):
                found.explanations.append(explanation)
        found.suspects = found.attempt("the suspects", rank_examples, replay)
        found.results = found.attempt("the held-out results", results_of, replay)
        found.samples = found.attempt("the samples", samples_of, replay) or []
    found.notes += replay.notes
    return found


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


def _settings(config: dict[str, Any]) -> dict[str, dict[str, str]]:
    groups: dict[str, dict[str, str]] = {}
    for name, value in flat_settings(config).items():
        group, _, rest = name.partition(".")
        own = groups.setdefault(group if rest else "run", {})
        if len(own) < _MOST_SETTINGS and value is not None:
            own[rest or name] = str(value)[:200]
    return {name: own for name, own in groups.items() if own}
