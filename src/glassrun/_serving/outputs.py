"""A trained model as `predict` and `export` present it: stored inputs in, named outputs out."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from glassrun._datasets.kinds import Classification, Kind, Regression
from glassrun._runs.run import Run, Which
from glassrun._text.kinds import TextKind
from glassrun._torch.nested import tensors_in
from glassrun._util.errors import GlassrunError


def model_of(source: Run | nn.Module, step: Which) -> nn.Module:
    if isinstance(source, Run):
        return source.load(step=step)
    if not isinstance(source, nn.Module):
        raise GlassrunError(f"Give a glassrun.Run(run_dir) or an nn.Module. Found {source!r:.60}.")
    if step is not None:
        raise GlassrunError("`step` needs a Run. For a module, use run.load(model, step=...).")
    return source


def named_outputs(model: Any, kind: Kind | None, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    """An autoencoder has a method `encode`, and gives back its input's shape, whatever the kind."""
    outputs = tensors_in(model(*inputs))
    if not outputs:
        raise GlassrunError(f"The model, a {type(model).__name__}, returns no tensor.")
    first, *others = outputs
    name, more = "output", {f"output_{n}": other for n, other in enumerate(others, 2)}
    if hasattr(model, "encode") and first.shape[1:] == inputs[0].shape[1:]:
        name, more = "reconstruction", {"code": tensors_in(model.encode(*inputs))[0], **more}
    elif isinstance(kind, Regression):
        name = "value"
    elif isinstance(kind, TextKind) or (
        isinstance(kind, Classification) and first.shape[1:] == (len(kind.class_names),)
    ):
        name = "logits"
    return {name: first, **more}
