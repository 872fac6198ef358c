"""`journal.bin`: a record of fixed size for every step, so that a step's place gives its number."""

import os
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

JOURNAL = "journal.bin"
ENTRY = np.dtype(
    [
        ("step", "<u4"),  # 0 where nothing is known of the step.
        ("loss", "<f4"),
        ("gradient_norm", "<f4"),
        ("rate", "<f4"),  # Of the first parameter group.
        ("factor", "<f8"),  # The schedule's, in full, since a replay multiplies by it.
        ("hooks", "<u4"),  # A bit for each hook that was due.
        ("applied", "u1"),
    ]
)
_PACKED = struct.Struct("<IfffdIB")
_HOOK_BITS = 32
FIGURES = {"loss": "loss", "gradient_norm": "gradient norm", "rate": "learning rate"}
Entries = NDArray[Any]


def entries_of(rows: list[tuple[Any, ...]]) -> Entries:
    with np.errstate(over="ignore"):  # A float64 loss may be too large, and is then infinite.
        return np.array(rows, ENTRY)


def packed_entry(*row: Any) -> bytes:
    """As `entries_of`, in a tenth of the time."""
    try:
        return _PACKED.pack(*row)
    except OverflowError:
        return entries_of([row]).tobytes()


def read_journal(run_dir: Path, steps: int = 0) -> Entries:
    """Entry `n - 1` is step `n`'s. There are at least `steps`, blank where the file has none."""
    path = run_dir / JOURNAL
    content = path.read_bytes() if path.is_file() else b""
    stored = np.frombuffer(content, ENTRY, len(content) // ENTRY.itemsize)
    numbered = stored["step"] == np.arange(1, len(stored) + 1)
    # After a power cut, zeros may begin within an entry. Its last byte then reads as not applied.
    sound = np.flatnonzero(numbered & ((stored["applied"] > 0) | np.append(numbered[1:], True)))
    entries = np.zeros(max(steps, sound[-1] + 1 if len(sound) else 0), ENTRY)
    entries["loss"] = entries["gradient_norm"] = entries["rate"] = np.nan
    entries[sound] = stored[sound]
    return entries


def write_entries(run_dir: Path, entries: Entries, after: int) -> None:
    """Make `entries` all that follows the step `after`. Steps missing before it are left blank."""
    with (run_dir / JOURNAL).open("ab") as file:
        if file.tell() != after * ENTRY.itemsize:
            # Filled up with zeros, the stump of an entry would pass for a whole one.
            file.truncate(file.tell() - file.tell() % ENTRY.itemsize)
            file.truncate(after * ENTRY.itemsize)
        file.write(entries.tobytes())


def sync_journal(run_dir: Path) -> None:
    with (run_dir / JOURNAL).open("ab") as file:
        os.fsync(file.fileno())


def hook_bits(names: Sequence[str]) -> dict[str, int]:
    return {name: 1 << place for place, name in enumerate(names[:_HOOK_BITS])}


def gaps(a: Entries, b: Entries, name: str) -> NDArray[np.float64]:
    """How far apart a figure is in each step, as a share of its size. 0 where either is blank."""
    x, y = a[name].astype(np.float64), b[name].astype(np.float64)
    same = (x == y) | ~(np.isfinite(x) | np.isfinite(y)) | (a["step"] == 0) | (b["step"] == 0)
    with np.errstate(all="ignore"):
        apart = np.nan_to_num(abs(x - y) / np.maximum(abs(x), abs(y)), nan=np.inf)
    return np.where(same, 0, apart)


def first_difference(
    a: Entries, b: Entries, names: Iterable[str] = FIGURES
) -> tuple[int, list[str]] | None:
    """The place of the first entry in which any of these figures differs, and those that do."""
    unequal = {name: gaps(a, b, name) > 0 for name in names}
    for place in np.flatnonzero(np.any([*unequal.values()], 0))[:1].tolist():
        return place, [name for name in unequal if unequal[name][place]]
    return None


def describe_change(was: Any, now: Any, name: str) -> str:
    return (
        f"at step {now['step']} the {FIGURES[name]} was {was[name]:.9g}, and is now {now[name]:.9g}"
    )
