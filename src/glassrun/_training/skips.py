"""Leaves out of training the examples and steps that a run's forks name."""

from collections.abc import Sequence

from glassrun._core.batch import Batch
from glassrun._runs.history import Fork
from glassrun._torch.distributed.processes import Processes
from glassrun._util.errors import warn


class Skips:
    """Every other example keeps its step, so that a fork can be compared with its parent."""

    def __init__(self, forks: Sequence[Fork], processes: Processes) -> None:
        self._processes = processes
        self._steps = {step for fork in forks for step in fork.skip_steps}
        self._examples = [(f.after, set(f.skip_examples)) for f in forks if f.skip_examples]

    def apply(self, number: int, batch: Batch) -> Batch:
        skipped = [each for after, each in self._examples if after < number]
        if skipped and batch.drawn is not None:
            dropped, start = list[int](), 0
            for part in batch.per_process or (batch,):
                dropped += [start + row for row in _rows_of(part, skipped)]
                start += part.rows
            batch = batch.without(dropped, self._processes.sum)
        return batch._replace(skipped=True) if number in self._steps else batch


def _rows_of(batch: Batch, skipped: list[set[int]]) -> list[int]:
    drawn = [] if batch.drawn is None else batch.drawn.tolist()
    if not (found := {one for each in skipped for one in each.intersection(drawn)}):
        return []
    if (examples := batch.examples) is None:
        warn("A skipped example could not be told from the rest of its batch, so all are left out.")
    return [row for row in range(batch.rows) if examples is None or examples[row] in found]
