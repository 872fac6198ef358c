"""Short readings of what a checkpoint should hold, which compare across processes and devices."""

import random
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from glassrun._core.generators import Generator, state_of
from glassrun._recording.fingerprints import digest_of
from glassrun._recording.state.states import weights_of
from glassrun._torch.shards import local_part

TORCH = "torch's global generator"
_WEIGHTS, _VALUES = 8, 64
_TWISTER_IN_TORCH = slice(24, 24 + 624 * 8)


def key_of(optimizer: Optimizer) -> str:
    shapes = repr([tuple(one.shape) for one in weights_of(optimizer)])
    return f"{type(optimizer).__name__} {zlib.crc32(shapes.encode())}"


def moments_of(optimizer: Optimizer) -> dict[str, int]:
    """A digest for each name in its state, such as `exp_avg`. It waits for the device."""
    states = [found for one in weights_of(optimizer) if (found := optimizer.state.get(one))]
    digests: dict[str, int] = {}
    for state in states[:: len(states) // _WEIGHTS + 1]:
        for name, value in state.items():
            if isinstance(value, int | float):
                value = torch.tensor(value)
            if isinstance(value, Tensor) and value.layout is torch.strided:
                flat = local_part(value.detach()).reshape(-1)
                sample = flat[:: len(flat) // _VALUES | 1].real.float().cpu()
                digests[str(name)] = digest_of(sample, digests.get(str(name), 0))
    return digests


class Stream(NamedTuple):
    """Where a generator stands."""

    state: int
    block: int  # The same for a few hundred draws of a Mersenne Twister


def global_generators() -> dict[str, Generator]:
    found: dict[str, Any] = {
        TORCH: torch.default_generator,
        "NumPy's global generator": np.random.random.__self__,  # type: ignore[attr-defined]
        "the generator of Python's `random`": random.random.__self__,  # type: ignore[attr-defined]
    }
    if torch.cuda.is_initialized():
        own = torch.cuda.default_generators[torch.cuda.current_device()]
        found["torch's generator on the GPU"] = own
    return found


def stream_of(generator: Generator) -> Stream:
    state: Any = state_of(generator)
    block: Any
    if isinstance(state, Tensor):
        block = state[_TWISTER_IN_TORCH] if len(state) > _TWISTER_IN_TORCH.stop else state
    elif isinstance(state, tuple):
        state = np.array(state[1], np.uint32)
        block = state[:-1]
    else:
        block = state["state"].get("key", state) if state["bit_generator"] == "MT19937" else state
    return Stream(digest_of(state), digest_of(block))


def streams_of(generators: dict[str, Generator]) -> dict[str, Stream]:
    return {name: stream_of(one) for name, one in generators.items()}
