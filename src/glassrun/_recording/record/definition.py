"""The `run.json` of a recorded script."""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from glassrun._core.reachable import is_users
from glassrun._recording.record.opening import launch_mark
from glassrun._recording.record.request import Request
from glassrun._runs.checkpoints import RUN_FORMAT
from glassrun._runs.definition import device_name, script_marks, versions
from glassrun._torch.devices import device_of
from glassrun._util.redaction import redacted

_MOST_MODULES = 2000
_RESUME = re.compile(r"(-|(?=.*=))[^=]*(resume|ckpt[-_]path)")


@dataclass(frozen=True)
class Place:
    """Among the processes that train together."""

    rank: int = 0
    size: int = 1

    @staticmethod
    def now() -> "Place":
        is_joined = dist.is_available() and dist.is_initialized()
        return Place(dist.get_rank(), dist.get_world_size()) if is_joined else Place()


def describe(
    request: Request, model: nn.Module, optimizers: list[Optimizer], precision: str, limit: str
) -> dict[str, Any]:
    groups = {
        f"{type(one).__name__}{f'#{place}' if place else ''}.{index}.{key}": value
        for place, one in enumerate(optimizers)
        for index, group in enumerate(one.param_groups)
        for key, value in group.items()
        if isinstance(value, int | float | str | tuple) and key not in ("params", "param_names")
    }
    modules = list(model.named_modules())[:_MOST_MODULES]
    now = circumstances(request.words, device_of(model), request.folder)
    config = {
        "format": RUN_FORMAT,
        "optimizers": [type(one).__name__ for one in optimizers],
        "trainer": {"precision": precision, "monitor": "loss", "hooks": [], "seed": 0},
        "recording": {
            "command": request.words,  # For a replay
            "entropy": request.entropy,
            "hash_seed": request.hash_seed,
            "is_launched": request.is_launched,
            "launch": launch_mark(),
            "limit": limit,
        },
        "versions": now["versions"],
        "definition": {
            "model": {k or "model": f"{type(v).__name__}({v.extra_repr()})" for k, v in modules},
            "optimizer": groups,
            **now["definition"],
        },
    }
    return dict(json.loads(json.dumps(config, default=lambda one: type(one).__name__)))


def circumstances(words: list[str], device: torch.device, folder: str) -> dict[str, Any]:
    """What may have changed by the time of a replay."""
    definition = {
        "code": script_marks(str(Path(folder, words[0]))),
        "command": words,
        "arguments": " ".join(redacted(words)[2 if words[0] == "-m" else 1 :]),
        "threads": torch.get_num_threads(),
        "processes": Place.now().size,
        "device": device_name(device),
    }
    return {"versions": _libraries() | versions(), "definition": definition}


def without_resume(words: list[str], first: list[str]) -> list[str]:
    """A replay starts as the first attempt did, which had no checkpoint to resume from."""
    kept, is_value = [], False
    for word in words:
        if is_value and not word.startswith("-") and "=" not in word:
            is_value = False
        elif word not in first and _RESUME.match(word):
            is_value = "=" not in word
        else:
            kept.append(word)
            is_value = False
    return kept


def _libraries() -> dict[str, str]:
    """Those that the script has imported. A module's `__getattr__` is not asked."""
    names = (k for k in list(sys.modules) if k.isidentifier() and k not in sys.stdlib_module_names)
    found = {k: getattr(sys.modules[k], "__dict__", {}).get("__version__") for k in sorted(names)}
    return {
        k: v for k, v in found.items() if isinstance(v, str) and k[0] != "_" and not is_users(k)
    }
