"""Runs side by side: their settings, and the best and last of each metric."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from glassrun._util.direction import known_sign, split_direction, stored_sign
from glassrun._util.errors import GlassrunError
from glassrun._util.files import StrPath, read_json
from glassrun.summary._logs import Tags, find_runs, mapped, tag_filter
from glassrun.summary._plugins import HPARAMS_TAG
from glassrun.summary._read_events import RunReader
from glassrun.summary._read_scalars import Series, read_run

_WRITER_FOLDERS = frozenset({"train", "eval", "validation", "val", "test"})


@dataclass(frozen=True)
class Result:
    """There is no `best` of a metric whose direction is not known."""

    best: float | None
    best_step: int | None
    last: float
    last_step: int


@dataclass(frozen=True)
class ComparedRun:
    """`hparams` holds only those that differ among the runs compared."""

    hparams: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Result] = field(default_factory=dict)


def compare_runs(
    logdirs: StrPath | Iterable[StrPath],
    tags: Tags = None,
    *,
    minimize: Tags = (),
    maximize: Tags = (),
) -> dict[str, ComparedRun]:
    """Compare the runs in and below `logdirs`, as {path: run}.

    A folder with hparams is one run together with the folders below it, whose metrics are named
    `train/loss`, `eval/accuracy` and so on. A metric has a best value if `minimize` or `maximize`
    names it, if the run monitors it, or if it has a usual name, such as loss or accuracy.
    """
    wanted, lower, higher = tag_filter(tags), tag_filter(minimize), tag_filter(maximize)
    runs: dict[str, ComparedRun] = {}
    for logdir in [logdirs] if isinstance(logdirs, str | os.PathLike) else logdirs:
        folders = find_runs(logdir)
        if not folders:
            raise GlassrunError(f"{logdir} holds no runs. Their files are named *tfevents*.")
        hparams = {folder: _hparams(files) for folder, files in folders.items()}
        for folder, files in folders.items():
            owner = _owner(PurePosixPath(folder), hparams)
            run = runs.setdefault(str(Path(logdir, owner)), ComparedRun())
            run.hparams.update(hparams[folder] or {})
            group = "" if folder == str(owner) else f"{PurePosixPath(folder).relative_to(owner)}/"
            monitored = _monitored(Path(logdir, owner))
            for tag, series in read_run(files, lambda tag: True, purge=True).items():
                name = group + tag
                if wanted(name) or wanted(tag):
                    told = 1 if higher(name) or higher(tag) else -(lower(name) or lower(tag))
                    sign = told or monitored.get(name) or monitored.get(tag) or known_sign(tag)
                    run.metrics[name] = _result(series, sign)
    for name in {name for run in runs.values() for name in run.hparams}:
        if len({run.hparams.get(name) for run in runs.values()}) == 1:
            for run in runs.values():
                run.hparams.pop(name, None)
    return runs


def _monitored(run_dir: Path) -> dict[str, int]:
    with suppress(OSError, GlassrunError, LookupError, TypeError):  # Any folder can be compared.
        sign, name = split_direction(read_json(run_dir / "run.json")["trainer"]["monitor"])
        return {name: sign or stored_sign(name)}
    return {}


def _hparams(files: list[Path]) -> dict[str, Any] | None:
    # Decoding a long file event by event is slow, and few files hold hparams at all.
    holders = [file for file in files if _mentions_hparams(file)]
    events = list(RunReader("", tag_filter(HPARAMS_TAG)).read_new(holders, purge=False))
    return events[-1].value if events else None


def _mentions_hparams(path: Path) -> bool:
    with mapped(path) as buffer:
        return bool(buffer.find(HPARAMS_TAG.encode()) >= 0)


def _owner(folder: PurePosixPath, hparams: dict[str, dict[str, Any] | None]) -> PurePosixPath:
    for candidate in (folder, *folder.parents):
        if hparams.get(str(candidate)) is not None:
            return candidate
    return folder.parent if folder.name in _WRITER_FOLDERS else folder


def _result(series: Series, sign: int | None) -> Result:
    steps, values = series.steps, series.values
    if sign is None:
        return Result(None, None, float(values[-1]), int(steps[-1]))
    best = int(np.argmax(np.where(np.isfinite(values), sign * values, -np.inf)))
    return Result(float(values[best]), int(steps[best]), float(values[-1]), int(steps[-1]))
