"""Every scalar of a log directory, as arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._util.errors import import_extra
from glassrun._util.files import StrPath
from glassrun.summary._codec import codec
from glassrun.summary._logs import Tags, find_runs, mapped, report_damage, survivors, tag_filter
from glassrun.summary._plain import BAD_DATA, BAD_LENGTH, BARE, ROW, SCALAR, START
from glassrun.summary._values import Array


@dataclass(frozen=True, eq=False)
class Series:
    """The points of one tag, in the order that they were logged."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]
    wall_times: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.steps)


class Scalars(dict[str, dict[str, Series]]):
    """{run: {tag: series}}"""

    def to_dataframe(self) -> Any:
        """A pandas DataFrame with a row for each point: run, tag, step, value, wall_time."""
        pandas = import_extra("pandas", "tables")
        names = [(run, tag) for run, tags in self.items() for tag in tags]
        series = [self[run][tag] for run, tag in names]
        table = pandas.DataFrame(names, columns=["run", "tag"], dtype="category")
        table = table.take(np.repeat(np.arange(len(names)), [len(one) for one in series] or 0))
        return table.reset_index(drop=True).assign(
            step=np.concatenate([np.empty(0, np.int64), *(one.steps for one in series)]),
            value=np.concatenate([[], *(one.values for one in series)]),
            wall_time=np.concatenate([[], *(one.wall_times for one in series)]),
        )


def read_scalars(path: StrPath, tags: Tags = None, purge: bool = True) -> Scalars:
    """Read a log directory or one event file, as {run: {tag: series}}.

        loss = read_scalars("runs/first", "loss")["train"]["loss"]
        loss.steps, loss.values, loss.wall_times

    A run is named by its folder relative to `path`, which itself is ".". Runs without a wanted
    tag are left out. `*` in a tag stands for any text. `purge` drops what a restart superseded.
    """
    wanted = tag_filter(tags)
    runs = {run: read_run(files, wanted, purge) for run, files in find_runs(path).items()}
    return Scalars({run: series for run, series in runs.items() if series})


def read_run(paths: list[Path], wanted: Callable[[str], bool], purge: bool) -> dict[str, Series]:
    numbers: dict[bytes, int] = {}
    files = [(path, _scan(path, numbers)) for path in paths]
    names = [tag.decode(errors="replace") for tag in numbers]
    rows = files[0][1] if len(files) == 1 else np.concatenate([rows for _, rows in files])
    # One more place than there are tags, for the START rows, whose tag is -1.
    chosen = np.array([*map(wanted, names), False])
    # TF1 gives a tag's metadata only once, so a bare tensor counts if its tag is a scalar's.
    if (rows["kind"] == BARE).any():
        chosen &= np.isin(np.arange(len(chosen)), rows["tag"][rows["kind"] == SCALAR])
    keep = chosen[rows["tag"]]
    if purge and (len(files) > 1 or (rows["kind"] == START).any()):
        keep &= np.concatenate(survivors(files, len(names)))
    return _by_tag(rows if keep.all() else rows[keep], names) if keep.any() else {}


def _scan(path: Path, numbers: dict[bytes, int]) -> Array:
    with mapped(path) as buffer:
        rows = np.frombuffer(codec.scan_scalars(buffer, numbers), ROW)
    damaged = rows["kind"] >= BAD_DATA
    for row in rows[damaged][:5]:
        report_damage(path, row["step"], row["kind"] == BAD_LENGTH)
    return rows[~damaged] if damaged.any() else rows


def _by_tag(rows: Array, names: list[str]) -> dict[str, Series]:
    # NumPy's stable sort of 16-bit keys is a radix sort, so this takes linear time.
    tags = rows["tag"].astype(np.min_scalar_type(len(names)))
    order = np.argsort(tags, kind="stable")
    ends = np.bincount(tags, minlength=len(names)).cumsum()
    columns = [np.split(rows[name][order], ends[:-1]) for name in ("step", "value", "wall_time")]
    return {
        name: Series(*parts) for name, *parts in zip(names, *columns, strict=True) if len(parts[0])
    }
