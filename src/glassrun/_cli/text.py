"""What `decode` and `score` share: the model of a text run, and lines in and out."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from torch import nn

from glassrun._base.errors import GlassrunError
from glassrun._base.files import atomic_file
from glassrun._data.text.kinds import TextKind
from glassrun._data.text.lines import read_lines
from glassrun._data.text.vocabulary import Vocabulary
from glassrun._parts.devices import pick_device
from glassrun._pipeline.registered.text_tasks import give_context
from glassrun._pipeline.run import Run


def text_model(run: Run, checkpoint: str, device: str | None) -> tuple[nn.Module, Vocabulary]:
    if not isinstance(run.data.kind, TextKind):
        raise GlassrunError(
            f"{run.path} was trained on {run.data.name!r}, which is not text. "
            "Use `glassrun predict` or `glassrun eval`."
        )
    model = run.load(step=checkpoint).to(pick_device(device))
    give_context(model, run.recipe().hparams)
    return model, Vocabulary.load(run.data.assets)


def input_lines(path: Path | None) -> Iterator[str]:
    return read_lines(sys.stdin.buffer if path is None or str(path) == "-" else path)


def write_lines(lines: Iterable[str], path: Path | None) -> None:
    """Write UTF-8. A file is replaced only once all is written; a stream gets each line at once."""
    with ExitStack() as stack:
        if path is None or str(path) == "-":
            file = sys.stdout.buffer
        elif path.is_symlink() or (path.exists() and not path.is_file()):
            file = stack.enter_context(path.open("wb"))  # Such as /dev/stdout, or a named pipe.
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(atomic_file(path))
        for line in lines:
            file.write(line.encode() + b"\n")
            file.flush()
