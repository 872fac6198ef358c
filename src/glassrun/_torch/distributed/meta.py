"""Gives values to a model that was built on the meta device, one block at a time.

The values depend on the seed alone, so they are the same on any number of processes.
"""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from glassrun._torch.devices import CPU
from glassrun._torch.distributed.blocks import blocks_of
from glassrun._torch.modules import named_modules, own_buffers, own_weights
from glassrun._torch.seeding import globals_preserved, seed_globals
from glassrun._torch.shards import local_part
from glassrun._util.errors import GlassrunError
from glassrun._util.order import derive_seed

_INITIALISERS = ("reset_parameters", "_reset_parameters", "init_weights")
_UNWRITTEN_BYTE = 0xA5
_Place = tuple[dict[str, Any], str]


def initial_values(
    model: nn.Module, seed: int, supplied: Collection[str], keep: Callable[[Tensor, bool], Tensor]
) -> dict[str, Tensor]:
    """Each meta tensor's first value, but for those that a file supplies.

    `keep` is given a value and whether it is a weight, and returns the part to hold on to.
    """
    places = _meta_places(model)
    modules = named_modules(model)
    paths = {id(module): path for path, module in modules.items()}
    blocks = [paths[id(block)] for block in blocks_of(model)]
    units: dict[str, list[str]] = {}
    for name in places:
        units.setdefault(next((b for b in blocks if name.startswith(f"{b}.")), ""), []).append(name)
    values: dict[str, Tensor] = {}
    for block, names in units.items():
        if wanted := [name for name in names if name not in supplied]:
            with globals_preserved(), torch.no_grad():
                seed_globals(derive_seed("block", seed, block), CPU)
                found = _initialised(model, modules, {name: places[name] for name in names})
            if unset := [name for name in wanted if _is_unset(found[name])]:
                raise GlassrunError(
                    f"The model is on the meta device, and nothing gives a value to {unset[:5]}. "
                    "Set them in a method `reset_parameters` of their module, or build them with "
                    'device="cpu".'
                )
            for name in wanted:
                table, key = places[name]
                values[name] = keep(found[name], isinstance(table[key], nn.Parameter))
            del found
    return values


def materialise(model: nn.Module, values: dict[str, Tensor], device: torch.device) -> None:
    """Put the values in place, giving up each as it goes. The rest get memory to be loaded into."""
    done: set[int] = set()
    for name, (table, key) in _meta_places(model).items():
        if id(tensor := table[key]) not in done:
            done.add(id(tensor))
            real = torch.zeros_like(tensor, device=device)
            if name in values:
                local_part(real).copy_(values.pop(name))
            is_weight = isinstance(tensor, nn.Parameter)
            # Swapping keeps the object, and so its ties and FSDP2's hold on it.
            torch.utils.swap_tensors(
                tensor, nn.Parameter(real, tensor.requires_grad) if is_weight else real
            )


def _meta_places(model: nn.Module) -> dict[str, _Place]:
    return {
        f"{path}.{key}".lstrip("."): (table, key)
        for path, module in named_modules(model).items()
        for table in (own_weights(module), own_buffers(module))
        for key, tensor in table.items()
        if tensor is not None and tensor.is_meta
    }


def _initialised(
    model: nn.Module, modules: dict[str, nn.Module], places: dict[str, _Place]
) -> dict[str, Tensor]:
    """Make these tensors real, and run the initialisers of the modules that hold them."""
    originals = {name: table[key] for name, (table, key) in places.items()}
    blanks = {id(tensor): _blank(tensor) for tensor in originals.values()}
    try:
        for name, (table, key) in places.items():
            table[key] = blanks[id(originals[name])]
        holders = {holder for name in places for holder in _holders(name)}
        # Inner modules go first, as they do when a model is built.
        for path in reversed([path for path in modules if path in holders]):
            if hasattr(model, "_init_weights"):  # Hugging Face's, which takes each module.
                model._init_weights(modules[path])  # type: ignore[operator]
            elif own := next(filter(lambda n: hasattr(modules[path], n), _INITIALISERS), None):
                getattr(modules[path], own)()
        return {name: table[key].detach() for name, (table, key) in places.items()}
    finally:
        for name, (table, key) in places.items():
            table[key] = originals[name]


def _holders(name: str) -> Iterator[str]:
    while name:
        name = name.rpartition(".")[0]
        yield name


def _blank(tensor: Tensor) -> Tensor:
    """Filled with what no initialiser writes, so that one that is missing shows."""
    if tensor.is_floating_point() or tensor.is_complex():
        blank = torch.full_like(tensor, math.nan, device=CPU)
    else:
        blank = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
        blank.reshape(-1).view(torch.uint8).fill_(_UNWRITTEN_BYTE)
    return nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank


def _is_unset(tensor: Tensor) -> bool:
    if tensor.is_meta or tensor.is_floating_point() or tensor.is_complex():
        return tensor.is_meta or bool(tensor.isnan().any())
    return bool(tensor.numel() and (tensor.reshape(-1).view(torch.uint8) == _UNWRITTEN_BYTE).all())
