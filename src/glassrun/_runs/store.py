"""The files of a run: its lock, settings, results, and which checkpoints it keeps."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from glassrun._core.journal import JOURNAL
from glassrun._runs.checkpoints import CONFIG, RUN_FORMAT, Checkpoints, redacted_config
from glassrun._runs.history import HISTORY
from glassrun._runs.mirror import OWN_DATA, Mirror, location_of, taken_over
from glassrun._runs.monitor import Monitor
from glassrun._runs.own_files import are_numbers, results_in
from glassrun._runs.restart import TRACKING, Restart, delete_set_aside
from glassrun._runs.retention import EARLIER
from glassrun._util.errors import GlassrunError, log, option, warn
from glassrun._util.files import (
    DamagedFileError,
    StrPath,
    check_format,
    damaged,
    half_written_in,
    local_path,
    make_folder,
    read_json,
    url_in,
    write_json,
)
from glassrun._util.locks import ProcessLock, SharedLock


class Store:
    """A run directory, which is only read until a trainer has claimed it.

    `location` is its path or URL. For a URL, `path` is its copy in the local cache.
    """

    def __init__(self, path: StrPath, *, training: bool = False) -> None:
        self.mirror = Mirror(url, training=training) if (url := url_in(path)) else None
        self.path = self.mirror.path if self.mirror else local_path(path).absolute()
        self.location = url or str(self.path)
        self.poll_seconds = 1.0 if url else 0.1
        self.assets = self.path / "assets"
        self.own_data = f"{url.rstrip('/')}/{OWN_DATA}" if url else str(self.path / OWN_DATA)
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.tracking = self.path / TRACKING
        self._results: dict[int, dict[str, Any]] = {}  # What pruning has read
        self._config_path = self.path / CONFIG
        self._lock = SharedLock(self.path / ".lock")
        self._restart: Restart | None = None
        if not training:
            self.refresh()

    def exists(self) -> bool:
        return self._config_path.is_file()

    def read_config(self) -> dict[str, Any]:
        if not self.exists():
            raise GlassrunError(f"{self.location} is not a run directory: it has no run.json.")
        try:
            config = read_json(self._config_path)
            if self.checkpoints.steps() and "format" not in config:
                raise damaged(self._config_path, "it has no format number")
            check_format(self._config_path, config.get("format"), RUN_FORMAT)
            if not isinstance(config.get("trainer"), dict):
                raise damaged(self._config_path, "it lacks the trainer's settings")
        except DamagedFileError as error:
            raise DamagedFileError(f"{error} {self._config_remedy()}") from error
        if "problem" in config:  # Formats 1 and 2 left these two unsaid.
            config.setdefault("problems", [config["problem"]])
            config.setdefault("default_checkpoint", "best" if "fit" in config else "latest")
        return config

    def _config_remedy(self) -> str:
        if not (steps := self.checkpoints.steps()):
            return "The run has no checkpoint, so delete the folder and train again."
        newest = self.checkpoints.path(steps[-1])
        if self.mirror or (newest / CONFIG).is_file():
            return f"Copy {location_of(newest / CONFIG)} over it, and nothing is lost."
        return (
            f"Restore it from a copy, or start a new run with {option('warm_start', str(newest))}."
        )

    def write_config(self, config: Mapping[str, Any]) -> None:
        write_json(self._config_path, redacted_config(config))

    def claim(self, folders: Iterable[str]) -> None:
        """Become the one trainer of this run, which will write into `folders` as well."""
        if self.mirror:
            self._lock_or_refuse(self.mirror.claim)
        if self.exists():
            self.read_config()
        usual = ("assets", "checkpoints", "train", EARLIER, HISTORY, JOURNAL, TRACKING)
        for name in () if self.exists() else (*usual, *folders):
            taken = self.path / name
            # Another trainer may have begun the run since the last look.
            if taken.exists() and (taken.is_file() or any(taken.iterdir())) and not self.exists():
                raise GlassrunError(
                    f"{self.location} is not a run directory, and {taken} holds files that a run "
                    "would mix with its own. Choose a new folder."
                )
        if not self.mirror:
            make_folder(self.path)
            self._lock_or_refuse(self._lock.acquire)
        delete_set_aside(self.path)
        self.checkpoints.recover()
        Checkpoints(self.path / EARLIER).recover()

    def _lock_or_refuse(self, acquire: Callable[[], bool]) -> None:
        if not acquire():
            raise GlassrunError(
                f"Another trainer is running in {self.location}. Stop it, or choose another run "
                "directory. An unfinished iterate() in this process counts too, until it is closed."
            )

    def check_claim(self) -> None:
        if (self.mirror or self._lock).lease.is_lost:
            raise taken_over(self.location)

    def release(self) -> None:
        """A restart that was not confirmed is undone."""
        restart, self._restart = self._restart, None
        try:
            if restart:
                restart.put_back()
                log.info(f"The new run did not start, so the old one in {self.location} is kept.")
        finally:
            (self.mirror or self._lock).release()

    def has_trainer(self) -> bool:
        """While a bucket cannot be reached, it may have one."""
        if not self.mirror:
            return self._lock.is_taken()
        with suppress(OSError):
            return self.mirror.lease.is_taken()
        return True

    def refresh(self) -> None:
        """Bring the local copy of a run in a bucket up to date, if it can be."""
        try:
            if self.mirror:
                self.mirror.pull()
        except OSError as error:
            if not self.exists():
                raise
            warn(f"{error}. The copy in {self.path} is used, and may be behind.")

    def publish(self) -> None:
        """Send what someone other than its trainer has added to a run in a bucket."""
        if self.mirror:
            self.mirror.push()

    def results_path(self, name: str, step: int) -> Path:
        return self.path / name / f"{step:08}.json"

    def read_results(self, name: str, step: int) -> dict[str, Any]:
        path = self.results_path(name, step)
        remedy = f"Evaluate the checkpoint of step {step} again, or delete the file."
        try:
            results = read_json(path, remedy)
        except FileNotFoundError:
            return {}
        if not are_numbers(results.values()):
            raise damaged(path, "it holds more than numbers", remedy)
        return results

    def sound_results(self, name: str, step: int) -> dict[str, Any]:
        """For one who would write them anew: damaged results count as none."""
        try:
            return self.read_results(name, step)
        except DamagedFileError:
            return {}

    def write_results(self, name: str, step: int, results: Mapping[str, Any]) -> None:
        (self.path / name).mkdir(exist_ok=True)
        write_json(self.results_path(name, step), strict_json(results))

    def best_step(self, monitor: Monitor) -> int | None:
        """The retained checkpoint with the best results; the earliest of equals."""
        steps = self.checkpoints.steps()
        return monitor.best({step: self.read_results(monitor.hook, step) for step in steps})

    def prune(self, keep: int | None, monitor: Monitor, offer: Callable[[Path], None]) -> None:
        if keep is None or len(steps := self.checkpoints.steps()) <= keep:
            return
        old, results = set(steps[:-keep]), {}
        evaluated = {path.stem for path in (self.path / monitor.hook).glob("*.json")}
        for step in steps:
            try:
                # Each is read once, and again before it could be dropped: a watcher may rewrite it.
                stale = step in old or step not in self._results
                if stale and f"{step:08}" in evaluated:
                    self._results[step] = self.read_results(monitor.hook, step)
                results[step] = self._results.get(step, {})
            except DamagedFileError as error:
                warn(f"{error} Until then that checkpoint is kept, since it may be the best.")
        self._results = {step: one for step, one in results.items() if one}
        last_finite = next(filter(self.checkpoints.is_finite, reversed(steps)), None)
        outdated = (results.keys() & old) - {monitor.best(results), last_finite}
        for folder in map(self.checkpoints.path, sorted(outdated)):
            offer(folder)
            self.checkpoints.remove([folder])

    def clear_after(self, step: int, folders: Iterable[str]) -> None:
        """Remove what a killed trainer left behind, past the checkpoint that is resumed."""
        self.checkpoints.clear_after(step)
        results = [self.path / name for name in folders]
        for path in (path for folder in results for path in results_in(folder, after=step)):
            path.unlink(missing_ok=True)
        # An evaluator that is watching may be writing one just now.
        unwatched = [one for one in results if not ProcessLock(one / ".lock").is_taken()]
        for folder in (self.path, self.assets, self.path / "nonfinite", *unwatched):
            for leftover in half_written_in(folder):
                leftover.unlink(missing_ok=True)

    def begin_restart(self, hooks: Iterable[str]) -> None:
        """Set aside what the run has written. Whatever else is in its directory stays."""
        if self.mirror:
            self.mirror.is_paused = True
        self._restart = Restart(self.path, hooks)
        self._restart.set_aside()

    def confirm_restart(self) -> None:
        """Delete the run that was set aside, if any, now that the new one is under way."""
        if self._restart:
            self._restart = None
            delete_set_aside(self.path)
            if self.mirror:
                self.mirror.is_paused = False
                self.mirror.push_soon()


def checkpoint_folder(path: StrPath) -> Path:
    """The local folder for a checkpoint's path or URL."""
    if not (url := url_in(path)):
        return Path(path)
    run, found, name = url.rstrip("/").rpartition("/checkpoints/")
    return Store(run).checkpoints.folder / name if found else Store(url).path


def strict_json(results: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so they become null."""
    return {name: value if math.isfinite(value) else None for name, value in results.items()}
