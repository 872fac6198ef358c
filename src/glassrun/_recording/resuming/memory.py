"""What a script had at its first step and at each checkpoint, as small files in the run."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from glassrun._core.journal import read_journal
from glassrun._recording.resuming.readings import Stream
from glassrun._runs.recorded import SAVES, Recorded, saved_steps

WATCHED_STEPS = 50
_MOST_SAVES = 200


@dataclass
class Reading:
    """What a script has at one moment."""

    rate: float | None = None
    schedulers: dict[str, dict[str, Any]] = field(default_factory=dict)
    generators: dict[str, Stream] = field(default_factory=dict)
    optimizers: list[tuple[str, dict[str, int]]] = field(default_factory=list)
    scaler: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.generators = {name: Stream(*one) for name, one in self.generators.items()}


class Row(NamedTuple):
    loss: float
    rate: float
    data: float
    examples: list[int] | None


@dataclass
class Save:
    step: int
    attempt_after: int = 0  # The step from which the attempt that saved had itself resumed
    is_within_an_epoch: bool = False
    saved: Reading | None = None  # As the script wrote the checkpoint
    following: Reading | None = None  # At the next step, if the script lived to take it
    later: list[Row] | None = None  # The steps that the first resume from here wrote over

    def __post_init__(self) -> None:
        self.saved, self.following = (
            Reading(**one) if isinstance(one, dict) else one for one in (self.saved, self.following)
        )
        self.later = self.later and [Row(*one) for one in self.later]


class Memory:
    def __init__(self, run_dir: Path, step: int) -> None:
        """The checkpoints after `step` belong to steps that are now taken again."""
        self._folder, self._steps = run_dir / SAVES, saved_steps(run_dir)
        self._folder.mkdir(parents=True, exist_ok=True)
        while self._steps and self._steps[-1] > step:
            self._path(self._steps.pop()).unlink()

    def first(self) -> Reading:
        return Reading(**self._read("first"))

    def keep_first(self, reading: Reading) -> None:
        self._write("first", reading)

    def resumed(self, step: int, replaced: Path | None) -> Save:
        """A mended script that resumes here again is held to the same steps as the faulty one."""
        save = Save(**self._read(step) or {"step": step})
        if save.later is None:
            save.later = _steps_after(step, replaced)
            self.keep(save)
        return save

    def keep(self, save: Save) -> None:
        self._write(save.step, save)
        if save.step not in self._steps:
            self._steps.append(save.step)
        while len(self._steps) > _MOST_SAVES:
            self._path(self._steps.pop(0)).unlink(missing_ok=True)

    def _path(self, name: int | str) -> Path:
        return self._folder / f"{name}.json"

    def _read(self, name: int | str) -> dict[str, Any]:
        try:
            return dict(json.loads(self._path(name).read_bytes()))
        except (FileNotFoundError, ValueError):
            return {}

    def _write(self, name: int | str, value: Reading | Save) -> None:
        """Whole if the process is killed. It is not worth a wait for the disk."""
        partial = self._folder / "partial"
        partial.write_text(json.dumps(asdict(value)))
        partial.replace(self._path(name))


def _steps_after(step: int, folder: Path | None) -> list[Row]:
    if folder is None:
        return []
    past = Recorded(folder)
    entries = read_journal(folder)[step : min(past.last, step + WATCHED_STEPS)]
    return [
        Row(one["loss"].item(), one["rate"].item(), past.marks["data"][n].item(), past.examples(n))
        for n, one in enumerate(entries, step + 1)
    ]
