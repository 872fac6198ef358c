"""A finished step, as hooks and the caller's own loop see it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from glassrun._core.batch import Batch
from glassrun._core.losses import Loss
from glassrun._core.metrics import Metric, computed
from glassrun._core.program import StepResult
from glassrun._torch.devices import autocast
from glassrun._training.engine import Engine
from glassrun._training.modes import WholeModelMode
from glassrun._training.stopping import Stopping
from glassrun._util.order import Indices
from glassrun.summary import SummaryWriter


class Writers(Protocol):
    """Where hooks write."""

    @property
    def run_dir(self) -> Path: ...
    def writer(self, folder: str) -> SummaryWriter: ...
    def record(
        self, name: str, number: int, results: Mapping[str, Any], metrics: Mapping[str, Metric]
    ) -> None: ...
    def record_monitored(self, name: str, number: int, results: Mapping[str, Any]) -> None: ...


class Silent:
    """Stands in for a writer, or for `Writers`, where nothing is to be written."""

    def __init__(self, run_dir: Path = Path()) -> None:
        self.run_dir = run_dir

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments, **options: self if name == "writer" else None


@dataclass(kw_only=True)
class StepContext:
    """What all of a program's steps share."""

    engine: Engine
    mode: WholeModelMode
    stopping: Stopping
    results: Callable[[], Mapping[str, Mapping[str, Any]]]
    writers: Writers
    is_interrupted: Callable[[], bool]
    hook: str = ""  # The name of the one that is running

    @contextmanager
    def in_hook(self, name: str) -> Iterator[None]:
        self.hook = name
        try:
            with self.engine.forward.gathering_on_demand(self.engine.state.optimizers.holders):
                yield
        finally:
            self.mode.settle()


def context_of(step: "Step") -> StepContext:
    return step._context


class Step:
    """A finished step. `number` counts from 1, and `batch` is this process's part."""

    __slots__ = ("_batch", "_context", "_result", "batch", "number")

    def __init__(self, context: StepContext, batch: Batch, result: StepResult) -> None:
        self.number, self.batch = context.engine.state.number, batch.data
        self._batch, self._context, self._result = batch, context, result

    def __repr__(self) -> str:
        return f"<Step {self.number}>"

    @property
    def examples(self) -> Indices | None:
        """The numbers of the rows of `batch` in the data set, or None if they have none."""
        return self._batch.examples

    @property
    def model(self) -> nn.Module:
        """The module that is being trained, with its weights after this step."""
        self._context.engine.forward.gather()
        return self._context.engine.state.model

    @property
    def metrics(self) -> dict[str, float]:
        """The global batch's loss and other means. Reading them waits for the device."""
        return computed(self._result.metrics)

    @property
    def gradient_norm(self) -> float:
        """Before clipping. Reading it waits for the device."""
        return float(self._result.gradient_norm)

    @property
    def optimizers(self) -> Any:
        """In order, or by name if `optimizer` returned a dict."""
        return self._context.engine.state.optimizers.shown

    @property
    def rates(self) -> list[float]:
        """The learning rate that each parameter group had in this step, schedule included."""
        return list(map(float, self._result.rates))

    @property
    def results(self) -> Mapping[str, Mapping[str, Any]]:
        """The latest results of each hook that returns any, as in `results["eval"]["loss"]`."""
        return self._context.results()

    @property
    def writer(self) -> SummaryWriter:
        """The writer of `train/`. On every process but the first it writes nothing."""
        return self._context.writers.writer("train")

    @property
    def run_dir(self) -> Path:
        """Where the run is written. In a replay it is a temporary folder."""
        return self._context.writers.run_dir

    @property
    def loss_function(self) -> Loss:
        """The trainer's loss, for another pass over the batch."""
        return self._context.engine.settings.loss

    def autocast(self) -> AbstractContextManager[Any]:
        """The precision that training runs the loss in."""
        backward = self._context.engine.settings.backward
        return autocast(backward.precision, backward.device)

    @contextmanager
    def averaged(self) -> Iterator[nn.Module]:
        """The model with the moving average in place of its weights, if the run has `ema`."""
        engine = self._context.engine
        if engine.state.average is None:
            yield self.model
            return
        swap = ExitStack()
        with engine.forward.as_shards():
            swap.enter_context(engine.state.average.in_place())
        try:
            yield self.model
        finally:
            with engine.forward.as_shards():
                swap.close()

    def stop(self) -> None:
        """End training after this step, on every process."""
        self._context.stopping.state.asked = True
