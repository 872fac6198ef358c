"""The spikes that call for an explanation, given what else is known of the run."""

import numpy as np

from glassrun._core.journal import Entries
from glassrun._core.spikes import LEVEL_STEPS, Spike, find_spikes
from glassrun._runs.history import History
from glassrun._runs.store import Store


def spikes_of(store: Store, journal: Entries) -> list[Spike]:
    journal, history = journal.copy(), History.read(store.path)
    broken = ~np.isfinite(journal["gradient_norm"])
    for index in np.flatnonzero(broken & (journal["step"] > 0)).tolist():
        attempt = history.attempt_of(index + 1)
        # In float16 a gradient overflows as a matter of course, so there the loss alone tells.
        if attempt and attempt.settings["trainer"].get("precision") == "float16":
            journal["applied"][index] = 1
        else:
            journal["loss"][index] = np.nan
    skipped = [n - 1 for fork in history.forks for n in fork.skip_steps if n <= len(journal)]
    journal["step"][skipped] = 0
    spikes: list[Spike] = []
    for spike in find_spikes(journal):
        if spikes and _is_aftermath(spike, first := spikes[-1]):
            spikes[-1] = first._replace(last=spike.last, peak=max(first.peak, spike.peak))
        else:
            spikes.append(spike)
    return spikes


def _is_aftermath(spike: Spike, first: Spike) -> bool:
    """The loss had not come down from the first, so no calm weights lie between the two."""
    is_soon = spike.step - first.last <= LEVEL_STEPS
    return is_soon and spike.level > first.limit and bool(np.isfinite(spike.peak))
