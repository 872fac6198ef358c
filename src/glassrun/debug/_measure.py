"""What a model makes of a batch, and of each example in it. Measuring changes no state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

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
def looking(program: Program, trains: Callable[[nn.Module], bool]) -> Iterator[None]:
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
    with looking(program, lambda module: True):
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
            with looking(program, trains):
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
