"""What a run directory holds of the steps that were taken."""

from pathlib import Path

from glassrun._core.journal import Entries, read_journal
from glassrun._runs.checkpoints import MODEL, STATE
from glassrun._runs.recorded import folders_of_processes, mean_loss
from glassrun._runs.retention import Earlier
from glassrun._runs.store import Store
from glassrun._util.files import read_json

WITHOUT_REPLAY = (
    "The curves in a report, `compare` and Run.load need no replay, and still work as they are."
)


def journal_of(store: Store) -> Entries:
    """An entry for every step that the run is known to have tried, the one that stopped it too."""
    store.read_config()  # It raises if there is no run.
    journal = read_journal(store.path, max(store.checkpoints.steps(), default=0))
    if others := [read_journal(one) for one in folders_of_processes(store.path)[1:]]:
        journal = journal[: min(map(len, [journal, *others]))].copy()
        journal["loss"] = mean_loss([one["loss"][: len(journal)] for one in (journal, *others)])
    if any((store.path / "nonfinite").glob(f"{len(journal) + 1:08}*")):
        journal = read_journal(store.path, len(journal) + 1)
        journal["step"][-1], journal["factor"][-1] = len(journal), journal["factor"][-2:][0] or 1
    return journal


def all_checkpoints(store: Store) -> dict[int, Path]:
    """By step, with the earlier ones that are kept for replays."""
    places = (Earlier(store.path), store.checkpoints)
    return {step: place.path(step) for place in places for step in place.steps()}


def weight_checksums(store: Store) -> dict[int, int]:
    """By step, for the checkpoints that hold all the weights in one file."""
    states = {step: read_json(path / STATE) for step, path in all_checkpoints(store).items()}
    whole = {k: v["checksums"] for k, v in states.items() if not v["left_out"]}
    return {step: checksums[MODEL] for step, checksums in whole.items() if MODEL in checksums}
