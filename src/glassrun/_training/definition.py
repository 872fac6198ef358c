"""What defines a run besides its options: the model, the optimizers, the code and the machine."""

import dataclasses
import sys
from typing import Any

import torch

from glassrun._runs.definition import device_name, script_marks
from glassrun._training.program import TrainingProgram
from glassrun._training.schedules import Schedule


def describe(program: TrainingProgram) -> dict[str, Any]:
    optimizers, engine = program.train_state.optimizers, program.engine
    modules = program.structure["settings"].items()
    groups = {
        f"{name}.{index}.{key}": value
        for name, groups in zip(optimizers.named, optimizers.initial, strict=True)
        for index, group in enumerate(groups)
        for key, value in group.items()
        if key not in ("params", "param_names")
    }
    schedulers = {
        f"{type(one).__name__}.{key}": value
        for one in program.train_state.schedulers.all
        for key, value in vars(one).items()
        if key[0] != "_" and key != "last_epoch" and isinstance(value, int | float | str)
    }
    # At a prompt or in a notebook, the process's arguments would not run this program again.
    command = [] if hasattr(sys, "ps1") else sys.argv
    return {
        "model": {
            ".".join(key).lstrip("."): shown
            for key, shown in modules
            if (key[1], shown) != ("requires_grad", "True")
        },
        "optimizer": groups,
        "schedule": _schedule(optimizers.schedule),
        "scheduler": schedulers,
        "code": {
            "model": f"{sum(program.structure['code'].values()) & 0xFFFFFFFF:08x}",
            "loss": f"{program.structure['loss']:08x}",
            **script_marks(command[0] if command else ""),
        },
        "command": list(command),
        "threads": torch.get_num_threads(),
        "processes": engine.forward.processes.size,
        "device": device_name(engine.device),
    }


def _schedule(schedule: Any) -> Any:
    """Any other function is known by its name, and by its factors in the journal."""
    if isinstance(schedule, Schedule):
        return dataclasses.asdict(schedule)
    return schedule and getattr(schedule, "__name__", type(schedule).__name__)
