"""Scores a model on every example once: on request, as a hook, or beside a trainer."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import torch
from pydantic import PositiveInt
from torch import nn

from glassrun._core.losses import (
    Loss,
    check_loss,
    read_loss,
    usual_mistakes_named,
)
from glassrun._core.metrics import Mean, Metric, computed, merged
from glassrun._core.snapshot import Snapshot
from glassrun._data.readers.feeds import batches_once, check_batches
from glassrun._runs.building import ModelSource
from glassrun._runs.run import Run, run_store
from glassrun._runs.store import Store
from glassrun._torch.clock import at_step, step_of
from glassrun._torch.devices import Precision, autocast, device_of, resolve_precision
from glassrun._torch.distributed.processes import ALONE, Processes
from glassrun._torch.modules import GradientsOnDemand, evaluating
from glassrun._torch.seeding import globals_preserved, seed_globals
from glassrun._training.evaluation.watching import (
    load_unless_gone,
    unscored_steps,
    wait_for_checkpoint,
)
from glassrun._training.step import Step, context_of
from glassrun._util.errors import GlassrunError, log
from glassrun._util.files import StrPath
from glassrun._util.locks import ProcessLock
from glassrun._util.order import derive_seed
from glassrun._util.settings import check_fields
from glassrun._util.signals import Interrupted
from glassrun.summary import SummaryWriter

Results = dict[str, Any]


@dataclass(eq=False)
class Evaluator:
    """Scores a model on all of `data`, with the loss and metrics of `loss(model, batch)`.

        held_out = Evaluator(loss, InputReader(records, batch_size=256))
        held_out.run(model)                    # {"examples": ..., "loss": ...}
        hooks = {"eval": every(500, held_out)}
        held_out.watch("runs/points", net)     # in a process of its own

    If `max_batches` stops it before the end of the data, the results hold `"partial": True`.
    """

    loss: Loss
    data: Iterable[Any] = field(repr=False)
    _: KW_ONLY
    max_batches: PositiveInt | None = None
    precision: Precision = "float32"

    def __post_init__(self) -> None:
        check_fields(self)
        check_loss(self.loss)
        check_batches(self.data)

    def run(self, model: nn.Module) -> Results:
        """Score `model` on its own device, in this process alone."""
        return self._score(model, ALONE)[0]

    def __call__(self, step: Step) -> Results:
        """Run as a hook. The processes share the work, and results go under the hook's name."""
        context = context_of(step)
        processes = context.engine.forward.processes
        with step.averaged() as model:
            results, metrics = self._score(model, processes, context.is_interrupted)
        context.writers.record(context.hook, step.number, results, metrics)
        return results

    def watch(
        self,
        run_dir: StrPath,
        model: ModelSource | None = None,
        *,
        name: str = "eval",
        device: str | torch.device | None = None,
        on_result: Callable[[Results], None] | None = None,
    ) -> list[Results]:
        """Score each checkpoint of a run as it appears, and return the results when training ends.

        Call it in a process beside the trainer, which need not have started yet. `model` is as in
        `Run.load`. The results are written to the run's folder `name`, and are passed to
        `on_result` or else printed. A checkpoint that an earlier `watch` scored is skipped.
        """
        wait_for_checkpoint(Store(run_dir))
        run = Run(run_dir)
        (run.path / name).mkdir(exist_ok=True)
        scored: list[Results] = []
        with ExitStack() as cleanup:
            lock = ProcessLock(run.path / name / ".lock")
            cleanup.callback(lock.release)
            if not lock.acquire():
                raise GlassrunError(f"Another evaluator is already writing {run.path / name}.")
            writer = None
            for step in unscored_steps(run, name):
                if (loaded := load_unless_gone(run, model, step)) is None:
                    continue
                model = loaded if device is None else loaded.to(device)
                results, metrics = self._score(model, ALONE)
                if writer is None:
                    # A folder takes one writer, and the trainer's own evaluator may have this one.
                    folder = run.path / name / ("watch" * (name in run.config["trainer"]["hooks"]))
                    writer = cleanup.enter_context(SummaryWriter(folder, purge_step=step))
                summarize(writer, step, metrics)
                writer.flush()
                scored.append({"step": step, **results})
                run_store(run).write_results(name, step, {**scored[-1], "watched": True})
                with suppress(OSError):  # What a bucket misses goes with the next results.
                    run_store(run).publish()
                if on_result:
                    on_result(scored[-1])
                else:
                    log.info(describe(name, step, results))
        return scored

    def _score(
        self, model: nn.Module, processes: Processes, is_interrupted: Callable[[], bool] = bool
    ) -> tuple[Results, dict[str, Metric]]:
        device = device_of(model)
        precision = resolve_precision(self.precision, device)
        metrics: dict[str, Metric] = {}
        examples, interrupted = 0, False
        with_or_without_gradients = GradientsOnDemand()
        with ExitStack() as scope:
            scope.enter_context(Snapshot.of_forward_pass(model, self.loss))
            scope.enter_context(evaluating(model))
            scope.enter_context(globals_preserved(device))
            scope.enter_context(usual_mistakes_named())
            scope.enter_context(at_step(step_of(model)))
            seed_globals(derive_seed("evaluation"), device)
            batches = scope.enter_context(closing(batches_once(self.data, processes, device)))
            for batch in itertools.islice(batches, self.max_batches):
                if interrupted := is_interrupted():
                    break
                with autocast(precision, device):
                    loss = functools.partial(self.loss, model, batch.data)
                    _, found = read_loss(with_or_without_gradients(loss), batch.rows)
                metrics = merged(metrics, {name: _on_host(one) for name, one in found.items()})
                examples += batch.rows
            partial = not interrupted and next(batches, None) is not None
        if processes.any([interrupted])[0]:
            raise Interrupted
        parts, counts, cuts = zip(*processes.gather((metrics, examples, partial)), strict=True)
        metrics, examples = functools.reduce(merged, parts), sum(counts)
        if not examples:
            raise GlassrunError("The data to evaluate on yields no batches.")
        marks = {"partial": True} if any(cuts) else {}
        return {"examples": examples, **computed(metrics), **marks}, metrics


def describe(name: str, step: int, results: Mapping[str, Any]) -> str:
    """One line, without the results for each class, and then one for each of several problems."""
    lines = [f"{name} at step {step}: {_figures(results)}"]
    # A class may be called "examples" too, and its precision is no count.
    counts = (k for k, v in results.items() if k.endswith("/examples") and isinstance(v, int))
    for start in (key.removesuffix("examples") for key in counts):
        own = {k.removeprefix(start): v for k, v in results.items() if k.startswith(start)}
        lines.append(f"  {start[:-1]}: {_figures(own)}")
    return "\n".join(lines)


def _figures(results: Mapping[str, Any]) -> str:
    values = [
        f"{key} {value:.4g}"
        for key, value in results.items()
        if isinstance(value, float) and "/" not in key
    ]
    extent = f"{'partial: ' * ('partial' in results)}{results['examples']} examples"
    return f"{'  '.join(values)}  ({extent})"


def _on_host(metric: Metric) -> Metric:
    """Sums of many batches need float64, which not every device has."""
    if isinstance(metric, Mean):
        return replace(metric, total=float(metric.total), count=float(metric.count))
    return metric


def summarize(writer: SummaryWriter, step: int, metrics: Mapping[str, Metric]) -> None:
    for tag, value in computed(metrics).items():
        writer.add_scalar(tag, value, step)
    for tag, metric in metrics.items():
        if (picture := metric.picture()) is not None:
            writer.add_image(tag, picture, step, dataformats="HWC")
