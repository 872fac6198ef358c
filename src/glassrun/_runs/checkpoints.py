"""A run's checkpoints on disk: each one whole and checksummed, or absent."""

import json
import re
import shutil
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from glassrun._runs.mirror import STATE, mirror_of
from glassrun._runs.own_files import STEP, checkpoint_files
from glassrun._runs.tensor_files import file_checksum, write_file
from glassrun._util.errors import GlassrunError, warn
from glassrun._util.files import (
    TEMPORARY_SUFFIX,
    DamagedFileError,
    check_format,
    damaged,
    read_json,
    sync_directory,
)
from glassrun._util.folders import REPLACED, recover, staging_of, swap
from glassrun._util.redaction import redacted

RUN_FORMAT = 3
MODEL = "model.safetensors"
AVERAGE = "average.safetensors"
OPTIMIZER = "optimizer.safetensors"
PARTS = "hooks.safetensors"
CONFIG = "run.json"


class Checkpoint(NamedTuple):
    folder: Path
    state: dict[str, Any]  # Its state.json

    def holds(self, file: str) -> bool:
        return any(_whole_name(name) == file for name in self.state["checksums"])


def redacted_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A `run.json` as it may be stored or shown. That of an older run may hold secrets."""
    # The keys of these are the names of problems and sources, which may be any word.
    of_the_data = ("data", "mixture", "rows")
    return {name: one if name in of_the_data else redacted(one) for name, one in config.items()}


def write_checkpoint(
    folder: Path, state: Mapping[str, Any], files: Mapping[str, Iterator[Any]]
) -> None:
    shutil.rmtree(staging_of(folder), ignore_errors=True)
    try:
        commit(folder, state, write_files(folder, files))
    finally:
        shutil.rmtree(staging_of(folder), ignore_errors=True)


def write_files(folder: Path, files: Mapping[str, Iterator[Any]]) -> dict[str, int]:
    """Write some of a checkpoint's files under its temporary name, and return their checksums."""
    staging = staging_of(folder)
    staging.mkdir(parents=True, exist_ok=True)
    return {name: write_file(staging / name, chunks) for name, chunks in files.items()}


def commit(folder: Path, state: Mapping[str, Any], checksums: Mapping[str, int]) -> None:
    """Make the files that were written the checkpoint `folder`, in the place of any that was."""
    staging = staging_of(folder)
    state = {"format": RUN_FORMAT, **state, "checksums": checksums}
    text = json.dumps({**state, "checksum": _state_checksum(state)}, indent=2)
    write_file(staging / STATE, iter([text.encode()]))
    sync_directory(staging)
    swap(folder, staging, checkpoint_files)


def move(checkpoint: Path, target: Path) -> None:
    swap(checkpoint, None, checkpoint_files, keep_as=staging_of(target))
    swap(target, staging_of(target), checkpoint_files)


def is_average(folder: Path) -> bool:
    with suppress(OSError, DamagedFileError):
        return "average_of" in read_json(folder / STATE)
    return False


def is_checkpoint(folder: Path) -> bool:
    """The user's own files keep the folder of one that was pruned."""
    try:
        return (folder / STATE).exists() or bool(checkpoint_files(folder))
    except NotADirectoryError:
        return False
    except FileNotFoundError:  # It was there when it was listed.
        return True


def _whole_name(name: str) -> str:
    """The name of the file that a shard is a part of."""
    return re.sub(r"\.\d+-of-\d+", "", name)


def verified(folder: Path, only: Collection[str] | None = None) -> Checkpoint:
    """A checkpoint, once its files (or `only` those) have matched their checksums."""
    try:
        state = read_json(folder / STATE)
        if isinstance(state.get("format"), int):
            check_format(folder / STATE, state["format"], RUN_FORMAT)
        if state.pop("checksum", None) != _state_checksum(state):
            raise damaged(folder / STATE, "its checksum is wrong")
        files = state["checksums"].items()
        wanted = {name: one for name, one in files if only is None or _whole_name(name) in only}
        if mirror := mirror_of(folder):
            mirror.fetch(folder, wanted)
        for name, checksum in wanted.items():
            if file_checksum(folder / name) != checksum:
                raise damaged(folder / name, "its checksum is wrong")
    except FileNotFoundError as error:
        if not folder.exists():
            raise
        raise damaged(folder, f"{error.filename} is gone") from error
    return Checkpoint(folder, state)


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
        steps = sorted(int(name) for name in names if re.fullmatch(STEP, name))
        return [step for step in steps if is_checkpoint(self.path(step))]

    def all(self) -> list[Path]:
        """Averages and damaged ones too. The newest step comes last."""
        damaged = (one for one in self.folder.glob("*.damaged") if re.fullmatch(STEP, one.stem))
        averages = filter(is_average, self.folder.glob("[A-Za-z]*"))
        return [*filter(is_checkpoint, damaged), *averages, *map(self.path, self.steps())]

    def is_finite(self, step: int) -> bool:
        try:
            return not read_json(self.path(step) / STATE).get("not_finite")
        except (OSError, DamagedFileError):
            return False

    def newest_sound(self, only: Collection[str] | None = None) -> Checkpoint | None:
        """The newest one whose checksums hold, or None if there is none at all."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return verified(self.path(step), only)
            except DamagedFileError as error:
                if step == steps[0]:
                    raise GlassrunError(f"{error} No earlier checkpoint is left to use.") from error
                warn(f"{error} Using the checkpoint before it.")
        return None

    def clear_after(self, step: int) -> None:
        """Set aside the damaged checkpoints that follow `step`."""
        for unsound in (self.path(later) for later in self.steps() if later > step):
            move(unsound, unsound.with_suffix(".damaged"))

    def recover(self) -> None:
        """Remove what a kill left half written, and finish a replacement that it cut short."""
        for leftover in self.folder.glob(f".*{TEMPORARY_SUFFIX}"):
            if re.fullmatch(rf"\.({STEP})\.((old|pruned|damaged)\.)*partial", leftover.name):
                shutil.rmtree(leftover, ignore_errors=True)
        for state in self.folder.glob(f".*{REPLACED}/{STATE}"):
            recover(self.folder / state.parent.name[1:].removesuffix(REPLACED), checkpoint_files)

    def remove(self, checkpoints: Iterable[Path]) -> None:
        for path in checkpoints:
            if (path / STATE).is_file():
                swap(path, None, checkpoint_files)
