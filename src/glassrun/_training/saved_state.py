"""What a checkpoint holds of a session, and how a session is put back from one."""

import math
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from torch import nn

from glassrun._runs.checkpoints import AVERAGE, HOOKS, MODEL, OPTIMIZER, STATE
from glassrun._runs.tensor_files import read_tree
from glassrun._runs.weights import load_weights, named_state, read_weights
from glassrun._training.stopping import ENDINGS
from glassrun._util.files import read_json

if TYPE_CHECKING:
    from glassrun._training.session import Session


def collect(session: "Session", ending: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The content of `state.json`, and that of each other file by its name."""
    trees, scale = large_trees(session), session.updater.scale
    trees[HOOKS] = {
        "hooks": session.hooks.state_dict(),
        "data": session.processes.gather(session.feed.state_dict()),
        "stopping": asdict(session.stopping.state),
        "refrozen": sorted(frozen_names(session.model) ^ session.frozen_at_first),
    }
    state = {
        "step": session.number,
        "seconds": session.seconds,
        "skipped_steps": session.skipped,
        "loss_scale": scale and asdict(scale),
        "left_out": sorted(named_state(session.model).keys() - trees[MODEL].keys()),
        "finished": {"because": ENDINGS[ending], "limits": _limits(session)} if ending else None,
    }
    return state, trees


def large_trees(session: "Session") -> dict[str, Any]:
    model, average = session.model, session.average
    # A weight that a hook has frozen since has been trained, so it cannot be left out.
    left_out = () if session.trainer.save_frozen else frozen_names(model) & session.frozen_at_first
    return {
        MODEL: {name: one for name, one in named_state(model).items() if name not in left_out},
        OPTIMIZER: session.updater.optimizers.state_dict(),
        **({AVERAGE: average.state_dict()} if average else {}),
    }


def restore(session: "Session") -> None:
    model, updater, stopping = session.model, session.updater, session.stopping
    folder = session.directory.checkpoints.path(session.number)
    state, others = read_json(folder / STATE), read_tree(folder / HOOKS)
    load_weights(model, folder / MODEL, state["left_out"])
    updater.optimizers.load_state_dict(read_tree(folder / OPTIMIZER, updater.optimizers.place))
    if session.average is not None:
        source = AVERAGE if AVERAGE in state["checksums"] else MODEL
        session.average.load_state_dict(read_weights(folder / source, model))
    if updater.scale is not None and state["loss_scale"]:
        updater.scale = replace(updater.scale, **state["loss_scale"])
    session.hooks.load_state_dict(others["hooks"])
    for name in others["refrozen"]:  # What a hook has frozen or thawed since the run began.
        named_state(model)[name].requires_grad_(name in session.frozen_at_first)
    session.feed.load_state_dict(others["data"][session.processes.rank % len(others["data"])])
    if session.earlier_config["trainer"]["monitor"] == session.trainer.monitor:
        stopping.state = replace(stopping.state, **others["stopping"])
    session.skipped, session.earlier_seconds = state["skipped_steps"], state["seconds"]
    ended_before = state["finished"] and state["finished"]["limits"] == _limits(session)
    session.finished = bool(ended_before) or session.number >= (stopping.steps or math.inf)


def frozen_names(model: nn.Module) -> set[str]:
    state = named_state(model).items()
    return {name for name, one in state if isinstance(one, nn.Parameter) and not one.requires_grad}


def _limits(session: "Session") -> dict[str, Any]:
    """A run that ended early stays finished for as long as these stay the same."""
    return {**session.stopping.limits(), "hooks": sorted(session.hooks.hooks)}
