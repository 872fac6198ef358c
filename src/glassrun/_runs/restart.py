"""Sets a run aside for a restart, so that it can be put back if the new one fails to start."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from glassrun._core.journal import JOURNAL
from glassrun._data.own_files import asset_files
from glassrun._runs.checkpoints import CONFIG, Checkpoints
from glassrun._runs.history import HISTORY
from glassrun._runs.own_files import checkpoint_files, records_of_steps
from glassrun._runs.retention import EARLIER
from glassrun._util.files import TEMPORARY_SUFFIX
from glassrun._util.folders import swap

TRACKING = "tracking.json"
_ASIDE = f".restart{TEMPORARY_SUFFIX}"


def aside(path: Path) -> Path:
    """Each folder holds its own, since it may be a link to another file system."""
    return path.parent / _ASIDE / path.name


def delete_set_aside(run_dir: Path) -> None:
    assets = aside((run_dir / "assets").resolve())
    for folder in (run_dir / _ASIDE, assets.parent, *run_dir.glob(f"*/{_ASIDE}")):
        shutil.rmtree(folder, ignore_errors=True)


class Restart:
    """Checkpoints go first and come back last, so that a kill leaves none without its run."""

    def __init__(self, run_dir: Path, hooks: Iterable[str]) -> None:
        self._run_dir, self._hooks = run_dir, set(hooks)
        self._checkpoints: list[Path] = []
        self._files: list[Path] = []
        self._is_aside = False

    def set_aside(self) -> None:
        for folder in self._own_checkpoints():
            swap(folder, None, checkpoint_files, keep_as=aside(folder))
            self._checkpoints.append(folder)
        # run.json stays until it is replaced: without it, the folder would not be a run.
        (self._run_dir / _ASIDE).mkdir(exist_ok=True)
        shutil.copy2(config := self._run_dir / CONFIG, aside(config))
        self._files.append(config)
        for path in self._own_files():
            self._aside(path).parent.mkdir(parents=True, exist_ok=True)
            path.rename(self._aside(path))
            self._files.append(path)
        self._is_aside = True

    def put_back(self) -> None:
        if self._is_aside:  # Then all that is here is the new run's.
            for folder in self._own_checkpoints():
                swap(folder, None, checkpoint_files)
            for path in self._own_files():
                path.unlink()
        if aside(assets := (self._run_dir / "assets").resolve()).exists():
            swap(assets, aside(assets), asset_files)
        for path in self._files:
            self._aside(path).replace(path)
        for folder in reversed(self._checkpoints):
            swap(folder, aside(folder), checkpoint_files)
        delete_set_aside(self._run_dir)

    def _aside(self, file: Path) -> Path:
        top, *rest = file.relative_to(self._run_dir).parts
        return Path(self._run_dir, top, _ASIDE, *rest) if rest else aside(file)

    def _own_checkpoints(self) -> list[Path]:
        places = (Checkpoints(self._run_dir / name) for name in (EARLIER, "checkpoints"))
        return [folder for place in places for folder in place.all()]

    def _own_files(self) -> list[Path]:
        named = (self._run_dir / name for name in (HISTORY, JOURNAL, TRACKING))
        return [*records_of_steps(self._run_dir, self._hooks), *filter(Path.is_file, named)]
