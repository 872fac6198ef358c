"""A fine-tuned model as a folder in Hugging Face's own layout."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from glassrun._serving.export.interface import Served
from glassrun._util.errors import GlassrunError
from glassrun._util.files import TEMPORARY_SUFFIX, make_folder, sync_directory

NAME = "huggingface"


def write_folder(served: Served, path: Path, check: Callable[[Served], float]) -> float:
    """The folder appears only once what it holds has been loaded again, and has passed `check`."""
    model: Any = served.model
    if not hasattr(model, "save_pretrained"):
        raise GlassrunError(f"Only the model pretrained_lm can be exported as {NAME}.")
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise GlassrunError(f"{path} already holds something. Name a new folder.")
    make_folder(path.parent)
    staging = path.absolute().with_name(f".{path.absolute().name}{TEMPORARY_SUFFIX}")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        model.save_pretrained(staging)
        difference = check(Served(model.from_pretrained(staging).eval(), served.task, served.names))
        if path.exists():
            path.rmdir()
        staging.rename(path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    sync_directory(staging.parent)
    return difference
