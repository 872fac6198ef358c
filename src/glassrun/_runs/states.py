"""A program's state as the files of a checkpoint, and back."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from glassrun._core.program import State
from glassrun._runs.checkpoints import (
    AVERAGE,
    CONFIG,
    MODEL,
    OPTIMIZER,
    PARTS,
    Checkpoint,
    redacted_config,
    write_checkpoint,
)
from glassrun._runs.tensor_files import TreePath, file_chunks, pack, read_tree
from glassrun._runs.weights import read_weights
from glassrun._torch.devices import CPU
from glassrun._torch.digests import signatures
from glassrun._torch.distributed.processes import Processes
from glassrun._torch.modules import named_weights
from glassrun._torch.nested import cloned, to_device

_SAME_AS_FIRST = "as the first process"


def trees_of(state: State) -> dict[str, Any]:
    """The content of each tensor file, by the file's name."""
    parts = {
        name: [first, *(_SAME_AS_FIRST if one is first else one for one in others)]
        for name, (first, *others) in state.parts.items()
    }
    trees = {MODEL: state.model, OPTIMIZER: state.optimizer, PARTS: parts}
    return trees | ({AVERAGE: state.average} if state.average else {})


def summary_of(state: State) -> dict[str, Any]:
    return {"finished": None, "left_out": [], **state.summary, "step": state.step}


def write_state(folder: Path, state: State, config: Mapping[str, Any] = {}) -> None:
    files = {name: file_chunks(pack(tree)) for name, tree in trees_of(state).items()}
    files[CONFIG] = iter([json.dumps(redacted_config(config), indent=2).encode()])
    write_checkpoint(folder, summary_of(state), files)


def read_state(checkpoint: Checkpoint, loaded: nn.Module | None = None) -> State:
    """If a model has `loaded` the weights, they are left out, and the rest is sharded as it is."""
    (folder, summary), like = checkpoint, nn.Module() if loaded is None else loaded
    weights = named_weights(like)

    def weight_of(path: TreePath) -> Any:
        return weights.get(str(path[1]).partition("@")[0]) if path[0] == "state" else None

    parts = read_tree(folder / PARTS)
    for name, states in parts.items() if summary["format"] > 1 else ():
        parts[name] = [states[0] if _is_same(one) else one for one in states]
    return State(
        step=summary["step"],
        model=read_tree(folder / MODEL) if loaded is None else {},
        optimizer=read_tree(folder / OPTIMIZER, weight_of),
        average=read_weights(folder / AVERAGE, like) if checkpoint.holds(AVERAGE) else None,
        parts=parts,
        summary=summary,
        folder=folder,
    )


def _is_same(state: object) -> bool:
    return isinstance(state, str) and state == _SAME_AS_FIRST


def from_each_process(processes: Processes, parts: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Each part's state on each process, as the first sees them. Only what differs is sent."""
    if processes.size == 1:
        return {name: [state] for name, state in parts.items()}
    packed = {name: pack(state) for name, state in parts.items()}
    marks = {k: (p.structure, signatures(list(p.tensors.values()))) for k, p in packed.items()}
    first = processes.on_first(lambda: marks)
    differing = {k: to_device(cloned(v), CPU) for k, v in parts.items() if marks[k] != first[k]}
    others = processes.gather(differing)[1:]
    return {name: [own, *(one.get(name, own) for one in others)] for name, own in parts.items()}
