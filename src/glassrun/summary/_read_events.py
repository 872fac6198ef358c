"""Every summary of a log directory, one by one, finished or live."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from glassrun._util.errors import warn
from glassrun._util.files import StrPath
from glassrun._util.redaction import redacted
from glassrun.summary import _plain, _protos
from glassrun.summary._logs import (
    Tags,
    find_runs,
    is_event_file,
    mapped,
    report_damage,
    survivors,
    tag_filter,
)
from glassrun.summary._plugins import HPARAMS_TAG, TEXT_SUFFIX

Kind = Literal["scalar", "histogram", "image", "audio", "text", "hparams", "tensor"]
_POLL_SECONDS = 0.5


@dataclass(frozen=True, eq=False)
class Histogram:
    """Bucket `i` holds `counts[i]` values, from `edges[i]` to `edges[i + 1]`."""

    edges: NDArray[np.float64]
    counts: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Event:
    """One summary. By `kind`, `value` is a float, a `Histogram`, the bytes of an image or a sound
    file, a str, a dict of hparams, or an array. A batch of images or sounds gives an event each.
    """

    run: str
    tag: str
    step: int
    wall_time: float
    kind: Kind
    value: Any = field(repr=False)


def read_events(
    path: StrPath, tags: Tags = None, purge: bool = True, *, follow: bool = False
) -> Iterator[Event]:
    """The summaries of a log directory or one event file, run by run, in the order logged.

        for event in read_events("runs/first", "samples/*"):
            Path(f"{event.step}.png").write_bytes(event.value)

    `tags` and `purge` are as for `read_scalars`. With `follow` the iterator never ends: it waits
    for new events, files and runs. It cannot take back what a later restart supersedes.
    """
    return _events(path, find_runs(path), tag_filter(tags), purge, follow)


def _events(
    path: StrPath,
    found: dict[str, list[Path]],
    wanted: Callable[[str], bool],
    purge: bool,
    follow: bool,
) -> Iterator[Event]:
    runs: dict[str, RunReader] = {}
    while True:
        for name, files in found.items():
            yield from runs.setdefault(name, RunReader(name, wanted)).read_new(files, purge)
        if not follow:
            return
        time.sleep(_POLL_SECONDS)
        found = find_runs(path)


def highest_steps(folder: Path) -> dict[str, int]:
    """Of each tag in one run's files."""
    reader, numbers = RunReader("", lambda tag: True), dict[str, int]()
    files = [path for path in folder.glob("*") if is_event_file(path.name) and path.is_file()]
    each = [reader._index(path, numbers)[0] for path in files]
    rows = np.concatenate([np.zeros(0, _plain.ROW), *each])
    return {
        tag.removesuffix(TEXT_SUFFIX): int(rows["step"][rows["tag"] == number].max())
        for tag, number in numbers.items()
    }


@dataclass
class RunReader:
    """Remembers how far each of a run's files has been read."""

    name: str
    wanted: Callable[[str], bool]
    cursors: dict[Path, _plain.Cursor] = field(default_factory=dict)
    plugins: dict[str, str] = field(default_factory=dict)

    def read_new(self, paths: list[Path], purge: bool) -> Iterator[Event]:
        """Index what is new, then decode only what survives, so that images never pile up."""
        numbers: dict[str, int] = {}
        indexed = [self._index(path, numbers) for path in paths]
        masks = survivors(
            [(path, rows) for path, (rows, _) in zip(paths, indexed, strict=True)], len(numbers)
        )
        for path, (rows, places), keep in zip(paths, indexed, masks, strict=True):
            # Hparams belong to no step, so no restart supersedes them.
            keep |= (rows["tag"] == numbers.get(HPARAMS_TAG, -2)) if purge else rows["tag"] >= 0
            if keep.any():
                with path.open("rb") as file:
                    for start, size, position in np.array(places)[keep].tolist():
                        file.seek(start)
                        yield from self._decode(_protos.Event.FromString(file.read(size)), position)

    def _index(self, path: Path, numbers: dict[str, int]) -> tuple[Any, list[tuple[int, int, int]]]:
        rows, places = [], []
        cursor = self.cursors.setdefault(path, _plain.Cursor())
        with mapped(path) as buffer:
            for start, size, event in cursor.events(buffer):
                if isinstance(event, int):
                    report_damage(path, start, fatal=event == _plain.BAD_LENGTH)
                    continue
                if _plain.is_start(event):
                    rows.append((event.step, 0, 0, -1, _plain.START))
                    places.append((start, size, 0))
                for position, value in enumerate(event.summary.value):
                    tag = value.tag or value.node_name
                    if plugin := value.metadata.plugin_data.plugin_name:
                        self.plugins.setdefault(tag, plugin)
                    if self.wanted(tag) or self.wanted(tag.removesuffix(TEXT_SUFFIX)):
                        rows.append((event.step, 0, 0, numbers.setdefault(tag, len(numbers)), 0))
                        places.append((start, size, position))
        return np.array(rows, _plain.ROW), places

    def _decode(self, event: Any, position: int) -> Iterator[Event]:
        from google.protobuf.message import DecodeError

        value = event.summary.value[position]
        tag = value.tag or value.node_name
        try:
            contents = _contents(value, self.plugins.get(tag, ""))
        except (DecodeError, ValueError, TypeError, IndexError, KeyError) as error:
            warn(f"{tag!r} at step {event.step} of run {self.name!r} is malformed ({error}).")
            return
        for kind, content in contents:
            yield Event(self.name, tag, event.step, event.wall_time, kind, content)


def _contents(value: Any, plugin: str) -> list[tuple[Kind, Any]]:
    """TF1 has a field for each kind. TF2 has only tensors, told apart by their plugin."""
    match value.WhichOneof("value"), plugin:
        case _, "hparams" if value.tag == HPARAMS_TAG:
            data = _protos.HParamsPluginData.FromString(value.metadata.plugin_data.content)
            cells = sorted(data.session_start_info.hparams.items())
            return [("hparams", redacted({name: _hparam(cell) for name, cell in cells}))]
        case (_, "hparams") | (None | "obsolete_old_style_histogram", _):
            return []
        case "simple_value", _:
            return [("scalar", value.simple_value)]
        case "image", _:
            return [("image", value.image.encoded_image_string)]
        case "audio", _:
            return [("audio", value.audio.encoded_audio_string)]
        case "histo", _:
            low, high = value.histo.min, value.histo.max
            edges = np.clip([low, *value.histo.bucket_limit[:-1], high], low, high)
            return [("histogram", Histogram(edges, np.array(value.histo.bucket)))]
        case _, "scalars" if (number := _plain.tensor_scalar(value.tensor)) is not None:
            return [("scalar", number)]
        case _, "histograms":  # Rows of left edge, right edge and count.
            rows = _array(value.tensor).astype(np.float64).reshape(-1, 3)
            return [("histogram", Histogram(np.append(rows[:, 0], rows[-1:, 1]), rows[:, 2]))]
        case _, "images":  # Width, height, then the files.
            return [("image", file) for file in value.tensor.string_val[2:]]
        case _, "audio":  # Pairs of file and label.
            return [("audio", file) for file in value.tensor.string_val[::2]]
        case _, "text":
            rows = np.atleast_1d(_array(value.tensor))
            lines = (b"\t".join(np.ravel(np.array(row, object))) for row in rows)
            return [("text", b"\n".join(lines).decode(errors="replace"))]
    return [("tensor", _array(value.tensor))]


def _hparam(cell: Any) -> Any:
    kind = cell.WhichOneof("kind")
    return getattr(cell, kind) if kind in ("number_value", "string_value", "bool_value") else None


def _array(tensor: Any) -> Any:
    from tensorboard.util.tensor_util import make_ndarray

    return make_ndarray(tensor)
