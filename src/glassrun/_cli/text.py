"""What `decode` and `score` share: the model of a text run, and its input."""

import sys
from collections.abc import Iterator
from pathlib import Path

from torch import nn

from glassrun._data.lines import read_lines
from glassrun._data.text.vocabulary import Vocabulary
from glassrun._runs.run import Run
from glassrun._serving.sources import task_of
from glassrun._tasks.chats import ChatTask
from glassrun._tasks.text import TextTask
from glassrun._util.errors import GlassrunError


def vocabulary_of(run: Run, model: nn.Module) -> Vocabulary | None:
    """Readies the model for text. None if it answers lines in a way of its own."""
    task = task_of(run)
    if isinstance(task, ChatTask):
        return None
    if task.decoder(model) is None:
        raise GlassrunError(
            f"{run.path} was trained on {run.data.name!r}, which is not text. "
            "Use `glassrun predict` or `glassrun eval`."
        )
    return Vocabulary.load(run.data.assets) if isinstance(task, TextTask) else None


def input_lines(path: Path | None, encoding: str | None) -> Iterator[str]:
    source = sys.stdin.buffer if path is None or str(path) == "-" else path
    return read_lines(source, encoding=encoding)
