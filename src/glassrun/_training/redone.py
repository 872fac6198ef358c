"""Holds the steps that a resume takes again against what the journal has of their first time."""

from collections.abc import Mapping
from typing import Any

from glassrun._core.journal import Entries, describe_change, first_difference
from glassrun._runs.differences import reasons_to_differ
from glassrun._training.options import replayed_settings
from glassrun._util.errors import warn

_LENGTHS = ("steps", "epochs")


class RedoneSteps:
    """`journal` ends with the last such step. `changed` names the settings that now differ."""

    def __init__(self, journal: Entries, changed: Mapping[str, Any]) -> None:
        self._journal, self._changed = journal, changed

    def compare(self, entries: Entries) -> None:
        first = self._journal[entries["step"][0] - 1 :][: len(entries)]
        if not (found := first_difference(first, entries[: len(first)])):
            return
        self._journal, (place, names) = self._journal[:0], found
        if not self._is_meant(names[0]):
            warn(
                "This resume is not exact. It takes again the steps since the checkpoint, and "
                f"{describe_change(first[place], entries[place], names[0])}. "
                f"{reasons_to_differ(self._changed)}"
            )

    def _is_meant(self, figure: str) -> bool:
        """Whether the user has changed a setting that steers. A new length moves only the rate."""
        steering = ["hparams.", "optimizer.", "mixture", "processes", "trainer.hooks"]
        steering += [f"trainer.{name}" for name in replayed_settings()]
        steering += ["schedule"] if figure == "rate" else []
        changed = (k for k in self._changed if figure == "rate" or not k.endswith(_LENGTHS))
        return any(name.startswith(tuple(steering)) for name in changed)
