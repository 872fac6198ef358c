"""The model and the task behind what `predict`, `export` and `serve` are given."""

from pathlib import Path

from torch import nn

import glassrun._tasks.labelled
import glassrun._tasks.text  # noqa: F401  (the two register the tasks of the shipped kinds)
from glassrun._data.info import DataInfo
from glassrun._data.problem import Problem
from glassrun._runs.run import Run, Which
from glassrun._tasks.hparams import HParams
from glassrun._tasks.tasks import Task, default_task
from glassrun._util.errors import GlassrunError


def model_of(source: Run | nn.Module, step: Which) -> nn.Module:
    if isinstance(source, Run):
        return source.load(step=step)
    if not isinstance(source, nn.Module):
        raise GlassrunError(f"Give a glassrun.Run(run_dir) or an nn.Module. Found {source!r:.60}.")
    if step is not None:
        raise GlassrunError("`step` needs a Run. For a module, use run.load(model, step=...).")
    return source


def task_of(source: Run | Problem | DataInfo | None) -> Task:
    """A run's own task, or else the one that the data's kind brings."""
    if isinstance(source, Run):
        return source.recipe()._task
    if not isinstance(source, DataInfo):
        source = DataInfo(
            name=getattr(source, "name", "input"),
            features=getattr(source, "features", {}),
            kind=source.kind if source else None,
            assets=Path(),
            sizes={},
        )
    return default_task(HParams(), source)
