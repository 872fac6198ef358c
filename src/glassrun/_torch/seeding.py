"""The global generators of torch, NumPy and Python, which models and datasets draw on."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from glassrun._torch.devices import CPU


def step_seed(run_seed: int, step: int) -> int:
    """The host's generators keep only 32 bits of a seed. An odd stride never repeats those."""
    return (run_seed + step * 0x9E3779B97F4A7C15) & (2**63 - 1)


def seed_globals(seed: int, device: torch.device) -> None:
    # torch.manual_seed visits every kind of device, and costs a hundred times as much.
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    random.seed(seed)
    if device is CPU or device.type == "cpu":
        return
    if device.type == "cuda":
        torch.cuda.init()  # Until then there are no generators.
        torch.cuda.default_generators[device.index].manual_seed(seed)
    else:
        module = torch.get_device_module(device)
        (getattr(module, "manual_seed", None) or module.manual_seed_all)(seed)


def global_states(device: torch.device = CPU) -> tuple[Any, ...]:
    """Of the global generators of the host and of `device`."""
    own = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return torch.get_rng_state(), np.random.get_state(), random.getstate(), own


def set_global_states(states: tuple[Any, ...], device: torch.device = CPU) -> None:
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states[3], device)


@contextmanager
def globals_preserved(device: torch.device = CPU) -> Iterator[None]:
    states = global_states(device)
    try:
        yield
    finally:
        set_global_states(states, device)
