"""Whether a replay is the run, and if it is not, the likely reasons."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from glassrun._core.journal import Entries, entries_of
from glassrun._runs.differences import differences
from glassrun._training.recorder import Row
from glassrun._util.errors import GlassrunError

_DIGESTS = ("data.sample", "data.fingerprint", "rows")
_REASONS = {
    _DIGESTS: "the data holds other rows",
    ("model.", "code.model"): "the model has changed",
    ("code.loss",): "the code of the loss has changed",
    ("code.script", "code.revision"): "the script or its revision has changed",
    ("versions.",): "the libraries have other versions",
    ("device",): "this is other hardware",
    ("optimizers",): "the optimizer is of another kind",
    ("processes",): "there is another number of processes",
    ("trainer.parallel",): "the shards have been joined, which rounds differently",
}
WITHOUT_REPLAY = (
    "The curves in a report, `compare` and Run.load need no replay, and still work as they are."
)


class Fidelity:
    """`parted` says how the first step that missed the journal's figures did so."""

    def __init__(self) -> None:
        self.parted: str | None = None
        self.unchecked: list[int] = []
        self.changed: dict[str, list[Any]] = {}
        self.missing_hooks: set[str] = set()

    @property
    def exact(self) -> bool | None:
        return False if self.parted else None if self.unchecked else True

    def compare_settings(self, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        changed = differences(then, now)
        # Release 0.1 took no digest of rows, and a run may have begun with fewer sources.
        changed = {k: v for k, v in changed.items() if not (k.startswith(_DIGESTS) and None in v)}
        self.changed |= changed
        self.missing_hooks |= set(then["trainer"]["hooks"]) - set(now["trainer"]["hooks"])
        other_batches = [
            f"{name} was {old!r} and is {new!r}"
            for name, (old, new) in changed.items()
            if name.startswith("data.")
            and not name.startswith(_DIGESTS)
            and name[5:] in then["data"]
        ]
        if other_batches:
            raise GlassrunError(
                f"The data has changed, so the run's batches cannot be made again: "
                f"{'; '.join(other_batches)}. Give it the data that it had. {WITHOUT_REPLAY}"
            )

    def compare_step(self, row: Row, journal: Entries) -> None:
        number = row[0]
        if number > len(journal) or not journal["step"][number - 1]:
            self.unchecked.append(number)
            return
        replayed = entries_of([(number, *map(float, row[1:3]), 0, 0, 0, 0)])[0]
        if np.isnan(journal["rate"][number - 1]) and not np.isfinite(replayed["gradient_norm"]):
            return  # The step that stopped a run left no figures, and has failed again.
        for name in ("loss", "gradient_norm"):
            was, now = journal[name][number - 1], replayed[name]
            if not self.parted and was != now and (np.isfinite(was) or np.isfinite(now)):
                self.parted = (
                    f"at step {number} the {name.replace('_', ' ')} was {was:.9g}, "
                    f"and is now {now:.9g}"
                )

    def difference(self) -> str:
        reasons = [
            reason
            for prefixes, reason in _REASONS.items()
            if any(name.startswith(prefixes) for name in self.changed)
        ]
        reasons += [f"the hook {name!r} is gone" for name in sorted(self.missing_hooks)]
        why = f"Since then, {'; '.join(reasons)}." if reasons else _NO_KNOWN_REASON
        return f"The replay does not reproduce the run: {self.parted}. {why}"

    def doubt(self) -> str | None:
        if self.parted:
            return (
                f"{self.difference()} What follows describes the replay. The weights are still the "
                "run's own at a step that directly follows a checkpoint."
            )
        if any(name.startswith(_DIGESTS) for name in self.changed):
            return (
                "The data holds other rows than it did in training, so other steps may not replay "
                "as they ran. Give the run the data that it had, to be sure."
            )
        return None


_NO_KNOWN_REASON = (
    "No recorded setting explains that. Look for changed code or rows, a loop over iterate() that "
    "changes the model, a hook that keeps state without a state_dict, a random generator of your "
    "own, or kernels that are not deterministic."
)
