"""The few lines with which a recording ends."""

import math
import shlex
import textwrap

import numpy as np

from glassrun._checks.report import Finding
from glassrun._core.spikes import Spike, find_spikes
from glassrun._recording.record.recording import Recording
from glassrun._runs.past import journal_of
from glassrun._util.errors import GlassrunError
from glassrun._util.redaction import redacted

_MOST_SPIKES = 3


def without_steps(backwards: int, failures: list[Exception]) -> list[str]:
    if failures:
        return [f"Nothing was recorded. {_failure(failures[0])}"]
    seen = f"called backward {backwards:,} times, but " if backwards else ""
    return [
        f"Nothing was recorded: the script {seen}took no step with a torch.optim optimizer.",
        "If it trains in processes that it starts itself, launch it with torchrun instead: "
        "torchrun --nproc-per-node 2 -m glassrun record ...",
    ][: 1 if backwards else 2]


def lines(
    run: Recording,
    findings: list[Finding],
    ending: str | None,
    failures: list[Exception],
    has_stopped: bool,
) -> list[str]:
    """The first process speaks for all, but for their failures."""
    effect = f"The recording stops at step {run.last:,}" if has_stopped else "Faults may be missed"
    said = [f"{effect}. {_failure(one)}" for one in failures[:1]]
    if run.snapshots.failure:
        said.append(f"Some snapshots are missing. {_failure(run.snapshots.failure)}")
    if run.place.rank:
        return [f"Process {run.place.rank}: {line}" for line in said]
    given = run.request.run_dir
    run_dir = (
        f"{given.rstrip('/')}{run.opened.suffix}" if given != "." else run.opened.store.location
    )
    said = [_summary(run, run_dir, ending), *said]
    if run.opened.suffix and not run.opened.after:
        said.append(f"{given} was taken, and is as it was.")
    is_alone = run.place.size == 1
    spikes = run.curves.spikes if is_alone else find_spikes(journal_of(run.opened.store))
    said += [*_limits(run), *_spikes(spikes)]
    said += [
        textwrap.fill(str(one), 90, subsequent_indent="  ", break_on_hyphens=False)
        for one in findings
    ]
    return [*said, f"Next: {shlex.join(redacted(_next_command(run, run_dir, bool(spikes))))}"]


def _summary(run: Recording, run_dir: str, ending: str | None) -> str:
    after, losses = run.opened.after, run.curves.recent["loss"]
    steps = (
        f"steps {after + 1:,} to {run.last:,}"
        if after
        else f"{run.last:,} step{'s' * (run.last != 1)}"
    )
    text = f"Recorded {steps} in {run_dir}"
    text += f", where the script had resumed from step {after:,}." if after else "."
    if len(losses) > 1:
        last = np.median(losses[-max(1, min(20, len(losses) // 5)) :])
        text += f" The loss went from {losses[0]:.4g} to about {last:.2g}."
    return text + (f" Then the script {ending}." if ending else "")


def _limits(run: Recording) -> list[str]:
    if run.limit:
        return [
            f"Only the journal and the curves were kept, since {run.limit}. "
            "No step can be replayed."
        ]
    if size := run.snapshots.too_large:
        return [
            f"The state, of {size / 1e9:.3g} GB, does not fit in --earlier-gb, so a replay must "
            "take every step from the first."
        ]
    return []


def _spikes(spikes: list[Spike]) -> list[str]:
    said = [
        f"The loss was not finite at step {one.step:,}." for one in spikes if math.isinf(one.peak)
    ]
    finite = sorted((one for one in spikes if math.isfinite(one.peak)), key=lambda one: -one.rise)
    places = [f"at step {one.step:,} (from {one.level:.3g} to {one.peak:.3g})" for one in finite]
    if places:
        more = f", and {len(places) - _MOST_SPIKES:,} more times" * (len(places) > _MOST_SPIKES)
        said.insert(0, f"The loss spiked {', '.join(places[:_MOST_SPIKES])}{more}.")
    return said[: 1 + bool(places)]


def _next_command(run: Recording, run_dir: str, has_spiked: bool) -> list[str]:
    if run.limit:
        return ["glassrun", "report", "--run-dir", run_dir]
    words = run.config["recording"]["command"]
    if has_spiked:
        return ["glassrun", "explain", "--run-dir", run_dir, *words]
    return ["glassrun", "rewind", "--run-dir", run_dir, "--step", str(run.last), *words]


def _failure(error: Exception) -> str:
    if isinstance(error, GlassrunError):
        return str(error)
    return f"The recorder failed with {error!r}, which did not affect the training."
