"""What a fork needs of the options that will train it."""

import copy
import json
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from glassrun._runs.checkpoints import Checkpoint
from glassrun._torch.devices import pick_device
from glassrun._torch.distributed.processes import ALONE
from glassrun._training.config import json_default
from glassrun._training.options import Options
from glassrun._training.past import reader_changes
from glassrun._training.program import TrainingProgram
from glassrun._training.step import Silent
from glassrun._util.errors import GlassrunError, option


def settings_of_fork(
    child: Options, parents: Mapping[str, Any], start: Checkpoint, weights: Mapping[str, Any]
) -> dict[str, Any]:
    """What a resume must keep, a fork may change, so long as the weights at its `start` fit."""
    unsharded = copy.copy(child)
    unsharded.parallel = "ddp"
    program = TrainingProgram(unsharded, ALONE, pick_device(child.device), Silent())
    with ExitStack() as cleanup:
        try:
            program.build(cleanup, start, weights=weights)
        except GlassrunError as error:
            message = str(error).replace(str(start.folder), "the run")
            raise GlassrunError(f"No fork was made. {message}") from error
    kinds = [type(one).__name__ for one in program.optimizers]
    if kinds != parents["optimizers"]:
        raise GlassrunError(
            f"No fork was made. The run holds the state of {'+'.join(parents['optimizers'])}, "
            f"which {'+'.join(kinds)} cannot take over. Start a new run with "
            f"{option('warm_start')}."
        )
    return {
        **parents,
        "hparams": json.loads(json.dumps(child.hparams, default=json_default)),
        "trainer": parents["trainer"] | {"seed": child.seed},
        "data": parents["data"] | reader_changes(child.data, parents),
    }
