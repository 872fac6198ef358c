"""What a run tells TensorBoard with no set-up."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import nn

from glassrun._core.batch import Batch
from glassrun._core.metrics import Metric
from glassrun._core.program import StepResult
from glassrun._runs.store import Store
from glassrun._torch.devices import autocast, memory_in_use
from glassrun._training.engine import Engine
from glassrun._training.evaluation.evaluator import describe, summarize
from glassrun._training.settings import TrackerName
from glassrun._training.step import Silent
from glassrun._training.trackers import Tracker
from glassrun._util.errors import GlassrunError, GlassrunWarning, log, warn, write_errors_tolerated
from glassrun._util.settings import flattened
from glassrun.summary import SummaryWriter

_Call = tuple[tuple[Any, ...], dict[str, Any]]


class _RunWriter(SummaryWriter):
    """Trouble with the disk is a warning in a hook too, and a deleted file is begun again."""

    def __init__(self, folder: Path, purge_step: int, tracker: Tracker | None) -> None:
        super().__init__(folder, purge_step=purge_step)
        self._tracker, self._prefix = tracker, folder.name
        self._outbox.tolerate(lambda error: warn(f"{error}. Training goes on."))

    def add_scalar(
        self, tag: str, scalar_value: Any, global_step: Any = None, *rest: Any, **options: Any
    ) -> None:
        super().add_scalar(tag, scalar_value, global_step, *rest, **options)
        if self._tracker:
            self._tracker.add(f"{self._prefix}/{tag}", scalar_value, self._last_steps[tag])


class Reporter:
    def __init__(self, store: Store, resumed_step: int, writes: bool) -> None:
        self.store, self.resumed_step, self.writes = store, resumed_step, writes
        self._examples, self._waited = 0, 0.0
        self.last_logged, self._has_ended = resumed_step, False
        self._since = time.perf_counter()
        self._writers: dict[str, Any] = {}
        self._tracker: Tracker | None = None
        self._recorded: dict[tuple[str, int], Mapping[str, Any]] = {}

    @property
    def run_dir(self) -> Path:
        return self.store.path

    def writer(self, folder: str) -> SummaryWriter:
        if folder not in self._writers and self.writes:
            with write_errors_tolerated():
                self._writers[folder] = _RunWriter(
                    self.run_dir / folder, self.resumed_step + 1, self._tracker
                )
        writer: SummaryWriter = self._writers.get(folder, Silent())
        return writer

    def flush(self) -> None:
        for writer in list(self._writers.values()):
            with suppress(GlassrunWarning):  # Raised, if warnings are errors. The save comes first.
                writer.flush()

    def close(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        for writer in self._writers.values():
            writer.close()
        if self._tracker and isinstance(error, Exception | SystemExit):
            self._tracker.close("failed")
        elif self._tracker:
            self._tracker.close("finished" if self._has_ended else "interrupted")

    def track(self, name: TrackerName | None, config: Mapping[str, Any]) -> None:
        self._tracker = name and Tracker(name, self.store, flattened(config))

    def record(
        self, name: str, number: int, results: Mapping[str, Any], metrics: Mapping[str, Metric]
    ) -> None:
        if self.writes:
            log.info(describe(name, number, results))
            summarize(self.writer(name), number, metrics)
            self._write_results(name, number, results)

    def record_monitored(self, name: str, number: int, results: Mapping[str, Any]) -> None:
        """The best checkpoint is found from files, which a hook that is no Evaluator needs too."""
        known = self._recorded.get((name, number), {})
        if self.writes and (own := {k: v for k, v in results.items() if k not in known}):
            for tag, value in own.items():
                self.writer(name).add_scalar(tag, value, number)
            self._write_results(name, number, {**known, **own})

    def _write_results(self, name: str, number: int, results: Mapping[str, Any]) -> None:
        self._recorded = {(name, number): results}
        with write_errors_tolerated():
            self.store.write_results(name, number, {"step": number, **results})

    def note_batch(self, rows: int, seconds_waited: float) -> None:
        self._examples += rows
        self._waited += seconds_waited

    def note_end(self) -> None:
        self._has_ended = True

    def log(self, engine: Engine, result: StepResult, of_the_data: Mapping[str, float]) -> None:
        now, state = time.perf_counter(), engine.state
        scalars: dict[str, Any] = {name: one.compute() for name, one in result.metrics.items()}
        for index, rate in enumerate(result.rates):
            scalars[f"learning_rate/group_{index}" if index else "learning_rate"] = rate
        scalars["gradient_norm"] = result.gradient_norm
        if self._examples:
            scalars["examples_per_second"] = self._examples / (now - self._since)
            scalars["data_wait_share"] = self._waited / (now - self._since)
        if (memory := memory_in_use(engine.device)) is not None:
            scalars["device_memory_gib"] = memory / 2**30
        if state.scale is not None:
            scalars["loss_scale"] = state.scale.value
        if state.skipped:
            scalars["skipped_steps"] = state.skipped
        self._examples, self._waited, self._since, self.last_logged = 0, 0.0, now, state.number
        writer = self.writer("train")
        for tag, value in {**scalars, **of_the_data}.items():
            writer.add_scalar(tag, value, state.number)

    def log_hparams(self, hparams: Mapping[str, Any]) -> None:
        """TensorBoard keeps the first hparams that it finds, so earlier ones must go."""
        if self.writes:
            for outdated in self.run_dir.glob("events.out.tfevents.*.hparams"):
                outdated.unlink()
            with (
                write_errors_tolerated(),
                SummaryWriter(self.run_dir, filename_suffix=".hparams") as writer,
            ):
                writer.add_hparams({k: v for k, v in hparams.items() if v is not None}, {})

    @contextmanager
    def graph_of_next_step(self, engine: Engine, batch: Batch) -> Iterator[None]:
        """Draw the graph from the first call that the block's step makes to the model."""
        model, calls = engine.state.model, list[_Call]()

        def note(_: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
            calls[:] = calls or [(arguments, options)]
            if engine.forward.compiled:
                raise _CalledError

        # A hook on the model would be compiled in, so a compiled one begins a step of its own.
        with model.register_forward_pre_hook(note, with_kwargs=True) as watching:
            if engine.forward.compiled:
                with engine.rehearsal(batch, _stop) as begin, suppress(_CalledError):
                    begin()
                watching.remove()
            yield
        if not calls:
            log.info(
                "TensorBoard will show no graph, since the loss calls only parts of the model."
            )
            return
        arguments, options = calls[0]
        traced = _WithOptions(model) if arguments and options else model
        inputs = (arguments, options) if arguments and options else arguments or options
        try:
            with autocast(engine.settings.backward.precision, engine.device):
                self.writer("train").add_graph(traced, inputs)
        except GlassrunError as error:
            warn(f"TensorBoard will show no graph: {str(error).splitlines()[0]}")


class _CalledError(Exception):
    pass


def _stop(*_: Any) -> None:
    raise _CalledError


class _WithOptions(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return self.model(*arguments, **options)
