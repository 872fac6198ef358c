"""Builds a run's model, in the same way for training, resuming and loading."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from glassrun._runs.checkpoints import MODEL, Checkpoint
from glassrun._runs.tensor_files import stored_shapes
from glassrun._runs.weights import Adapt, left_out_sources, load_weights, take_fitting
from glassrun._torch import private
from glassrun._torch.devices import CPU
from glassrun._torch.digests import signatures
from glassrun._torch.distributed import meta
from glassrun._torch.distributed.parallel import Forward
from glassrun._torch.distributed.processes import ALONE
from glassrun._torch.modules import is_on_meta, named_state
from glassrun._torch.seeding import seed_globals
from glassrun._torch.shards import rows_of
from glassrun._util.allocator import return_freed_memory
from glassrun._util.errors import GlassrunError
from glassrun._util.order import derive_seed

ModelSource = nn.Module | Callable[[], nn.Module]


def construct(model: ModelSource, seed: int) -> nn.Module:
    """The module as the user's code makes it, which may be on the meta device."""
    if isinstance(model, nn.Module):
        return model
    seed_globals(derive_seed("model", seed), CPU)
    built: Any = model() if callable(model) else model
    if not isinstance(built, nn.Module):
        raise GlassrunError(
            "The model must be an nn.Module, or a function that returns one. "
            f"Found {type(built).__name__}."
        )
    return built


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where a model's weights come from: a checkpoint, or else what a fresh run does."""

    seed: int
    checkpoint: Checkpoint | None = None
    weights: Mapping[str, Any] | None = None  # The checkpoint's, if they have been read
    initialize: Callable[[nn.Module], None] | None = None
    warm_start: Callable[[], Checkpoint] | None = None
    adapt: Adapt | None = None


class Rebuildable(NamedTuple):
    """The frozen weights that can be had again, from the model function or from `sources`."""

    names: set[str]
    sources: list[Path]


def fill(
    model: nn.Module,
    origin: Origin,
    device: torch.device | None = None,
    forward: Forward | None = None,
) -> Rebuildable:
    """Give a constructed model its weights, and its place: on `device`, sharded if `forward` is."""
    sharding = forward if forward and forward.sharded else None
    processes = forward.processes if forward else ALONE
    saved = origin.checkpoint
    # Format 1 has no digests, so its left-out weights are made as they first were.
    afresh = not saved or (saved.state["left_out"] and "left_out_digests" not in saved.state)
    warm = origin.warm_start() if afresh and origin.warm_start else None
    if on_meta := is_on_meta(model):
        _materialise(model, origin, saved or warm, device or CPU, sharding)
    if processes.size > 1 and any(map(nn.parameter.is_lazy, model.parameters())):
        raise GlassrunError(
            "Several processes cannot share a lazy module's weights before they exist. Call the "
            "model once on an example, in the function that builds it."
        )
    as_built = _frozen_signatures(model)
    if afresh and origin.initialize:
        origin.initialize(model)
    given = take_fitting(model, warm, origin.adapt) if warm else set()
    if saved:
        load_weights(model, saved, origin.weights)
        given = set(saved.state["left_out"])
    same = {k for k, now in _frozen_signatures(model).items() if as_built.get(k) == now}
    if device is not None and not sharding:
        model.to(device)
    if processes.size > 1 and not on_meta:
        group = processes.host_group if sharding else None
        private.broadcast([*model.parameters(), *model.buffers()], group)
    if sharding and not on_meta:
        sharding.shard(device or CPU)
    sources = [warm.folder, *left_out_sources(warm)] if warm else []
    return Rebuildable(same | given, sources or list(left_out_sources(saved) if saved else ()))


def frozen_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    state = named_state(model).items()
    return {k: one for k, one in state if isinstance(one, nn.Parameter) and not one.requires_grad}


def _frozen_signatures(model: nn.Module) -> dict[str, int]:
    frozen = frozen_weights(model)
    return dict(zip(frozen, signatures(list(frozen.values())), strict=True))


def _materialise(
    model: nn.Module,
    origin: Origin,
    source: Checkpoint | None,
    device: torch.device,
    sharding: Forward | None,
) -> None:
    def keep(value: torch.Tensor, is_weight: bool) -> torch.Tensor:
        if not (sharding and is_weight):
            return value
        return value[rows_of(len(value), sharding.processes.rank, sharding.processes.size)].clone()

    shapes = {k: list(one.shape) for k, one in named_state(model).items() if torch.is_tensor(one)}
    folders = (
        [*([] if origin.weights else [source.folder]), *left_out_sources(source)] if source else []
    )
    stored = (entry for folder in folders for entry in stored_shapes(folder / MODEL).items())
    supplied = {name for name, shape in stored if shapes.get(name) == shape}
    supplied |= set(origin.weights or ())
    if sharding and device == CPU:
        return_freed_memory()
    values = meta.initial_values(model, origin.seed, supplied, keep)
    if sharding:
        sharding.shard(device)
    meta.materialise(model, values, device if sharding else CPU)
