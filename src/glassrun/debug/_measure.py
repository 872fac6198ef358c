"""What a model makes of a batch, and of each example in it. Measuring changes no state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from glassrun._core.batch import Batch
from glassrun._core.losses import read_loss
from glassrun._core.metrics import Mean
from glassrun._core.program import Program
from glassrun._core.snapshot import Snapshot
from glassrun._torch.devices import autocast
from glassrun._torch.modules import GradientsOnDemand
from glassrun._torch.nested import cloned
from glassrun._torch.seeding import seed_globals
from glassrun._util.errors import GlassrunError

Figures = NDArray[np.float64]


@contextmanager
def _looking(program: Program, trains: Callable[[nn.Module], bool]) -> Iterator[None]:
    with Snapshot.of_forward_pass(program.model, program.objects().get("loss")):
        for module in program.model.modules():
            module.training = module.training and trains(module)
        seed_globals(0, program.device)
        with autocast(program.setup.precision, program.device):
            yield


def _loss_and_norm(program: Program, batch: Batch, gradients: bool) -> tuple[float, float]:
    def run() -> Any:
        copy = batch._replace(data=cloned(batch.data))
        return read_loss(program.loss(copy), 1, only_means=True)[0]

    value = run() if gradients else GradientsOnDemand()(run)
    if isinstance(value, Mean):
        value = value.total / (value.count or 1)
    weights = [weight for weight in program.model.parameters() if weight.requires_grad]
    if not (gradients and value.requires_grad):
        return value.item(), 0.0
    found = torch.autograd.grad(value, weights, allow_unused=True)
    norms = [torch.linalg.vector_norm(one.to_dense()).float() for one in found if one is not None]
    return value.item(), torch.linalg.vector_norm(torch.stack(norms)).item() if norms else 0.0


def batch_figures(program: Program, batch: Batch) -> tuple[float, float]:
    """The loss and the gradient's norm, as training would find them."""
    with _looking(program, lambda module: True):
        return _loss_and_norm(program, batch, gradients=True)


def row_figures(program: Program, batch: Batch, gradients: bool = True) -> Figures:
    """`[rows, 2]`: each row's own loss and gradient norm. What is not finite is infinite."""

    # Batch norm cannot train on one row. A loss asks the whole model whether this is training,
    # and cuDNN takes a recurrent layer's gradients only in that mode.
    def trains(module: nn.Module) -> bool:
        return module is program.model or (gradients and isinstance(module, nn.RNNBase))

    # A loss with a bare squeeze() fails on one row, and works on two copies of it.
    for copies in (1, 2):
        rows = (batch.picked([row] * copies) for row in range(batch.rows))
        try:
            with _looking(program, trains):
                figures = np.array([_loss_and_norm(program, row, gradients) for row in rows])
        except Exception as error:
            failure = error
        else:
            return np.where(np.isfinite(figures), figures, np.inf)
    raise GlassrunError(
        f"Examples are judged one at a time, and on a batch so small the loss fails with "
        f"{failure!r}. The loss must take any number of rows, and the batch's tensors must have "
        "a row for each example. `rewind` and `fork` need neither."
    ) from failure


class _Classifications(TorchFunctionMode):
    """Any loss may be a classifier's. One that is shows it by the criterion that it calls."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.cross_entropy, functional.nll_loss):
            self.seen.append((args[0], args[1]))
        elif func in (functional.binary_cross_entropy_with_logits, functional.binary_cross_entropy):
            margins = args[0].flatten()
            margins = margins.logit(1e-7) if func is functional.binary_cross_entropy else margins
            self.seen.append((torch.stack([0 * margins, margins], 1), args[1].flatten() > 0.5))
        return func(*args, **(kwargs or {}))


def class_probabilities(program: Program, batch: Batch) -> tuple[Tensor, Tensor] | None:
    """`[rows, classes]` and the `[rows]` labels, if the loss gives each row one class."""
    with _looking(program, lambda module: False), _Classifications() as calls:
        _loss_and_norm(program, batch, gradients=False)
    for scores, labels in calls.seen[:1]:
        if scores.ndim == 2 and len(scores) == batch.rows and scores.size(1) > 1:
            labels = labels.argmax(1) if labels.ndim == 2 else labels.long()
            return scores.detach().float().softmax(1).cpu(), labels.cpu()
    return None
