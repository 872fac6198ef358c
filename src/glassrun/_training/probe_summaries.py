"""The hook that sends probes to TensorBoard."""

from typing import Any

import numpy as np

from glassrun._core.snapshot import Snapshot
from glassrun._probes.capturing import MAX_BYTES, capture
from glassrun._probes.views import all_numbers, heat_map, series, statistics
from glassrun._torch.modules import GradientsOnDemand
from glassrun._training.step import Step


class ProbeSummaries:
    """Logs statistics, a histogram and a heat map of each matching tensor, under `probes/`.

        hooks={"probes": every(100, ProbeSummaries("blocks.*.scores"))}

    It runs the loss once more on the step's batch, so the values are those after the update.
    """

    def __init__(self, *patterns: str, max_bytes: int = MAX_BYTES) -> None:
        self._patterns, self._max_bytes = patterns, max_bytes
        self._with_or_without_gradients = GradientsOnDemand()

    def __call__(self, step: Step) -> None:
        def run() -> Any:
            with (
                Snapshot.of_forward_pass(step.model, step.loss_function),
                step.autocast(),
                capture(step.model, *self._patterns, max_bytes=self._max_bytes) as seen,
            ):
                step.loss_function(step.model, step.batch)
            return seen

        seen = self._with_or_without_gradients(run)
        for name, values in series(seen).items():
            tag, numbers = f"probes/{name}", all_numbers(values)
            found = statistics(numbers)
            for statistic, value in found.items():
                step.writer.add_scalar(f"{tag}/{statistic}", value, step.number)
            if "mean" in found:
                step.writer.add_histogram(f"{tag}/histogram", numbers, step.number)
            if picture := heat_map(name, values):
                pixels = np.asarray(picture)
                step.writer.add_image(f"{tag}/heat_map", pixels, step.number, dataformats="HWC")
