"""The files of a run, other than what is inside a checkpoint."""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glassrun._runs.checkpoints import RUN_FORMAT, Checkpoints
from glassrun._util.direction import lower_is_better
from glassrun._util.errors import GlassrunError
from glassrun._util.files import (
    TEMPORARY_SUFFIX,
    ProcessLock,
    StrPath,
    check_format,
    make_folder,
    read_json,
    write_json,
)


@dataclass(frozen=True)
class Monitor:
    """The metric that makes a checkpoint the best: `accuracy`, `eval/accuracy`, `min:eval/wer`."""

    hook: str
    metric: str
    sign: int

    @staticmethod
    def parse(text: str, hooks: Iterable[str] = ()) -> "Monitor":
        direction, _, name = text.partition(":") if text[:4] in ("min:", "max:") else ("", "", text)
        hook, slash, metric = name.partition("/")
        if not slash or hook not in ("eval", *hooks):
            hook, metric = "eval", name
        lower = direction == "min" or (not direction and lower_is_better(metric))
        return Monitor(hook, metric, -1 if lower else 1)

    def merit(self, results: Mapping[str, Any]) -> float:
        """Greater for better results, and least for none."""
        value = results.get(self.metric)
        return -math.inf if value is None or math.isnan(value) else float(self.sign * value)


class RunDirectory:
    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).absolute()
        self.assets = self.path / "assets"
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self._config_path = self.path / "run.json"
        self._lock = ProcessLock(self.path / ".lock")

    def exists(self) -> bool:
        return self._config_path.is_file()

    def read_config(self) -> dict[str, Any]:
        if not self.exists():
            raise GlassrunError(f"{self.path} is not a run directory: it has no run.json.")
        config = read_json(self._config_path)
        check_format(self._config_path, config.get("format"), RUN_FORMAT)
        return config

    def write_config(self, config: Mapping[str, Any]) -> None:
        write_json(self._config_path, {"format": RUN_FORMAT, **config})

    def claim(self, folders: Iterable[str]) -> None:
        """Become the one trainer of this run, which will write into `folders` as well."""
        if self.exists():
            self.read_config()
        for name in () if self.exists() else ("assets", "checkpoints", "train", *folders):
            taken = self.path / name
            if taken.exists() and (taken.is_file() or any(taken.iterdir())) and not self.exists():
                raise GlassrunError(
                    f"{self.path} is not a run directory, and {taken} holds files that a run "
                    "would mix with its own. Choose a new folder."
                )
        make_folder(self.path)
        # A watching evaluator holds the lock for an instant each time it looks for a trainer.
        for _ in range(10):
            if self._lock.acquire():
                return
            time.sleep(0.05)
        raise GlassrunError(
            f"Another trainer is running in {self.path}. Stop it, or choose another run directory. "
            "An unfinished iterate() in this process counts too, until it is closed."
        )

    def release(self) -> None:
        self._lock.release()

    def has_trainer(self) -> bool:
        probe = ProcessLock(self._lock.path)
        free = probe.acquire()
        probe.release()
        return not free

    def refuse_as_output(self, path: Path) -> None:
        own = (self._config_path, self.assets, self.checkpoints.folder)
        if any(path.resolve().is_relative_to(one.resolve()) for one in own):
            raise GlassrunError(
                f"{path} is among the run's settings, assets or checkpoints. Write it elsewhere."
            )

    def results_path(self, name: str, step: int) -> Path:
        return self.path / name / f"{step:08}.json"

    def read_results(self, name: str, step: int) -> dict[str, Any]:
        try:
            return read_json(self.results_path(name, step))
        except FileNotFoundError:
            return {}

    def write_results(self, name: str, step: int, results: Mapping[str, Any]) -> None:
        (self.path / name).mkdir(exist_ok=True)
        write_json(self.results_path(name, step), strict_json(results))

    def best_step(self, monitor: Monitor) -> int | None:
        """The retained checkpoint with the best results; the earliest of equals."""
        steps = self.checkpoints.steps()
        merits = {step: monitor.merit(self.read_results(monitor.hook, step)) for step in steps}
        best = max(merits, key=merits.__getitem__, default=None)
        return None if best is None or merits[best] == -math.inf else best

    def prune(self, keep: int | None, monitor: Monitor) -> None:
        if keep is not None:
            best = self.best_step(monitor)
            outdated = [step for step in self.checkpoints.steps()[:-keep] if step != best]
            self.checkpoints.remove(map(self.checkpoints.path, outdated))

    def clear_after(self, step: int, folders: Iterable[str]) -> None:
        """Remove what a killed trainer left behind, past the checkpoint that is resumed."""
        self.checkpoints.clear_after(step)
        for leftover in self.path.glob(f".run.json.*{TEMPORARY_SUFFIX}"):
            leftover.unlink()
        for name in folders:
            for path in (self.path / name).glob("*.json*"):
                number = path.name.lstrip(".").partition(".")[0]
                if len(number) >= 8 and number.isdigit() and int(number) > step:
                    path.unlink(missing_ok=True)


def strict_json(results: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so they become null."""
    return {name: value if math.isfinite(value) else None for name, value in results.items()}
