"""What a run tells TensorBoard with no set-up."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from glassrun._training.hooks import Step
from glassrun._training.update import Updater
from glassrun._util.errors import GlassrunError, warn
from glassrun.summary import SummaryWriter


@contextmanager
def write_errors_tolerated() -> Iterator[None]:
    """Summaries that cannot be written yet are kept for later, so training need not stop."""
    try:
        yield
    except OSError as error:
        warn(f"{error}. Training goes on.")


class _Silent:
    """The writer of every process but the first."""

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments, **options: None


class Reporter:
    def __init__(self, run_dir: Path, resumed_step: int, writes: bool) -> None:
        self.run_dir, self.resumed_step, self.writes = run_dir, resumed_step, writes
        self.examples, self.waited = 0, 0.0
        self.last_logged = resumed_step
        self._since = time.perf_counter()
        self._writers: dict[str, Any] = {}

    def writer(self, folder: str) -> SummaryWriter:
        if folder not in self._writers:
            path, purge = self.run_dir / folder, self.resumed_step + 1
            self._writers[folder] = SummaryWriter(path, "", purge) if self.writes else _Silent()
        writer: SummaryWriter = self._writers[folder]
        return writer

    def flush(self) -> None:
        for writer in list(self._writers.values()):
            writer.flush()

    def close(self) -> None:
        for writer in self._writers.values():
            with write_errors_tolerated():
                writer.close()

    def log(self, step: Step, updater: Updater, skipped: int) -> None:
        now = time.perf_counter()
        scalars: dict[str, Any] = {name: one.compute() for name, one in step._metrics.items()}
        for index, group in enumerate(updater.optimizers.groups):
            scalars[f"learning_rate/group_{index}" if index else "learning_rate"] = group["lr"]
        scalars["gradient_norm"] = updater.gradient_norm()
        scalars["examples_per_second"] = self.examples / (now - self._since)
        scalars["data_wait_share"] = self.waited / (now - self._since)
        if updater.scale is not None:
            scalars["loss_scale"] = updater.scale.value
        if skipped:
            scalars["skipped_steps"] = skipped
        self.examples, self.waited, self._since, self.last_logged = 0, 0.0, now, step.number
        with write_errors_tolerated():
            writer = self.writer("train")
            for tag, value in scalars.items():
                writer.add_scalar(tag, value, step.number)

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
    def graph_of(self, model: nn.Module) -> Iterator[None]:
        """Draw the graph from the first call that the block makes to the model."""
        calls: list[tuple[Any, Any]] = []
        with model.register_forward_pre_hook(
            lambda _, *call: calls.append(call) if not calls else None, with_kwargs=True
        ):
            yield
        try:
            if not calls:
                raise GlassrunError("the loss does not call the model itself")
            arguments, options = calls[0]
            traced = _WithOptions(model) if arguments and options else model
            inputs = (arguments, options) if arguments and options else arguments or options
            with write_errors_tolerated():
                self.writer("train").add_graph(traced, inputs)
        except GlassrunError as error:
            warn(f"TensorBoard will show no graph: {str(error).splitlines()[0]}")


class _WithOptions(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return self.model(*arguments, **options)
