"""What `decode` and `score` share: the model of a text run, and its input."""

import sys
from collections.abc import Iterator
from pathlib import Path

from torch import nn

from glassrun._datasets.lines import read_lines
from glassrun._runs.run import Run
from glassrun._text.vocabulary import Vocabulary
from glassrun._torch.devices import pick_device
from glassrun._util.errors import GlassrunError


def text_model(
    run: Run, checkpoint: str | None, device: str | None
) -> tuple[nn.Module, Vocabulary]:
    model = run.load(step=checkpoint).to(pick_device(device))
    return model, vocabulary_of(run, model)


def vocabulary_of(run: Run, model: nn.Module) -> Vocabulary:
    """Also readies the model for decoding."""
    recipe = run.recipe()
    if recipe._task._decoder(model) is None:
        raise GlassrunError(
            f"{run.path} was trained on {run.data.name!r}, which is not text. "
            "Use `glassrun predict` or `glassrun eval`."
        )
    if recipe._task.responder(model):
        raise GlassrunError(f"{run.path} only answers questions. Use `glassrun decode`.")
    return Vocabulary.load(run.data.assets)


def input_lines(path: Path | None, encoding: str | None) -> Iterator[str]:
    source = sys.stdin.buffer if path is None or str(path) == "-" else path
    return read_lines(source, encoding=encoding)
