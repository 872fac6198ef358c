"""Finds the run that a script's steps belong to: one that it has resumed, or a new one."""

import itertools
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from glassrun._core.journal import JOURNAL
from glassrun._runs.checkpoints import CONFIG
from glassrun._runs.history import History
from glassrun._runs.recorded import (
    EXAMPLES,
    RECORDED,
    REPLACED,
    SPIKES,
    STEPS,
    Recorded,
    folder_of_process,
    is_recording,
    saved_steps,
)
from glassrun._runs.retention import Earlier
from glassrun._runs.store import Store
from glassrun._util.errors import GlassrunError

_SECONDS_TO_WAIT = 10


class Opened(NamedTuple):
    store: Store  # This process's
    suffix: str  # What was added to the name that the user gave
    after: int  # The step that the script has resumed from
    replaced: Path | None = None  # The files of the steps, from before they were cut back to that


def launch_mark() -> str:
    """The same for the processes of one launch."""
    return " ".join(
        os.environ.get(name, "") for name in ("MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")
    )


def open_run(run_dir: Path, rank: int, probe: Callable[[], float]) -> Opened:
    """`probe` gives the mark of the present weights. It is asked only if there is a past."""
    taken = list(itertools.takewhile(lambda one: one[0].exists(), _places(run_dir)))
    if rank:
        folder, suffix = _of_the_first_process(run_dir)
        store = Store(folder_of_process(folder, rank), training=True)
        store.claim(RECORDED)
        return _resumed(store, suffix, _step_of(store.path, probe, folder))
    for folder, suffix in reversed(taken):
        store = Store(folder, training=True)
        if (after := _step_of(folder, probe, folder)) and _claims(store, _SECONDS_TO_WAIT):
            return _resumed(store, suffix, after)
    for folder, suffix in _places(run_dir):
        store = Store(folder, training=True)
        if not (folder.is_file() or store.exists()) and _claims(store, 0):
            if not store.exists():
                return Opened(store, suffix, 0)
            store.release()
    raise AssertionError


def _places(run_dir: Path) -> Iterator[tuple[Path, str]]:
    yield run_dir, ""
    for number in itertools.count(2):
        yield run_dir.with_name(f"{run_dir.name}-{number}"), f"-{number}"


def _claims(store: Store, seconds: float) -> bool:
    """The loader's workers of a killed script hold its lock until they notice."""
    deadline = time.monotonic() + seconds
    while store.has_trainer() and time.monotonic() < deadline:
        time.sleep(0.05)
    store.path.mkdir(parents=True, exist_ok=True)
    with suppress(GlassrunError):
        store.claim(RECORDED)
        return True
    return False


def _step_of(folder: Path, probe: Callable[[], float], run_dir: Path) -> int:
    """The last recorded step that left these weights, or 0 if none did or they are the first."""
    weights = Recorded(folder).marks["weights"]
    if len(weights) < 2 or (mark := probe()) == weights[0]:
        return 0
    steps = np.flatnonzero(weights == mark).tolist()
    # A step that a scaler skips leaves the same weights as the one before it.
    return max({*steps} & {*saved_steps(run_dir)} or steps, default=0)


def _of_the_first_process(run_dir: Path) -> tuple[Path, str]:
    """It alone chooses. The others see its choice by its lock."""
    deadline = time.monotonic() + _SECONDS_TO_WAIT
    while time.monotonic() < deadline:
        for folder, suffix in itertools.takewhile(lambda one: one[0].exists(), _places(run_dir)):
            store = Store(folder)
            config = store.read_config() if (folder / CONFIG).is_file() else {}
            is_ours = is_recording(config) and config["recording"]["launch"] == launch_mark()
            if is_ours and store.has_trainer():
                return folder, suffix
        time.sleep(0.02)
    raise GlassrunError(f"The first process keeps no run in {run_dir} on this machine.")


def _resumed(store: Store, suffix: str, after: int) -> Opened:
    """The steps that are about to be taken again give way, and their figures are kept aside."""
    replaced = None
    if Recorded(store.path).last > after:
        (store.path / REPLACED).mkdir(exist_ok=True)
        number = max(
            len(History.read(store.path).attempts), len([*(store.path / REPLACED).iterdir()]) + 1
        )
        (replaced := store.path / REPLACED / str(number)).mkdir(exist_ok=True)
        for name in (JOURNAL, STEPS, EXAMPLES):
            shutil.copyfile(store.path / name, replaced / name)
    Earlier(store.path).forget_from(after + 1)
    store.checkpoints.remove(map(store.checkpoints.path, store.checkpoints.steps()))
    for kept in (store.path / SPIKES).glob("*.safetensors"):
        if kept.stem.isdigit() and int(kept.stem) > after:
            kept.unlink()
    return Opened(store, suffix, after, replaced)
