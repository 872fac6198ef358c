"""A run's stored settings, and which of them may change when it resumes."""

import json
import platform
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch

import glassrun
from glassrun._util.errors import GlassrunError, log

_FIXED_SECTIONS = ("problem", "model", "data", "hparams", "optimizers", "trainer.seed")
# These steer the optimization, or the way it is computed. They define neither model nor data.
_CHANGEABLE_HPARAMS = {
    *("train_steps", "steps", "epochs", "lr", "schedule", "warmup_steps", "weight_decay"),
    *("momentum", "beta2", "clip_norm", "ema", "eval_batch_size", "microbatches", "precision"),
    *("hold", "compile"),
}


def as_stored(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config` with the versions in use, as it will read back from JSON."""
    versions = {
        "glassrun": glassrun.__version__,
        "torch": torch.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
    }
    stored: dict[str, Any] = json.loads(
        json.dumps({**config, "versions": versions}, default=_plain)
    )
    return stored


def _plain(value: Any) -> Any:
    if isinstance(value, timedelta):
        return f"{value.total_seconds():g}s"
    return value.tolist() if hasattr(value, "tolist") else str(value)


def check_resumable(run_dir: Path, stored: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Refuse changed model or data settings, and announce the other changes."""
    before, now = dict(_flat(stored)), dict(_flat(current))
    # A setting that a later version adds is absent from `before`, and is no change.
    changed = {k: f"{k}: {before[k]!r} -> {v!r}" for k, v in now.items() if before.get(k, v) != v}
    for digest in changed.keys() & {"data.fingerprint", "data.sample"}:
        changed[digest] += " (the examples, or their classes or vocabulary)"
    if refused := [line for name, line in changed.items() if _is_fixed(name)]:
        raise GlassrunError(
            f"The run in {run_dir} cannot resume, because these settings have changed:\n  "
            + "\n  ".join(refused)
            + "\nChange them back, or choose a new run directory (warm_start takes the weights)."
        )
    for name, line in changed.items():
        if not name.startswith("options."):
            log.info(f"Changed {line}")


def _is_fixed(name: str) -> bool:
    section, _, setting = name.partition(".")
    if section == "hparams":
        return setting not in _CHANGEABLE_HPARAMS and not setting.endswith("learning_rate")
    return section in _FIXED_SECTIONS or name in _FIXED_SECTIONS


def _flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
