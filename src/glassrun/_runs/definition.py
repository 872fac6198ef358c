"""How a run was started: its command, its code and its machine."""

import hashlib
import platform
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import torch

import glassrun


def versions() -> dict[str, str]:
    return {
        "glassrun": glassrun.__version__,
        "torch": torch.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
    }


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type} {torch.backends.cpu.get_cpu_capability()}"


def script_marks(name: str) -> dict[str, str]:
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
