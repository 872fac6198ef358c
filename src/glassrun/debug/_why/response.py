"""How a batch's loss responds when the weights move: row by row, and in its gradient.

The model is run twice, a little apart, and only the criterion is differentiated twice. That is
the Gauss-Newton part of the curvature. It foretells a retraining better than the whole does, and
it asks of the model no more than training did.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from glassrun._core.batch import Batch
from glassrun._core.losses import read_loss
from glassrun._core.metrics import Mean
from glassrun._core.program import Program
from glassrun._torch.nested import cloned, tensors_in
from glassrun._util.errors import GlassrunError
from glassrun.debug._criteria import Call, Criteria
from glassrun.debug._why.updates import Group

_TRIES, _TOLERATED = 4, 20


class _Pass(NamedTuple):
    outputs: list[Tensor]
    gradients: tuple[Tensor, ...]  # Of the summed loss, with respect to those
    entries: float
    calls: list[Call]  # Empty if the outputs are a module's, with a row for each example


class Responses:
    def __init__(self, program: Program) -> None:
        self._program, self._distance, self._has_criterion = program, 1e-3, True
        # The outputs must move well beyond their rounding. A GPU's convolutions round to 10 bits.
        is_rough = any(one.element_size() < 4 for one in program.model.parameters())
        self._change = 0.1 if is_rough else 1e-3 if program.device.type == "cpu" else 0.02

    def __call__(
        self,
        batch: Batch,
        groups: list[Group],
        weights: list[Tensor],
        direction: list[Tensor],
        prepare: Callable[[], None],
        curvature: bool,
    ) -> tuple[Tensor, list[Tensor]]:
        """The slope that each row adds along `direction`, and that of the batch's gradient.

        `prepare` is called before each pass, so that all of them draw the same dropout.
        """
        length = sum(float(one.dot(one)) for one in direction) ** 0.5
        slopes, shares, count = [], [], 0.0
        bends = [torch.zeros_like(one) for one in weights] if curvature else []
        for part in batch.per_process or batch.split(self._program.setup.microbatches):
            if not part.rows:
                continue
            for _ in range(_TRIES):
                size, passes = self._distance / (length or 1), []
                for own in (size, 0):
                    for group, start, move in zip(groups, weights, direction, strict=True):
                        group.set(start.add(move, alpha=own) if own else start)
                    passes.append(self._pass(part, prepare, keep=curvature and not own))
                there, here = passes
                moves = [a.detach() - b.detach() for a, b in zip(there[0], here[0], strict=True)]
                if not length or self._suits(moves[0], here.outputs[0]):
                    break
            own_slopes, own_shares = _by_row(here, moves, part.rows)
            slopes.append(own_slopes / size)
            shares.append(own_shares)
            count += here.entries
            if curvature:
                turns = [a - b for a, b in zip(there.gradients, here.gradients, strict=True)]
                every = [weight for group in groups for weight in group.weights]
                found = iter(torch.autograd.grad(here.outputs, every, turns, allow_unused=True))
                for group, bend in zip(groups, bends, strict=True):
                    bend.add_(group.flat(next(found) for _ in group.weights), alpha=1 / size)
        slope, share, count = torch.cat(slopes), torch.cat(shares), count or 1.0
        # The rows that stay fill the place of one that is left out.
        slope = slope - slope.sum() * share / share.sum().clamp_min(1)
        return slope / count, [bend.div_(count) for bend in bends]

    def _suits(self, move: Tensor, outputs: Tensor) -> bool:
        """Whether the outputs moved about as far as they should. The next try will."""
        finite = outputs.detach().float().nan_to_num(0, 0, 0).clamp(-100, 100)
        usual = max(float(finite.square().mean()) ** 0.5, 0.1)
        times = float(move.float().nan_to_num(0).square().mean()) ** 0.5 / usual / self._change
        self._distance = min(self._distance / min(max(times, 1e-2), 1e2), 10)
        return bool(1 / _TOLERATED < times < _TOLERATED)

    def _pass(self, part: Batch, prepare: Callable[[], None], keep: bool) -> _Pass:
        """A loss that is written out by hand is cut at the outputs of the last module."""
        copy, outputs = Batch(cloned(part.data), part.rows, part.rows), list[Tensor]()

        def note(module: nn.Module, inputs: Any, output: Any) -> None:
            own = [k for k in tensors_in(output) if k.shape[:1] == (part.rows,) and k.requires_grad]
            outputs[:] = own or outputs

        prepare()
        noting = nullcontext() if self._has_criterion else register_module_forward_hook(note)
        with noting, Criteria(copy) as criteria:
            result = self._program.loss(copy)
        calls = [one for one in criteria.calls if one.outputs.requires_grad]
        if self._has_criterion and not calls:
            self._has_criterion = False
            return self._pass(part, prepare, keep)
        if not (outputs := [one.outputs for one in calls] or outputs):
            raise GlassrunError(
                "The loss calls no criterion of torch.nn, and no module gives it a row for each "
                "example, so one example's part in it cannot be told."
            )
        loss: Any = read_loss(result, 1, only_means=True)[0]
        mean: Any = Mean(loss * part.rows, part.rows) if torch.is_tensor(loss) else loss
        found = torch.autograd.grad(mean.total, outputs, retain_graph=keep, materialize_grads=True)
        return _Pass(outputs, found, float(mean.count), calls)


def _by_row(here: _Pass, moves: list[Tensor], rows: int) -> tuple[Tensor, Tensor]:
    """Each row's change of the loss, and the number of its entries."""
    changes = moves[0].new_zeros(rows, dtype=torch.float32)
    shares = torch.full_like(changes, not here.calls)
    for place, (gradient, move) in enumerate(zip(here.gradients, moves, strict=True)):
        products = (gradient.float() * move).nan_to_num_(0)  # A masked logit is infinite.
        if here.calls and (call := here.calls[place]).places:
            changes.index_add_(0, call.places[0], call.by_entry(products).sum(1))
            shares.index_add_(0, call.places[0], call.counts.float())
        else:
            changes += products.reshape(rows, -1).sum(1)
    return changes, shares
