"""What a recording alone says about a spike, when its script is not at hand."""

import numpy as np

from glassrun._core.journal import Entries
from glassrun._core.spikes import LEVEL_STEPS, Spike
from glassrun._runs.recorded import examples_of_step
from glassrun._runs.store import Store
from glassrun.debug._commands import command_for
from glassrun.debug._explain.trials import RAISED
from glassrun.debug._explain.verdict import Explanation, what_happened
from glassrun.debug._shown import first_few


def from_journal(store: Store, journal: Entries, step: int, spike: Spike | None) -> Explanation:
    entry, before = journal[step - 1], journal[max(0, step - 1 - LEVEL_STEPS) : max(1, step - 1)]
    summary = f"Step {step} is calm: its loss of {entry['loss']:.4g} is no spike."
    if spike:
        summary = f"At step {spike.step} {what_happened(spike, journal)}."
    usual_norm, usual_rate = np.median(before["gradient_norm"]), before["rate"][0]
    evidence = [
        f"The gradient's norm was {entry['gradient_norm']:.4g}, and {usual_norm:.4g} before."
    ]
    if entry["rate"] > RAISED * usual_rate:
        evidence.append(
            f"The learning rate had risen from {usual_rate:.3g} to {entry['rate']:.3g}."
        )
    if examples := examples_of_step(store.path, step):
        evidence.append(f"The batch held the examples {first_few(examples, 32)}.")
    return Explanation(
        step=step,
        cause=None if spike else "none",
        summary=summary,
        evidence=evidence,
        command=command_for(store, "explain", "--step", step),
        _advice="A run directory never starts a script. To test the causes, give it the script:",
    )
