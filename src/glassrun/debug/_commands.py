"""The command lines that results suggest, quoted for a shell."""

import shlex
from itertools import pairwise

from glassrun._runs.store import Store


def command_for(store: Store, name: str, *flags: object) -> str:
    """With the script or the imports that the run was started with, as far as it knows them."""
    config = store.read_config()
    started = config.get("definition", {})
    arguments = [str(one) for one in started.get("command", [])]
    words = ["glassrun", name, "--run-dir", store.location, *map(str, flags)]
    if "model" in config:
        words += [word for pair in pairwise(arguments) if pair[0] == "--import" for word in pair]
    elif "script" in started.get("code", {}):
        words += ["--"] * (name == "probe") + arguments
    else:
        words.append("SCRIPT")
    return shlex.join(words)
