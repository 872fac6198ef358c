"""Tells what a trainer wrote into a run from what its user has put there."""

import re
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from glassrun._core.journal import ENTRY, JOURNAL
from glassrun._util.files import DamagedFileError, read_json
from glassrun.summary import read_scalars
from glassrun.summary._paths import sub_run

STEP = r"\d{8}|[1-9]\d{8,}"
_OF_A_CHECKPOINT = re.compile(
    r"((model|average|optimizer|hooks)(\.\d+-of-\d+)?\.safetensors|(run|state)\.json)(~\d+)?"
)
_EVENTS = re.compile(r"events\.out\.tfevents\.\d{10}\..+\.\d+(\.0|\.hparams|\.forked)+")
_BY_STEP = {"nonfinite": r"(-process\d+)?\.safetensors", "profile": r"\.trace\.json"}
# The journal may lag behind a killed trainer, but by far less than a date such as 20240131.
_MOST_UNRECORDED_STEPS = 1_000_000


def is_checkpoint_file(name: str) -> bool:
    return bool(_OF_A_CHECKPOINT.fullmatch(name))


def checkpoint_files(folder: Path) -> list[Path]:
    """Those that its state.json lists, and those with the usual names, in case that is damaged."""
    listed: Container[str] = ()
    with suppress(OSError, DamagedFileError):
        listed = read_json(folder / "state.json").get("checksums") or ()
    return [one for one in folder.iterdir() if one.name in listed or is_checkpoint_file(one.name)]


def results_in(folder: Path, after: int = -1) -> list[Path]:
    """The results of the evaluations that followed the step `after`."""
    found = []
    for path, step in _by_step(folder, r"\.json").items():
        with suppress(FileNotFoundError, DamagedFileError):
            if step > after and are_numbers(read_json(path).values()):
                found.append(path)
    return found


def are_numbers(values: Iterable[object]) -> bool:
    return all(isinstance(value, int | float | None) for value in values)


def records_of_steps(run_dir: Path, hooks: Iterable[str]) -> set[Path]:
    """The curves, results, traces and bad batches of a run that had these hooks."""
    found = set(run_dir.glob("events.out.tfevents.*.hparams"))
    for folder in (run_dir / name for name in ("train", "eval_train", "eval_test", *hooks)):
        found.update(_events_in(folder), _events_of_charts(folder), results_in(folder))
    for name, ending in _BY_STEP.items():
        found.update(_by_step(run_dir / name, ending))
    return found


def _events_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("events.*") if _EVENTS.fullmatch(path.name)]


def _events_of_charts(folder: Path) -> Iterator[Path]:
    """`add_scalars` names a folder after its tag, for each curve. Other folders are the user's."""
    for inner in {path.parent for path in folder.rglob("events.*")} - {folder}:
        name = inner.relative_to(folder).as_posix()
        for path in _events_in(inner):
            tags = read_scalars(path, purge=False).get(".", ())
            if any(name.startswith(sub_run(f"{tag.replace('/', '_')}_")) for tag in tags):
                yield path


def _by_step(folder: Path, ending: str) -> dict[Path, int]:
    journal = folder.parent / JOURNAL
    recorded = journal.stat().st_size // ENTRY.itemsize if journal.exists() else 0
    named = {path: re.fullmatch(f"({STEP}){ending}", path.name) for path in folder.glob("*")}
    steps = {path: int(name[1]) for path, name in named.items() if name and path.is_file()}
    return {path: step for path, step in steps.items() if step <= recorded + _MOST_UNRECORDED_STEPS}
