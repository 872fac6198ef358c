"""Averages a run's checkpoints into one."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from glassrun._runs.checkpoints import (
    AVERAGE,
    MODEL,
    is_average,
    is_checkpoint,
    verified,
    write_checkpoint,
)
from glassrun._runs.run import ALL_ROWS, Run, find_checkpoint, run_store
from glassrun._runs.tensor_files import file_chunks, pack, read_tree
from glassrun._util.errors import GlassrunError

_OF_THE_MODEL = (
    "step",
    "left_out",
    "left_out_digests",
    "left_out_from",
    "attributes",
    "reads_step",
)


def average_checkpoints(
    run: Run, steps: Sequence[int] | None = None, *, name: str = "average"
) -> Path:
    """Average the weights of a run's checkpoints, and return the folder of the new checkpoint.

    `steps` defaults to all that the run has kept. Load the result with `Run.load(step=name)` or
    `--checkpoint name`. Tensors that are not floating point, such as counters, are taken from the
    newest of the checkpoints. In a run with `ema`, the weights are the moving averages, which
    `Run.load` gives too.
    """
    if not re.fullmatch(r"[A-Za-z][\w-]*", name) or name in ("latest", "best", ALL_ROWS):
        raise GlassrunError(
            f"An average cannot be named {name!r}. Start with a letter, and avoid latest, best "
            f"and {ALL_ROWS}."
        )
    steps = sorted(set(run.steps if steps is None else steps))
    if not steps:
        raise GlassrunError(f"{run.path} has no checkpoints to average.")
    target = run_store(run).checkpoints.folder / name
    if target.is_file() or (target.exists() and is_checkpoint(target) and not is_average(target)):
        raise GlassrunError(f"{target} is not an average. Move it, or choose another name.")
    write_average([find_checkpoint(run, step) for step in steps], target)
    run_store(run).publish()
    return target


def write_average(folders: Sequence[Path], target: Path, **notes: int) -> None:
    means: dict[str, Any] = {}
    steps = []
    for count, folder in enumerate(folders, 1):
        _, state = saved = verified(folder, only=(MODEL, AVERAGE))
        steps.append(state["step"])
        newest = read_tree(folder / MODEL)
        moving = read_tree(folder / AVERAGE) if saved.holds(AVERAGE) else {}
        newest |= {key: moving[key].to(newest[key].dtype) for key in moving.keys() & newest}
        for key, value in newest.items():
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                # Equal values are left alone, or the -inf of a stored mask would become NaN.
                mean, value = means.get(key, value.double()), value.double()
                means[key] = torch.where(mean == value, mean, mean + (value - mean) / count)
    weights = newest | {key: mean.to(newest[key].dtype) for key, mean in means.items()}
    kept = {key: state[key] for key in _OF_THE_MODEL if key in state}
    files = {MODEL: file_chunks(pack(weights))}
    write_checkpoint(target, {**kept, "average_of": steps, **notes}, files)
