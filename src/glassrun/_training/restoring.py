"""Puts a program back as a checkpoint of any format has it."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from glassrun._runs.checkpoints import AVERAGE, OPTIMIZER, PARTS, Checkpoint
from glassrun._runs.store import Monitor
from glassrun._runs.tensor_files import TreePath, read_tree
from glassrun._runs.weights import read_weights
from glassrun._torch.modules import named_weights
from glassrun._training import structure
from glassrun._training.muon import Muon
from glassrun._training.program import Program
from glassrun._util.errors import log, warn

SAME_AS_FIRST = "as the first process"


def restore(program: Program, checkpoint: Checkpoint, config: Mapping[str, Any]) -> Any:
    """The model has its weights already. Returns what was saved of the last step, if anything."""
    (folder, saved), state = checkpoint, program.state
    weights = named_weights(state.model)

    def weight_of(path: TreePath) -> Any:
        return weights.get(path[1].partition("@")[0]) if path[0] == "state" else None

    optimizer, parts = read_tree(folder / OPTIMIZER, weight_of), read_tree(folder / PARTS)
    if saved["format"] == 1:
        optimizer = _optimizer_of_format_1(optimizer, program)
        parts = _parts_of_format_1(parts, saved, config, program)
    for name, states in parts.items():
        parts[name] = [states[0] if _is_same(one) else one for one in states]
    processes = program.engine.forward.processes
    own = {name: states[processes.rank % len(states)] for name, states in parts.items()}
    if "structure" in own:
        structure.report_changes(own["structure"], program.structure, own["attributes"]["values"])
    averaged = state.average is not None and checkpoint.holds(AVERAGE)
    state.load_state_dict(
        {
            "number": saved["step"],
            "skipped": saved["skipped_steps"],
            "optimizer": optimizer,
            "average": read_weights(folder / AVERAGE, state.model) if averaged else None,
            "parts": own,
        }
    )
    program.feed.go_on_after(state.number, parts["data"])
    program.stopping.start_clock(saved["seconds"])
    if saved.get("first_process_only"):
        warn(
            f"The first process saved step {state.number} alone, after another had failed. Any "
            "state that hooks, the loss or the model keep apart on each process is now the first's."
        )
    return own.get("last_step")


def _is_same(state: object) -> bool:
    return isinstance(state, str) and state == SAME_AS_FIRST


def _optimizer_of_format_1(saved: dict[str, Any], program: Program) -> dict[str, Any]:
    """It has one flat list of groups, without their weights, and with the schedule in the rates."""
    optimizers = program.state.optimizers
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
    parts: Mapping[str, Any], saved: Mapping[str, Any], config: Mapping[str, Any], program: Program
) -> dict[str, list[Any]]:
    weights = named_weights(program.state.model)
    flipped = (name for name in parts["refrozen"] if name in weights)
    values = {(name, "requires_grad"): not weights[name].requires_grad for name in flipped}
    if not all(module.training for module in program.state.model.modules()):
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
