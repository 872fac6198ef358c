"""Writes a replayed state as a checkpoint."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from glassrun._core.attributes import settings_in
from glassrun._runs.checkpoints import CONFIG, PARTS, redacted_config, write_checkpoint
from glassrun._runs.tensor_files import file_chunks, pack
from glassrun._torch.clock import clock
from glassrun._training.checkpointer import checkpoint_trees, from_each_process
from glassrun._training.program import Program


def write_snapshot(
    program: Program, folder: Path | None, config: Mapping[str, Any], *, at_an_end: bool = False
) -> None:
    """Every process must call it, and one that gives no `folder` only sends its own parts."""
    state, whole = program.state, program.state.state_dict()
    own = {"data": program.feed.state_after(state.number), "structure": program.structure}
    parts = from_each_process(program.engine.forward.processes, whole["parts"] | own)
    if folder is None:
        return
    summary: dict[str, Any] = {
        "step": state.number,
        "seconds": program.stopping.elapsed,
        "skipped_steps": state.skipped,
        "finished": {"because": "its parent ended here", "limits": {}} if at_an_end else None,
        "attributes": settings_in(whole["parts"]["attributes"]),
        "reads_step": clock.was_read,
        "left_out": [],
    }
    trees = checkpoint_trees(whole, []) | {PARTS: parts}
    files = {name: file_chunks(pack(tree)) for name, tree in trees.items()}
    files[CONFIG] = iter([json.dumps(redacted_config(config), indent=2).encode()])
    write_checkpoint(folder, summary, files)
