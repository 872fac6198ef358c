"""The command lines that results suggest, quoted for a shell."""

import re
import shlex
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from glassrun._runs.checkpoints import redacted_config
from glassrun._runs.recorded import is_recording
from glassrun._runs.store import Store
from glassrun._util.redaction import redacted


def command_for(store: Store, name: str, *flags: object) -> str:
    """With the script or the imports that the run was started with, as far as it knows them."""
    config = redacted_config(store.read_config())
    started = config.get("definition", {})
    arguments = [str(one) for one in config.get("recording", started).get("command", [])]
    if started.get("command") == []:
        return _python_for(name, flags)
    words = ["glassrun", name, "--run-dir", path_to(store), *map(str, flags)]
    if "model" in config:
        words += [word for pair in pairwise(arguments) if pair[0] == "--import" for word in pair]
    elif "script" in started.get("code", {}) or is_recording(config):
        words += ["--"] * (name == "probe") + arguments
    else:
        words.append("SCRIPT")
    return shlex.join(redacted(words))


def path_to(store: Store) -> str:
    """A recording is asked about from its script's folder, so its path is given from there."""
    is_near = is_recording(store.read_config()) and Path(store.location).is_relative_to(Path.cwd())
    return str(store.path.relative_to(Path.cwd())) if is_near else store.location


def with_script(store: Store, purpose: str, name: str, *flags: object) -> str:
    return f"{purpose}, give it the script:\n  {command_for(store, name, *flags)}"


def _python_for(name: str, flags: Sequence[object]) -> str:
    """A run from a notebook has no script to name, and its Trainer is at hand."""
    given = {str(flag): value for flag, value in zip(flags[::2], flags[1::2], strict=True)}
    arguments = ["trainer", *([repr(given.pop("--output"))] if "--output" in given else [])]
    arguments += [str(given.pop("--example"))] if "--example" in given else []
    given.pop("--hparams", None)  # In Python they are a part of the Trainer.
    for flag, value in given.items():
        keyword = flag.removeprefix("--").replace("-", "_")
        if keyword.startswith("skip"):
            listed = re.sub(r"(\d+)-(\d+)", r"*range(\1, \2 + 1)", str(value).replace(",", ", "))
            value = f"[{listed}]"
        arguments.append(f"{keyword}={value}")
    call = f"glassrun.debug.{'rewind' if name == 'probe' else name}({', '.join(arguments)})"
    return call + ".run()" * (name == "fork")
