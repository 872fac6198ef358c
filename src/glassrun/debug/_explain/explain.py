"""`explain`: why the loss leapt."""

import numpy as np

from glassrun._core.journal import Entries
from glassrun._core.program import ask
from glassrun._core.spikes import NOISE_STEPS, Spike
from glassrun._runs.past import journal_of
from glassrun._runs.recorded import is_recording
from glassrun._util.errors import GlassrunError, option
from glassrun.debug._examples import Viewer
from glassrun.debug._explain.episodes import spikes_of
from glassrun.debug._explain.from_journal import from_journal
from glassrun.debug._explain.verdict import Explanation, Inquiry, hardest
from glassrun.debug._measure import row_figures
from glassrun.debug._replay import (
    Replay,
    Subject,
    can_rebuild,
    checked_step,
    entry_of,
    replaying,
    store_of,
)
from glassrun.debug._shown import first_few

_MOST_SPIKES_LISTED = 20
_STEPS_AFTER = 20  # Enough to see where a spike ends


def explain(run: Subject, step: int | None = None) -> Explanation:
    """Say what caused a spike in a run's loss, and how to avoid it.

        print(explain(trainer))

    `run` is a Trainer, built as for training, or the Run of a registered model. The highest spike
    is explained, unless you pass a `step`. To test each possible cause, the steps around the spike
    are replayed: once without the examples that look unusual, and once with the learning rate or
    the optimizer's moments held as they were before. The run directory is left as it is.
    """
    journal = journal_of(store := store_of(run))
    spikes, notes = spikes_of(store, journal), []
    if step is None and (gap := unrecorded(journal)):
        notes.append(f"{gap} To look at one of those, give it as {option('step')}.")
        if not journal["step"].any():
            raise GlassrunError(notes[0])
    if step is None and not spikes:
        summary = f"The run is calm: its loss has no spike in {np.count_nonzero(journal['step'])}"
        return Explanation(step=None, cause="none", summary=f"{summary} steps.", notes=notes)
    if is_recording(store.read_config()) and not can_rebuild(run):
        highest = max(spikes, key=lambda one: one.rise).step if step is None else step
        step = checked_step(store, len(journal), highest)
        spike = next((one for one in spikes if one.step <= step <= one.last), None)
        found = from_journal(store, journal, spike.step if spike else step, spike)
        found.spikes = [one.step for one in spikes]
        return found
    return ask(run, _by_experiment, step, spikes, notes)


def _by_experiment(
    run: Subject, step: int | None, spikes: list[Spike], notes: list[str]
) -> Explanation:
    journal = journal_of(store := store_of(run))
    with replaying(run) as replay:
        if step is None:
            step = max(spikes, key=lambda one: one.rise).step
        else:
            step = replay.check_step(step)
            spikes = spikes_of(store, journal := _filled_around(replay, step))
        if spike := next((one for one in spikes if one.step <= step <= one.last), None):
            found = explain_spike(replay, spike, spikes)
        else:
            found = _ordinary(replay, step, float(journal["loss"][step - 1]))
    found.step, found.spikes = step, [one.step for one in spikes]
    if others := [one.step for one in spikes if one is not spike]:
        listed = first_few(others, _MOST_SPIKES_LISTED)
        notes.append(f"The loss {'also ' if spike else ''}spikes at {listed}.")
    found.notes = notes + replay.notes
    return found


def explain_spike(
    replay: Replay, spike: Spike, spikes: list[Spike], suffix: str = "-fork"
) -> Explanation:
    before = max((one.last for one in spikes if one.last < spike.step), default=0)
    return Inquiry(replay, spike, not_before=before).explanation(suffix)


def unrecorded(journal: Entries) -> str | None:
    if not len(missing := np.flatnonzero(journal["step"] == 0)):
        return None
    return (
        f"The journal lacks {len(missing)} steps, from {missing[0] + 1} to {missing[-1] + 1}: it "
        "is cut, or they were taken by release 0.1. Spikes there cannot be seen."
    )


def _filled_around(replay: Replay, step: int) -> Entries:
    """What the journal lacks near a step is found again by replaying."""
    journal, first = replay.journal.copy(), max(0, step - 1 - NOISE_STEPS)
    if not journal["step"][first : step + _STEPS_AFTER].all():
        replay.seek(first)
        while replay.number < min(replay.last, step + _STEPS_AFTER):
            result = replay.advance()
            journal[replay.number - 1] = entry_of(replay.number, result)
    return journal


def _ordinary(replay: Replay, step: int, loss: float) -> Explanation:
    replay.seek(step - 1)
    batch = replay.batch()
    shown = hardest(Viewer(replay.program.setup), batch, row_figures(replay.program, batch))
    replay.peek()
    summary = f"Step {step} is calm: its loss of {loss:.4g} is no spike."
    if batch.skipped:
        summary = f"A fork skipped step {step}, so its loss of {loss:.4g} did no harm."
    caption = "Its hardest examples:"
    return Explanation(step=step, cause="none", summary=summary, _caption=caption, _shown=shown)
