"""What the run of a recorded script holds besides the journal: each step's digests and examples."""

import array
import itertools
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

STEPS, EXAMPLES, BASELINE, CREATED = "steps.bin", "examples.bin", "baseline.npy", "created.txt"
SPIKES, PROCESSES, REPLACED, SAVES = "spikes", "processes", "replaced", "saves"
RECORDED = (STEPS, EXAMPLES, BASELINE, CREATED, SPIKES, PROCESSES, REPLACED, SAVES)
# Row `n` is step `n`'s. Row 0 has a digest of all the initial weights in place of the data's.
MARK = np.dtype([("data", "<f8"), ("weights", "<f8"), ("end", "<u8"), ("updates", "<u4")])
pack_mark = struct.Struct("<ddQI").pack
_DRAW = struct.Struct("<IIIi")
_NO_KEYS, _ONE_KEY = -1, -2


class Draw(NamedTuple):
    """One batch that a loader gave."""

    run: int  # The number of the pass over the loader
    position: int
    digest: int
    keys: list[int] | int | None  # What the sampler gave, if that was numbers


def is_recording(config: Mapping[str, Any]) -> bool:
    return "recording" in config


def folder_of_process(run_dir: Path, rank: int) -> Path:
    return run_dir / PROCESSES / str(rank) if rank else run_dir


def saved_steps(run_dir: Path) -> list[int]:
    """The latest steps after which the script was seen to write a checkpoint of its own."""
    stems = (one.stem for one in (run_dir / SAVES).glob("*.json"))
    return sorted(int(one) for one in stems if one.isdecimal())


def folders_of_processes(run_dir: Path) -> list[Path]:
    folders = (folder_of_process(run_dir, rank) for rank in itertools.count())
    return list(itertools.takewhile(lambda one: (one / STEPS).is_file(), folders))


def mean_loss(losses: Any) -> Any:
    """Over the processes, from the figures as their journals keep them."""
    with np.errstate(all="ignore"):
        return np.asarray(losses, np.float32).mean(0, np.float64).astype(np.float32)


def examples_of_step(run_dir: Path, step: int) -> list[int] | None:
    each = (Recorded(one).examples(step) for one in folders_of_processes(run_dir))
    return [number for own in each for number in own or ()] or None


def plain_keys(keys: Any) -> Any:
    """A sampler may give tensors or arrays. Those on a device are not waited for."""
    return keys.tolist() if hasattr(keys, "tolist") and getattr(keys, "is_cpu", True) else keys


def pack_draw(run: int, position: int, digest: int, keys: Any) -> bytes:
    keys = keys if type(keys) is list else plain_keys(keys)
    count, numbers = (_ONE_KEY, [keys]) if isinstance(keys, int) else (_NO_KEYS, [])
    if type(keys) in (list, range):
        count, numbers = len(keys), keys
    try:
        return _DRAW.pack(run, position, digest, count) + array.array("I", numbers).tobytes()
    except (TypeError, OverflowError):
        return _DRAW.pack(run, position, digest, _NO_KEYS)


class Recorded:
    def __init__(self, run_dir: Path) -> None:
        self._examples, path = run_dir / EXAMPLES, run_dir / STEPS
        content = path.read_bytes() if path.is_file() else b""
        self.marks = np.frombuffer(content, MARK, len(content) // MARK.itemsize)
        self.last = max(0, len(self.marks) - 1)

    def draws(self, step: int) -> list[Draw]:
        if not 0 < step <= self.last:
            return []
        start, end = self.marks["end"][step - 1 : step + 1].tolist()
        with self._examples.open("rb") as file:
            file.seek(start)
            content, draws = file.read(max(0, end - start)), []
        while len(content) >= _DRAW.size:
            run, position, digest, count = _DRAW.unpack_from(content)
            size = _DRAW.size + 4 * (1 if count == _ONE_KEY else max(0, count))
            numbers, content = array.array("I", content[_DRAW.size : size]).tolist(), content[size:]
            keys = None if count == _NO_KEYS else numbers[0] if count == _ONE_KEY else numbers
            draws.append(Draw(run, position, digest, keys))
        return draws

    def examples(self, step: int) -> list[int] | None:
        """In the order in which they were drawn, or None if they have no numbers."""
        keys = [one.keys for one in self.draws(step)]
        if not keys or None in keys:
            return None
        return [number for one in keys for number in np.atleast_1d(one).tolist()]  # type: ignore[arg-type]

    def rest_of_pass(self, run: int, position: int, near: int) -> Iterator[Draw]:
        """From that position on. The pass was under way in the step `near`."""
        while near > 1 and not any(
            d.run == run and d.position <= position for d in self.draws(near)
        ):
            near -= 1
        steps = ([d for d in self.draws(n) if d.run == run] for n in range(near, self.last + 1))
        absences = 0  # A step of a second optimizer may fetch nothing.
        for draws in steps:
            if (absences := 0 if draws else absences + 1) > 16:
                return
            yield from (one for one in draws if one.position >= position)
