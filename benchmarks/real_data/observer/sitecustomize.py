"""Seeds a script from outside, and writes a checksum of its weights after every update.

public_scripts.py puts this folder on PYTHONPATH, so Python imports this before the script.
"""

import atexit
import json
import os
import random
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

updates, parameters = [], []


def checksum(tensors):
    value = 0
    for tensor in tensors:
        value = zlib.crc32(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy(), value)
    return value


def after_update(optimizer, *_):
    updates.append(checksum(each for group in optimizer.param_groups for each in group["params"]))


@atexit.register
def write():
    # The launcher of several processes has no weights.
    if parameters:
        # A script that changes its weights by hand shows only the last ones.
        seen = {"updates": updates, "last": updates[-1] if updates else checksum(parameters)}
        path = Path(os.environ["CHECKSUMS"], f"{os.environ.get('RANK', 0)}.json")
        path.write_text(json.dumps(seen))


def seed_as_the_script_begins(event, arguments):
    """Not earlier, since `record` first gives the generators a seed of its own."""
    if event == "exec":
        main = getattr(sys.modules["__main__"], "__file__", None)
        if main and main == getattr(arguments[0], "co_filename", None):
            random.seed(0)
            np.random.seed(0)
            torch.manual_seed(0)


sys.addaudithook(seed_as_the_script_begins)
register_optimizer_step_post_hook(after_update)
register_module_parameter_registration_hook(lambda _, __, weight: parameters.append(weight))
