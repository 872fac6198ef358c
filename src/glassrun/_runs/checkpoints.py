"""A run's checkpoints on disk: each one whole and checksummed, or absent."""

import json
import re
import shutil
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from glassrun._runs.tensor_files import file_checksum, write_file
from glassrun._util.errors import GlassrunError, warn
from glassrun._util.files import TEMPORARY_SUFFIX, check_format, read_json, sync_directory

RUN_FORMAT = 1
STATE = "state.json"
MODEL = "model.safetensors"
AVERAGE = "average.safetensors"
OPTIMIZER = "optimizer.safetensors"
HOOKS = "hooks.safetensors"


class DamagedCheckpointError(GlassrunError):
    pass


def write_checkpoint(
    folder: Path, state: Mapping[str, Any], files: Mapping[str, Iterator[Any]]
) -> None:
    """Write `files` and `state` under a temporary name, which becomes `folder` once synced."""
    staging = folder.with_name(f".{folder.name}{TEMPORARY_SUFFIX}")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir(parents=True)
        checksums = {name: write_file(staging / name, chunks) for name, chunks in files.items()}
        state = {"format": RUN_FORMAT, **state, "checksums": checksums}
        text = json.dumps({**state, "checksum": _state_checksum(state)}, indent=2)
        write_file(staging / STATE, iter([text.encode()]))
        sync_directory(staging)
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    sync_directory(folder.parent)


def verified_state(folder: Path, only: Collection[str] | None = None) -> dict[str, Any]:
    """A checkpoint's state, once its files (or `only` those) have matched their checksums."""
    try:
        try:
            state = read_json(folder / STATE)
        except GlassrunError as error:
            raise DamagedCheckpointError(str(error)) from error
        if isinstance(state.get("format"), int):
            check_format(folder / STATE, state["format"], RUN_FORMAT)
        if state.pop("checksum", None) != _state_checksum(state):
            raise DamagedCheckpointError(f"{folder / STATE} is damaged: its checksum is wrong.")
        for name, checksum in state["checksums"].items():
            if (only is None or name in only) and file_checksum(folder / name) != checksum:
                raise DamagedCheckpointError(f"{folder / name} is damaged: its checksum is wrong.")
    except FileNotFoundError as error:
        if not folder.exists():
            raise
        raise DamagedCheckpointError(f"{folder} is damaged: {error.filename} is gone.") from error
    return state


def _state_checksum(state: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())


class Checkpoints:
    """The folder `checkpoints/` of a run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"{step:08}"

    def steps(self) -> list[int]:
        names = [path.name for path in self.folder.iterdir()] if self.folder.is_dir() else []
        return sorted(int(name) for name in names if re.fullmatch(r"\d{8}|[1-9]\d{8,}", name))

    def newest_sound(self, only: Collection[str] | None = None) -> int | None:
        """The newest step whose checksums hold, or None if there is no checkpoint at all."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                verified_state(self.path(step), only)
            except DamagedCheckpointError as error:
                if step == steps[0]:
                    raise GlassrunError(f"{error} No earlier checkpoint is left to use.") from error
                warn(f"{error} Using the checkpoint before it.")
            else:
                return step
        return None

    def clear_after(self, step: int) -> None:
        """Remove half-written checkpoints, and set aside the damaged ones that follow `step`."""
        for leftover in self.folder.glob(f".*{TEMPORARY_SUFFIX}"):
            shutil.rmtree(leftover)
        for damaged in (self.path(later) for later in self.steps() if later > step):
            shutil.rmtree(damaged.with_suffix(".damaged"), ignore_errors=True)
            damaged.rename(damaged.with_suffix(".damaged"))

    def remove(self, checkpoints: Iterable[Path]) -> None:
        for path in checkpoints:
            if (path / STATE).is_file():
                # The rename comes first, so that no reader ever finds half a checkpoint.
                shutil.rmtree(path.rename(self.folder / f".{path.name}.pruned{TEMPORARY_SUFFIX}"))
