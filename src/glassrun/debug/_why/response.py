"""How a batch's loss responds when the weights move: row by row, and in its gradient.

The model is run twice, a little apart, and only the criterion is differentiated twice. That is
the Gauss-Newton part of the curvature. It foretells a retraining better than the whole does, and
it asks of the model no more than training did.
"""

from collections import defaultdict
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
    rows: int

    def detached(self) -> "_Pass":
        """Without the graph, which holds the activations."""
        return _Pass(
            [one.detach() for one in self.outputs], self.gradients, self.entries, [], self.rows
        )


class Responses:
    def __init__(self, program: Program) -> None:
        self._program, self._has_criterion = program, True
        self._distances = defaultdict[int, float](lambda: 1e-3)  # For each of the directions
        # The outputs must move well beyond their rounding. A GPU's convolutions round to 10 bits.
        is_rough = any(one.element_size() < 4 for one in program.model.parameters())
        self._change = 0.1 if is_rough else 1e-3 if program.device.type == "cpu" else 0.02

    def __call__(
        self,
        batch: Batch,
        groups: list[Group],
        weights: list[Tensor],
        directions: list[list[Tensor]],
        prepare: Callable[[], None],
    ) -> tuple[Tensor, list[Tensor]]:
        """`[directions, rows]`: the slope that each row adds. With a second direction, also the
        slope of the batch's gradient along that.

        `prepare` is called before each pass, so that all of them draw the same dropout.
        """
        lengths = [sum(float(one.dot(one)) for one in each) ** 0.5 for each in directions]
        bends = [torch.zeros_like(one) for one in weights] if directions[1:] else []
        slopes, shares, count = [], [], 0.0

        def at(part: Batch, direction: list[Tensor], size: float) -> _Pass:
            for group, start, move in zip(groups, weights, direction, strict=True):
                group.set(start.add(move, alpha=size) if size else start)
            return self._pass(part, prepare, keep=bool(bends) and not size)

        for part in batch.per_process or batch.split(self._program.setup.microbatches):
            if not part.rows:
                continue
            for _ in range(_TRIES):
                sizes = [self._distances[k] / (one or 1) for k, one in enumerate(lengths)]
                away = [at(part, *pair).detached() for pair in zip(directions, sizes, strict=True)]
                here = at(part, weights, 0)
                moves = [[a - b.detach() for a, b in zip(k[0], here[0], strict=True)] for k in away]
                if self._suit(moves, lengths, here.outputs[0]):
                    break
            slopes.append(torch.stack([_by_row(here, *k) for k in zip(moves, sizes, strict=True)]))
            shares.append(_entries_by_row(here, slopes[-1][0]))
            count += here.entries
            if bends:
                turns = [a - b for a, b in zip(away[1].gradients, here.gradients, strict=True)]
                every = [weight for group in groups for weight in group.weights]
                found = iter(torch.autograd.grad(here.outputs, every, turns, allow_unused=True))
                for group, bend in zip(groups, bends, strict=True):
                    bend.add_(group.flat(next(found) for _ in group.weights), alpha=1 / sizes[1])
        slope, share, count = torch.cat(slopes, 1), torch.cat(shares), count or 1.0
        # The rows that stay fill the place of one that is left out.
        slope = slope - slope.sum(1, keepdim=True) * share / share.sum().clamp_min(1)
        return slope / count, [bend.div_(count) for bend in bends]

    def _suit(self, moves: list[list[Tensor]], lengths: list[float], outputs: Tensor) -> bool:
        """Whether the outputs moved about as far as they should. In the next try they will."""
        usual, suit = max(_size(outputs.detach().clamp(-100, 100)), 0.1), True
        for place in (place for place, length in enumerate(lengths) if length):
            times = _size(moves[place][0]) / usual / self._change
            self._distances[place] = min(self._distances[place] / min(max(times, 1e-2), 1e2), 10)
            suit &= 1 / _TOLERATED < times < _TOLERATED
        return suit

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
        return _Pass(outputs, found, float(mean.count), calls, part.rows)


def _size(values: Tensor) -> float:
    return float(values.float().nan_to_num(0, 0, 0).norm() / values.numel() ** 0.5)


def _by_row(here: _Pass, moves: list[Tensor], size: float) -> Tensor:
    changes = moves[0].new_zeros(here.rows, dtype=torch.float32)
    for place, (gradient, move) in enumerate(zip(here.gradients, moves, strict=True)):
        products = (gradient.float() * move).nan_to_num_(0)  # A masked logit is infinite.
        if here.calls and (call := here.calls[place]).places:
            changes.index_add_(0, call.places[0], call.by_entry(products).sum(1))
        else:
            changes += products.reshape(here.rows, -1).sum(1)
    return changes / size


def _entries_by_row(here: _Pass, like: Tensor) -> Tensor:
    counts = torch.full_like(like, not here.calls)
    for call in here.calls:
        assert call.places
        counts.index_add_(0, call.places[0], call.counts.float())
    return counts
