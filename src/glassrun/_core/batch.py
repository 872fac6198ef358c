"""The batch of one step."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from glassrun._torch.nested import join_rows, slice_rows
from glassrun._util.order import Indices


class Batch(NamedTuple):
    """`data` is what the loss is given: this process's `rows` of the step's `total_rows`.

    A process with no rows of its own still runs stand-in `data`, to keep in step with the rest.
    """

    data: Any
    rows: int
    total_rows: int
    drawn: Indices | None = None  # The indices in the data set that the batch was made from
    skipped: bool = False  # The step gives its figures, and makes no update.
    # What each process of the run was given, or the micro-batches that a script accumulated
    per_process: tuple["Batch", ...] = ()
    # Finds each row's place in `drawn`, where a collate function may have changed their order.
    order: Callable[[], Indices | None] | None = None

    @property
    def examples(self) -> Indices | None:
        """Each row's index in the data set, if that can be told. Finding out may take time."""
        if self.drawn is None or self.order is None:
            return self.drawn
        return None if (order := self.order()) is None else self.drawn[order]

    def part(self, part: slice, rows: int) -> "Batch":
        """A process's part of a global batch, of which `rows` count."""
        data, whole = slice_rows(self.data, self.rows, part), self.order
        if whole is None:
            return Batch(data, rows, self.rows, None if self.drawn is None else self.drawn[part])

        def order() -> Indices | None:
            return None if (places := whole()) is None else places[part]

        return Batch(data, rows, self.rows, self.drawn, order=order)

    def made_of(self, per_process: tuple["Batch", ...]) -> "Batch":
        """With what several processes were given. Where each has a sampler, that is other rows."""
        rows = sum(part.rows for part in per_process)
        numbers = [one.examples[: one.rows] for one in per_process if one.examples is not None]
        examples = np.concatenate(numbers) if 0 < len(numbers) == len(per_process) else None
        if not rows or (rows == self.rows and np.all(examples == self.examples)):
            return self._replace(per_process=per_process)
        data = join_rows([part.data for part in per_process if part.rows])
        return Batch(data, rows, rows, examples, per_process=per_process)

    def holding(self, data: Any) -> "Batch":
        """With other data for the same rows."""
        if data is self.data:
            return self
        parts, start = [], 0
        for part in self.per_process:
            own = slice(start, start + part.rows) if part.rows else slice(0, 2)
            parts.append(part._replace(data=slice_rows(data, self.rows, own)))
            start += part.rows
        return self._replace(data=data, per_process=tuple(parts))

    def picked(self, rows: list[int]) -> "Batch":
        """These rows, as a batch of their own."""
        start = 0
        for part in self.per_process:  # Joining them may have padded their rows.
            if all(start <= row < start + part.rows for row in rows):
                return part.picked([row - start for row in rows])
            start += part.rows
        return Batch(slice_rows(self.data, self.rows, rows), len(rows), len(rows))

    def split(self, count: int) -> list["Batch"]:
        """Into micro-batches. One that gets no rows holds stand-ins."""
        if count == 1 or not self.rows:
            return [self] * count
        parts = []
        for index in range(count):
            start, stop = index * self.rows // count, (index + 1) * self.rows // count
            data = slice_rows(
                self.data, self.rows, slice(start, stop) if start < stop else slice(0, 2)
            )
            parts.append(Batch(data, stop - start, self.total_rows))
        return parts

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
            drawn=None if self.examples is None else self.examples[kept],
            order=None,
        )
