"""Reads the state of a checkpoint of format 1 as today's."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from torch import nn

from glassrun._core.program import State
from glassrun._runs.store import Monitor
from glassrun._torch.modules import named_weights
from glassrun._torch.muon import Muon
from glassrun._training.optimizers import Optimizers
from glassrun._training.state import TrainState
from glassrun._util.errors import log


def migrated(state: State, live: TrainState, config: Mapping[str, Any]) -> State:
    """`config` is the run's `run.json`, as it was stored."""
    if state.summary.get("format") != 1:
        return state
    return replace(
        state,
        optimizer=_optimizer_of_format_1(state.optimizer, live.optimizers),
        parts=_parts_of_format_1(state.parts, state.summary, config, live.model),
    )


def _optimizer_of_format_1(saved: dict[str, Any], optimizers: Optimizers) -> dict[str, Any]:
    """It has one flat list of groups, without their weights, and with the schedule in the rates."""
    flat = [group for groups in optimizers.initial for group in groups]
    if len(flat) != len(saved["groups"]):
        return saved | {"initial": [saved["groups"], []]}  # Loading refuses this, and says why.
    position = {id(group): index for index, group in enumerate(flat)}

    def nested(old: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
        return [
            [old[position[id(group)]] | {"params": group["params"]} for group in groups]
            for groups in optimizers.initial
        ]

    for last, first in zip(saved["groups"], saved["initial"], strict=True):
        last |= {"lr": first["lr"]} if optimizers.schedule and "lr" in first else {}
    # An output layer that Muon was given has since gone to AdamW.
    has_muon = any(isinstance(one, Muon) for one in optimizers.all)
    for optimizer, groups in zip(optimizers.all, optimizers.initial, strict=True):
        for name in (name for group in groups for name in group["params"] if "betas" in group):
            if has_muon and saved["state"].get(name, {}).keys() == {"momentum_buffer"}:
                log.info(f"{name} moves from Muon to {type(optimizer).__name__}.")
                del saved["state"][name]
    return saved | {"groups": nested(saved["groups"]), "initial": nested(saved["initial"])}


def _parts_of_format_1(
    parts: Mapping[str, Any], saved: Mapping[str, Any], config: Mapping[str, Any], model: nn.Module
) -> dict[str, list[Any]]:
    weights = named_weights(model)
    flipped = (name for name in parts["refrozen"] if name in weights)
    values = {(name, "requires_grad"): not weights[name].requires_grad for name in flipped}
    if not all(module.training for module in model.modules()):
        log.info(
            "Frozen parts in evaluation mode now stay so. Release 0.1 ran them in training mode."
        )
    nothing_else: Any = dict.fromkeys(
        ("unsaved", "unsaved_settings", "evaluating", "in_place", "on_device"), ()
    )
    monitor = Monitor.parse(config["trainer"]["monitor"], config["trainer"]["hooks"])
    return {
        "attributes": [{"values": values, **nothing_else}],
        "hooks": [{"states": parts["hooks"], "results": {}, "owed": [], "ran": {}}],
        "stopping": [{"monitor": asdict(monitor), "state": parts["stopping"]}],
        "data": parts["data"],
        **({"loss_scale": [saved["loss_scale"]]} if saved["loss_scale"] else {}),
    }
