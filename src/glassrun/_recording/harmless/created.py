"""Learns which files a recorded script creates, so that a replay can hide them from it."""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from glassrun._util.patching import Patches

# For each audit event, the positions of the new path and of its `dir_fd`.
_CREATING = {
    "open": (0, None),
    "os.mkdir": (0, 2),
    "os.rename": (1, 3),
    "os.link": (1, 3),
    "os.symlink": (1, 2),
    "sqlite3.connect": (0, None),
}


def note_created(patches: Patches, on_created: Callable[[str], None]) -> None:
    """Report the absolute path of each new file or folder, just before the script makes it."""
    creating = dict(_CREATING)

    def note(path: Any) -> None:
        with suppress(Exception):
            name = os.path.abspath(os.fsdecode(path))  # noqa: PTH100
            if not os.path.lexists(name) and os.path.isdir(os.path.dirname(name)):  # noqa: PTH112, PTH120
                on_created(name)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in creating:
            return
        with suppress(Exception):
            position, folder = creating[event]
            path = os.fsdecode(arguments[position])
            if event == "open" and not arguments[2] & os.O_CREAT:
                return
            if event == "sqlite3.connect" and path.startswith((":memory:", "file:")):
                return
            if folder is not None and arguments[folder] >= 0:
                path = os.path.join(os.path.realpath(f"/dev/fd/{arguments[folder]}"), path)  # noqa: PTH118
            note(path)

    def watch(owner_name: str, name: str, position: int, module: ModuleType) -> None:
        def around(original: Any, *arguments: Any, **options: Any) -> Any:
            note(arguments[position] if position < len(arguments) else options.get("filename"))
            return original(*arguments, **options)

        with suppress(AttributeError):
            owner = functools.reduce(getattr, owner_name.split(), module)
            patches.wrap(owner, name, around)

    # An audit hook changes nothing that the script can see, but it can never be removed.
    sys.addaudithook(audit)
    patches.callback(creating.clear)
    for module, owner, name in [
        ("torch", "_C PyTorchFileWriter", "__init__"),
        ("torch", "_C ScriptModule", "save"),
        ("safetensors.torch", "", "serialize_file"),
        ("safetensors.numpy", "", "serialize_file"),
        ("tokenizers", "Tokenizer", "save"),
    ]:
        patches.after_import(module, functools.partial(watch, owner, name, 1))
