"""A surveyed script's state in the form of a checkpoint, and back."""

from collections.abc import Mapping
from dataclasses import replace
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from glassrun._core.program import State
from glassrun._recording.state.frames import name_of, script_frames
from glassrun._recording.state.survey import Path, Survey, roots_of, survey
from glassrun._recording.state.variables import Baseline, Paths, Saved
from glassrun._recording.watcher import Watcher
from glassrun._torch.devices import device_of
from glassrun._torch.modules import own_weights, plain_name, unsaved_buffers
from glassrun._torch.nested import cloned, map_leaves, tensors_in
from glassrun._torch.seeding import global_states
from glassrun._torch.transfers import has_streams


class Misfit(Exception):
    """The script has other weights than the state, or is in another part of its code."""


def look(watcher: Watcher, baseline: Baseline, frames: list[FrameType] | None = None) -> Survey:
    roots = roots_of([*(frames or script_frames()), *watcher.attribution.generators])
    return survey(roots, watcher.optimizers, baseline.marks)


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def model_of(found: Survey) -> nn.Module:
    """The module that holds the optimized weights. Several, or bare weights, get a holder."""
    optimized = {id(one): one for own in found.optimizers.values() for one in weights_of(own)}
    modules = found.each(nn.Module)
    inner = {id(child) for one in modules.values() for child in one.children()}
    tops: dict[str, nn.Module] = {}
    bare = dict(optimized)
    for path, module in modules.items():
        if id(module) not in inner and [
            1 for w in module.parameters() if bare.pop(id(w), None) is not None
        ]:
            tops[_free_name(path, tops)] = _unwrapped(module)
    if len(tops) == 1 and not bare:
        return next(iter(tops.values()))
    holder = nn.Module()
    vars(holder)["_modules"].update(tops)
    paths = {id(place.value): path for path, place in reversed(found.places.items())}
    for key, weight in bare.items():
        own_weights(holder)[_free_name(paths.get(key, ("weight",)), own_weights(holder))] = weight
    return holder


def _free_name(path: Path, taken: Mapping[str, Any]) -> str:
    name = str(path[-1]).replace(".", "_")
    return name if name not in taken else f"{name}_{len(taken)}"


def _unwrapped(module: nn.Module) -> nn.Module:
    while True:
        if isinstance(module, DistributedDataParallel | nn.DataParallel):
            module = module.module
        elif "_orig_mod" in dict(module.named_children()):
            module = module.get_submodule("_orig_mod")
        else:
            return module


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """As `state_dict`, without running its hooks."""
    found = {}
    for path, module in model.named_modules(remove_duplicate=False):
        own = {**own_weights(module), **dict(module.named_buffers(recurse=False))}
        for name, tensor in own.items():
            if tensor is not None and name not in unsaved_buffers(module):
                found[plain_name(f"{path}.{name}".lstrip("."))] = tensor
    return found


def state_of(found: Survey, baseline: Baseline, watcher: Watcher, step: int) -> State:
    """It refers to the live tensors. Frozen weights that have not changed are left out."""
    model = model_of(found)
    tensors = tensors_of(model)
    trained = {id(one) for one in tensors.values() if one.requires_grad}
    changed = baseline.changed(found, besides=trained)
    still = {id(w) for w in model.parameters()} - trained - set(map(id, changed.values()))
    weights = {name: one for name, one in tensors.items() if id(one) not in still}
    held = set(map(id, tensors.values()))
    frames = [one for one in found.objects.values() if isinstance(one, FrameType)]
    script = {
        "variables": {k: baseline.saved(v) for k, v in changed.items() if id(v) not in held},
        "random": global_states(device_of(model)),
        "passes": [
            (one.number, one.seed, one.position, len(one.waiting))
            for one in watcher.attribution.training
        ],
        "pass_count": watcher.loaders.count,
    }
    optimizers = {
        path: {n: one.state[w] for n, w in enumerate(weights_of(one)) if w in one.state}
        for path, one in found.optimizers.items()
    }
    summary = {
        "left_out": [name for name in tensors if name not in weights],
        "stack": list(found.roots)[:-1],
        "functions": sorted({*map(name_of, frames), *found.roots} - {""}),
    }
    return State(step, weights, optimizers, parts={"script": [script]}, summary=summary)


def all_values(found: Survey, baseline: Baseline, most_bytes: int) -> dict[Path, Saved]:
    """A copy of what has not changed yet, for going back once it has. Trained weights always do."""
    values = {}
    for path, place in found.places.items():
        size = getattr(place.value, "nbytes", 0)
        if size <= most_bytes and not getattr(place.value, "requires_grad", False):
            how, value = baseline.saved(place.value)
            values[path], most_bytes = (how, cloned(value)), most_bytes - size
    return values


def size_of(state: State) -> int:
    values = [value for _, value in variables_in(state).values() if hasattr(value, "nbytes")]
    return sum(one.nbytes for one in (*tensors_in([state.model, state.optimizer]), *values))


def variables_in(state: State) -> dict[Path, Saved]:
    return dict(state.parts["script"][0]["variables"]) if "script" in state.parts else {}


def on_host(state: State) -> tuple[State, list[Any]]:
    """A copy, which is whole once the devices have passed these events."""
    devices = set[torch.device]()

    def copied(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
        if leaf.is_sparse or not has_streams(leaf.device):
            return leaf.detach().to("cpu", copy=True)
        devices.add(leaf.device)
        return leaf.detach().to("cpu", non_blocking=True)

    def is_long(value: Any) -> bool:  # The state of Python's generator
        return type(value) is tuple and len(value) > 100

    names = ("model", "optimizer", "parts")
    copy = replace(state, **{k: map_leaves(copied, getattr(state, k), is_long) for k in names})
    streams = (torch.get_device_module(one).current_stream(one) for one in devices)
    return copy, [stream.record_event() for stream in streams]


def restore(found: Survey, baseline: Baseline, state: State, under: Mapping[Path, Saved]) -> None:
    """All but the global generators and the place in the data. `under` has unchanged values."""
    tensors = tensors_of(model_of(found))
    if any(k not in tensors or tensors[k].shape != v.shape for k, v in state.model.items()):
        raise Misfit
    if "script" in state.parts:
        baseline.restore(found.roots, {**under, **variables_in(state)})
    for name, value in state.model.items():
        tensors[name].detach().copy_(value)
    paths = Paths(found.roots)
    for path, saved in state.optimizer.items():
        if isinstance(optimizer := paths.find(path), Optimizer):
            _restore_optimizer(optimizer, saved)


def _restore_optimizer(optimizer: Optimizer, saved: Mapping[int, Any]) -> None:
    """`load_state_dict` would cast the moments, and replace the groups that others refer to."""
    groups = [(weight, group) for group in optimizer.param_groups for weight in group["params"]]
    if max(saved, default=-1) >= len(groups):
        raise Misfit
    optimizer.state.clear()
    for number, entries in saved.items():
        weight, group = groups[number]
        counts_on_host = not (group.get("capturable") or group.get("fused"))
        for name, value in entries.items():
            device = "cpu" if name == "step" and counts_on_host else weight.device
            optimizer.state[weight][name] = _copied_to(value, device)


def _copied_to(nest: Any, device: torch.device | str) -> Any:
    return map_leaves(lambda v: v.to(device, copy=True) if torch.is_tensor(v) else v, nest)
