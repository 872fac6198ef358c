"""Refuses an output that would replace a command's input, or anything that its run needs."""

import glob
import os
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from glassrun._core.journal import JOURNAL
from glassrun._data.own_files import data_files, manifest_in
from glassrun._runs.checkpoints import CONFIG
from glassrun._runs.history import HISTORY
from glassrun._runs.own_files import records_of_steps
from glassrun._runs.recorded import RECORDED
from glassrun._runs.retention import EARLIER
from glassrun._runs.store import Store
from glassrun._runs.sweep_files import SWEEP_DATABASE, SWEEP_FLAGS, TRIAL
from glassrun._util.errors import GlassrunError
from glassrun._util.files import StrPath, url_in


def check_output(path: Path, store: Store, *inputs: StrPath | None) -> None:
    """An input is a file, a folder or a pattern. Links and other spellings are seen through."""
    config = store.read_config() if store.exists() else {}
    real = path.resolve()  # The file that is written, even if `path` goes through an absent folder
    others = [Store(folder) for folder in real.parents if _is_run(folder)]
    own = [one for run in (store, *others) for one in _own_places(run)]
    if any(real.is_relative_to(one.resolve()) or _is_in(real, one) for one in own):
        raise GlassrunError(
            f"{path} is among the run's settings, assets or checkpoints. Write it elsewhere."
        )
    if not real.is_file():
        return
    run_dir = store.path.resolve()
    places = [run_dir / config.get(k, "") for k in ("data_dir", "data_dir_from_run")]
    folders = [place / problem for place in places for problem in config.get("problems", ())]
    sources = [one for folder in folders for one in manifest_in(folder).get("sources", ())]
    hooks = config.get("trainer", {}).get("hooks", ())
    asked = config.get("fit", {}).get("asked", {})
    starts = [asked.get("pretrained"), config.get("options", {}).get("warm_start")]
    needed: dict[str, list[StrPath | None]] = {
        "the input": [*inputs],
        "the run's source": [asked.get("source"), *sources, *starts],
        "the run's data": [one for at in folders for one in (*data_files(at), at / "assets")],
        "the run's own file": [*records_of_steps(store.path, ["eval", *hooks])],
    }
    for what, names in needed.items():
        for found in (one for name in names if name for one in _named_by(os.fspath(name))):
            # A folder of sources may hold the run, which is no part of them.
            is_beside = run_dir in real.parents and found.resolve() in run_dir.parents
            if _is_in(real, found) and not is_beside:
                where = f"a file of {what}" if found.is_dir() else what
                raise GlassrunError(f"{path} would replace {where}, {found}. Choose another file.")


def _is_run(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and (folder / JOURNAL).is_file()


def _own_places(store: Store) -> list[Path]:
    names = (CONFIG, JOURNAL, HISTORY, EARLIER, *RECORDED, ".lock", ".lock.lease")
    of_a_sweep = (TRIAL, f"../{SWEEP_DATABASE}", f"../{SWEEP_FLAGS}")
    return [
        store.assets,
        store.checkpoints.folder,
        store.tracking,
        *map(store.path.joinpath, (*names, *of_a_sweep)),
    ]


def _named_by(name: str) -> Iterator[Path]:
    """Shards may be named as `a,b`, `train@4` or `train-*`."""
    if os.path.lexists(name):
        yield Path(name)
    elif not url_in(name):
        for part in name.split(","):
            pattern = re.sub(r"@(\d+|\*)", "-?????-of-?????", os.path.expanduser(part))  # noqa: PTH111
            yield from map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207


def _is_in(path: Path, place: Path) -> bool:
    """Whether `path` is that file, or one that the folder holds or links to."""
    if not (path.is_file() and place.exists()):
        return False
    spellings = (real := path.resolve(), *real.parents)
    links = (one for one in place.rglob("*") if one.is_symlink() and one.exists())
    return any(one.samefile(top) for top in chain([place], links) for one in spellings)
