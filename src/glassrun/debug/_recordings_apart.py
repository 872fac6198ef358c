"""Where two recordings part, and why, from their digests alone."""

import math
from pathlib import Path

import numpy as np

from glassrun._core.journal import read_journal
from glassrun._runs.recorded import Recorded, folders_of_processes
from glassrun._runs.store import Store


def first_in_recordings(a: Store, b: Store, step: int | None, how: str) -> tuple[int | None, str]:
    """`step` is the first whose figures in the journal differ, and `how` gives those."""
    first, second = (folders_of_processes(one.path) for one in (a, b))
    if first and second and len(first) != len(second):
        return 1, f"the data differs: it is shared by {len(first)} processes against {len(second)}"
    found = [_first_in_process(x, y, step, how) for x, y in zip(first, second, strict=False)]
    # One process's data changes the arithmetic of all.
    step, how = min(
        found, key=lambda one: (one[0] or math.inf, "data" not in one[1]), default=(None, "")
    )
    lost = [_lost_just_before(one, step or 0) for one in (a, b)]
    for side, own, other in (("first", *lost), ("second", *lost[::-1])):
        if only := [what for what in own if what not in other]:
            return step, f"the {side} run has just resumed, and lost {' and '.join(only)}"
    return step, how


def _lost_just_before(store: Store, step: int) -> list[str]:
    lost = store.read_config()["recording"].get("lost", [])
    return [one["what"] for one in lost if step - one["after"] in (1, 2)]


def _first_in_process(a: Path, b: Path, step: int | None, how: str) -> tuple[int | None, str]:
    first, second = Recorded(a), Recorded(b)
    shared = min(len(first.marks), len(second.marks), (step or first.last) + 1)

    def first_unequal(name: str) -> int | None:
        x, y = first.marks[name][:shared], second.marks[name][:shared]
        unequal = (x != y) & ~(np.isnan(x) & np.isnan(y))
        return next((n for n in np.flatnonzero(unequal).tolist() if n), None)

    by_data, by_weights = first_unequal("data"), first_unequal("weights")
    if shared and first.marks[0] != second.marks[0]:
        return 1, "the initial weights differ" + ", and so does the data" * (by_data == 1)
    if not (parted := min(filter(None, (step, by_data, by_weights)), default=None)):
        return None, ""
    if parted == by_data:
        return parted, f"the data differs: {_how_data_differs(first, second, parted)}"
    x, y = (read_journal(one, parted)[parted - 1] for one in (a, b))
    if x["rate"] != y["rate"]:
        return parted, f"the learning rate is {x['rate']:.6g} against {y['rate']:.6g}"
    if parted != step:
        how = "the optimizer makes other weights of the same loss and gradient norm"
    return (
        parted,
        f"the arithmetic differs. The data, the weights and the rate are equal, yet {how}",
    )


def _how_data_differs(a: Recorded, b: Recorded, step: int) -> str:
    first, second = a.examples(step), b.examples(step)
    if first is None or second is None:
        return "the batch has other values"
    if first == second:
        return "the same examples have other values, as from other augmentation or an edit"
    if sorted(first) == sorted(second):
        return "the same examples come in another order"
    return f"the batch holds other examples ({first[:4]}... against {second[:4]}...)"
