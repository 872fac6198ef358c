"""What defines a run besides its options: the model, the optimizers, the code and the machine."""

import dataclasses
import hashlib
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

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
    device = engine.device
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
            **_script(command[0] if command else ""),
        },
        "command": list(command),
        "threads": torch.get_num_threads(),
        "processes": engine.forward.processes.size,
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{device.type} {torch.backends.cpu.get_cpu_capability()}",
    }


def _schedule(schedule: Any) -> Any:
    """Any other function is known by its name, and by its factors in the journal."""
    if isinstance(schedule, Schedule):
        return dataclasses.asdict(schedule)
    return schedule and getattr(schedule, "__name__", type(schedule).__name__)


def _script(name: str) -> dict[str, str]:
    path = Path(name)
    is_users = path.suffix == ".py" and path.name != "__main__.py" and path.is_file()
    found = {"script": hashlib.sha256(path.read_bytes()).hexdigest()[:16]} if is_users else {}
    revision = _revision(path.resolve().parent if is_users else Path.cwd())
    return found | ({"revision": revision} if revision else {})


@cache
def _revision(folder: Path) -> str | None:
    """Asked once, since a process goes on with the code that it has imported."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True, timeout=5
        ).stdout.strip()
    return None
