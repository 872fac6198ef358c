"""Leaves out of training the examples and steps that a run's forks name."""

from collections.abc import Sequence

from glassrun._core.batch import Batch
from glassrun._runs.history import Fork
from glassrun._torch.distributed.processes import Processes


class Skips:
    """Every other example keeps its step, so that a fork can be compared with its parent."""

    def __init__(self, forks: Sequence[Fork], processes: Processes) -> None:
        self._processes = processes
        self._steps = {step for fork in forks for step in fork.skip_steps}
        self._examples = [(f.after, set(f.skip_examples)) for f in forks if f.skip_examples]

    def apply(self, number: int, batch: Batch) -> Batch:
        skipped = [each for after, each in self._examples if after < number]
        if skipped and batch.examples is not None:
            numbered = enumerate(batch.examples[: batch.rows].tolist())
            dropped = [row for row, one in numbered if any(one in each for each in skipped)]
            batch = batch.without(dropped, self._processes.sum)
        return batch._replace(skipped=True) if number in self._steps else batch
