"""A finished step, as hooks and the caller's own loop see it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from glassrun._core.batch import Batch
from glassrun._core.losses import Loss
from glassrun._core.metrics import Mean, Metric, computed
from glassrun._torch.devices import autocast
from glassrun._torch.distributed.processes import Processes
from glassrun._training.engine import Engine, Outcome
from glassrun._training.modes import WholeModelMode
from glassrun._training.stopping import Stopping
from glassrun.summary import SummaryWriter


class Outlet(Protocol):
    """Where hooks write."""

    @property
    def run_dir(self) -> Path: ...
    def writer(self, folder: str) -> SummaryWriter: ...
    def record(
        self, name: str, number: int, results: Mapping[str, Any], metrics: Mapping[str, Metric]
    ) -> None: ...
    def record_monitored(self, name: str, number: int, results: Mapping[str, Any]) -> None: ...


@dataclass(kw_only=True)
class Scene:
    """What is around a step."""

    engine: Engine
    mode: WholeModelMode
    stopping: Stopping
    results: Callable[[], Mapping[str, Mapping[str, Any]]]
    outlet: Outlet
    is_interrupted: Callable[[], Any] = field(default=lambda: False)

    @contextmanager
    def lent_to(self, step: "Step", hook: str) -> Iterator[None]:
        step._hook = hook
        try:
            with self.engine.forward.gathering_on_demand(self.engine.state.optimizers.holders):
                yield
        finally:
            self.mode.settle()


def restored_step(scene: Scene, share: Batch, saved: Mapping[str, Any]) -> "Step":
    metrics = {name: Mean(value, 1) for name, value in saved["metrics"].items()}
    return Step(scene, share, Outcome(metrics, saved["rates"], lambda: saved["norm"], True))


class Step:
    """A finished step. `number` counts from 1, and `batch` is this process's part.

    `examples` are the numbers of that part's rows in an InputReader's source, and otherwise None.
    """

    __slots__ = ("_hook", "_outcome", "_scene", "batch", "examples", "number")

    def __init__(self, scene: Scene, share: Batch, outcome: Outcome) -> None:
        self.number, self.batch = scene.engine.state.number, share.data
        self.examples = share.examples
        self._scene, self._outcome, self._hook = scene, outcome, ""

    def __repr__(self) -> str:
        return f"<Step {self.number}>"

    @property
    def model(self) -> nn.Module:
        """The module that is being trained, with its weights after this step."""
        self._scene.engine.forward.gather()
        return self._scene.engine.state.model

    @property
    def metrics(self) -> dict[str, float]:
        """The global batch's loss and other means. Reading them waits for the device."""
        return computed(self._outcome.metrics)

    @property
    def gradient_norm(self) -> float:
        """Before clipping. Reading it waits for the device."""
        return float(self._outcome.gradient_norm())

    @property
    def optimizers(self) -> Any:
        """In order, or by name if `optimizer` returned a dict."""
        return self._scene.engine.state.optimizers.shown

    @property
    def rates(self) -> list[float]:
        """The learning rate that each parameter group had in this step, schedule included."""
        return list(map(float, self._outcome.rates))

    @property
    def results(self) -> Mapping[str, Mapping[str, Any]]:
        """The latest results of each hook that returns any, as in `results["eval"]["loss"]`."""
        return self._scene.results()

    @property
    def writer(self) -> SummaryWriter:
        """The writer of `train/`. On every process but the first it writes nothing."""
        return self._scene.outlet.writer("train")

    @property
    def run_dir(self) -> Path:
        """Where the run is written. In a replay it is a temporary folder."""
        return self._scene.outlet.run_dir

    @property
    def loss_function(self) -> Loss:
        """The trainer's loss, for another pass over the batch."""
        return self._scene.engine.settings.loss

    def autocast(self) -> AbstractContextManager[Any]:
        """The precision that training runs the loss in."""
        backward = self._scene.engine.settings.backward
        return autocast(backward.precision, backward.device)

    @contextmanager
    def averaged(self) -> Iterator[nn.Module]:
        """The model with the moving average in place of its weights, if the run has `ema`."""
        engine = self._scene.engine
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
        self._scene.stopping.state.asked = True

    def _saved(self) -> dict[str, Any]:
        return {"metrics": self.metrics, "rates": self.rates, "norm": self.gradient_norm}

    # What an Evaluator needs

    @property
    def _processes(self) -> Processes:
        return self._scene.engine.forward.processes

    def _is_interrupted(self) -> bool:
        return bool(self._scene.is_interrupted())

    def _record(self, results: Mapping[str, Any], metrics: Mapping[str, Metric]) -> None:
        self._scene.outlet.record(self._hook, self.number, results, metrics)
