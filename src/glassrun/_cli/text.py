"""What `decode` and `score` share: the model of a text run, and its input."""

import sys
from collections.abc import Iterator
from pathlib import Path

from torch import nn

from glassrun._datasets.lines import read_lines
from glassrun._runs.run import Run
from glassrun._text.kinds import TextKind
from glassrun._text.tasks import give_context
from glassrun._text.vocabulary import Vocabulary
from glassrun._torch.devices import pick_device
from glassrun._util.errors import GlassrunError


def text_model(
    run: Run, checkpoint: str | None, device: str | None
) -> tuple[nn.Module, Vocabulary]:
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
