"""`history.json`: the settings of each attempt of a run, and what its forks left out."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from glassrun._runs.checkpoints import redacted_config
from glassrun._util.files import damaged, read_json, write_json
from glassrun._util.redaction import redacted

HISTORY = "history.json"


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One start of the trainer, which took the steps that follow `after`."""

    after: int
    settings: dict[str, Any]  # Its run.json
    # As the user's functions made them, in the form that `tensor_files.pack` gives.
    optimizers: str
    schedulers: str | None
    follows_an_end: bool  # Every hook ran on the step `after`, as they do when a run ends.
    epoch: int  # Where data with no state of its own began


def unpacked(structure: str) -> Any:
    """What was packed, given that it held no tensors."""
    kinds = {"dict": dict, "list": list, "tuple": tuple, "set": set, "bytes": bytes.fromhex}

    def decode(value: dict[str, Any]) -> Any:
        ((kind, content),) = value.items()
        return kinds[kind](content)  # type: ignore[operator]

    return json.loads(structure, object_hook=decode)


@dataclass(frozen=True, kw_only=True)
class Fork:
    """The run, or one that it descends from, left its `parent` after the step `after`.

    The skips hold from there on.
    """

    parent: str
    after: int
    skip_examples: list[int]
    skip_steps: list[int]


@dataclass
class History:
    attempts: list[Attempt] = field(default_factory=list)
    forks: list[Fork] = field(default_factory=list)  # The run's own is the last.

    @staticmethod
    def read(run_dir: Path) -> "History":
        path = run_dir / HISTORY
        remedy = "Restore it from a copy. Or delete it, and lose past settings and a fork's skips."
        if not path.is_file():
            return History()
        stored = read_json(path, remedy)
        try:
            attempts = stored["sittings" if "sittings" in stored else "attempts"]  # Format 2's name
            return History(
                [Attempt(**one) for one in attempts], [Fork(**f) for f in stored["forks"]]
            )
        except (KeyError, TypeError) as error:
            raise damaged(path, f"its entries are incomplete ({error})", remedy) from error

    def write(self, run_dir: Path) -> None:
        stored = asdict(self)
        for attempt in stored["attempts"]:
            attempt["settings"] = redacted_config(attempt["settings"])
        write_json(run_dir / HISTORY, stored | {"forks": redacted(stored["forks"])})

    def attempt_of(self, step: int) -> Attempt | None:
        """None for a step that was taken before runs had a history."""
        return next((one for one in reversed(self.attempts) if one.after < step), None)

    def until(self, step: int) -> "History":
        """The attempts that took the first `step` steps. All skips stay, the later ones too."""
        return History([one for one in self.attempts if one.after < step], list(self.forks))
