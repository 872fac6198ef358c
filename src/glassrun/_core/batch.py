"""The batch of one step."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from glassrun._torch.nested import slice_rows
from glassrun._util.order import Indices


class Batch(NamedTuple):
    """`data` is what the loss is given: this process's `rows` of the step's `total_rows`.

    A process with no rows of its own still runs stand-in `data`, to keep in step with the rest.
    """

    data: Any
    rows: int
    total_rows: int
    examples: Indices | None = None  # Each row's index in the data set
    skipped: bool = False  # The step gives its figures, and makes no update.
    # Where one process replays a run of several: what each of those was given.
    per_process: tuple["Batch", ...] = ()

    def without(self, dropped: Sequence[int], add_up: Callable[[int], int] = int) -> "Batch":
        """A step that is left with no rows is skipped. `add_up` sums over the processes."""
        kept = np.delete(np.arange(self.rows), np.asarray(dropped, int))
        if not (total := add_up(len(kept))):
            return self._replace(skipped=True)
        parts, start = [], 0
        for part in self.per_process:
            own = [row - start for row in dropped if start <= row < start + part.rows]
            parts.append(part.without(own, lambda _: total))
            start += part.rows
        smaller = self._replace(rows=len(kept), total_rows=total, per_process=tuple(parts))
        if not dropped:
            return smaller
        return smaller._replace(
            data=slice_rows(self.data, self.rows, kept.tolist() or slice(0, 2)),
            examples=None if self.examples is None else self.examples[kept],
        )
