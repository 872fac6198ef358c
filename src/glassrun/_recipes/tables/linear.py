"""Logistic or ridge regression, which few examples often suit better than a network does."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Terms(NamedTuple):
    dense: Tensor
    """`[batch, numbers]`, each of about unit size."""
    ids: Tensor
    """`[batch, any]`: the categories and the pieces of text that each row has."""
    weights: Tensor


class Linear(nn.Module):
    """It is solved and not trained, so it has only buffers. They hold its `share` as a factor."""

    dense: Tensor
    looked_up: Tensor
    bias: Tensor
    share: Tensor

    def __init__(self, dense: int, ids: int, outputs: int) -> None:
        super().__init__()
        for name, shape in (("dense", [dense]), ("looked_up", [ids]), ("bias", [])):
            self.register_buffer(name, torch.zeros(*shape, outputs))
        self.register_buffer("share", torch.zeros(()))

    def forward(self, terms: Terms) -> Tensor:
        looked_up = (self.looked_up[terms.ids] * terms.weights[..., None]).sum(1)
        return (terms.dense @ self.dense).float() + looked_up + self.bias

    def solve(
        self, terms: Terms, loss: Callable[[Tensor], Tensor], penalties: Iterable[float]
    ) -> Iterator[float]:
        """For each penalty in turn, become the best model under it. Each starts from the last."""
        design, used = _design(terms)
        weights = design.new_zeros(design.shape[1], len(self.bias), requires_grad=True)
        bias = torch.zeros_like(self.bias, requires_grad=True)

        def objective() -> Tensor:
            optimizer.zero_grad()
            total = loss(design @ weights + bias) + penalty / 2 * weights.square().sum()
            total.backward()
            return total

        for penalty in penalties:
            optimizer = torch.optim.LBFGS(
                [weights, bias],
                max_iter=100,
                history_size=10,
                tolerance_grad=1e-5,
                tolerance_change=1e-7,
                line_search_fn="strong_wolfe",
            )
            optimizer.step(objective)
            dense, looked_up = weights.detach().split([len(self.dense), len(used)])
            self.dense, self.bias = dense.clone(), bias.detach().clone()
            self.looked_up = torch.zeros_like(self.looked_up).index_copy(0, used, looked_up)
            self.share.fill_(1)
            yield penalty

    def slopes(
        self,
        terms: Terms,
        loss: Callable[[Tensor], Tensor],
        penalty: float,
        gradients: Sequence[Tensor],
    ) -> Tensor:
        """How far each example raises another loss, which has these gradients, to first order."""
        design, used = _design(terms)
        design = torch.cat([design, torch.ones_like(design[:, :1])], 1)
        outputs = (self(terms) / self.share).detach().requires_grad_()
        (errors,) = torch.autograd.grad(loss(outputs), outputs, create_graph=True)

        def curvature(move: Tensor) -> Tensor:
            (turn,) = torch.autograd.grad(errors, outputs, design @ move, retain_graph=True)
            return torch.addmm(
                torch.cat([move[:-1], 1e-3 * move[-1:]]), design.T, turn, beta=penalty
            )

        dense, looked_up, bias = gradients
        move = _solved(curvature, self.share * torch.cat([dense, looked_up[used], bias[None]]))
        slopes: Tensor = -(errors.detach() * (design @ move)).sum(1)
        return slopes - slopes.mean()

    def take_share(self, share: float) -> None:
        for one in (self.dense, self.looked_up, self.bias, self.share):
            one *= share


def _design(terms: Terms) -> tuple[Tensor, Tensor]:
    """A column for each dense term and for each id that is used, and those ids."""
    rows, places = terms.weights.nonzero(as_tuple=True)
    used, columns = terms.ids[rows, places].unique(return_inverse=True)
    design = torch.cat([terms.dense, terms.dense.new_zeros(len(terms.dense), len(used))], 1)
    design[rows, terms.dense.size(1) + columns] = terms.weights[rows, places]
    return design, used


def _solved(times: Callable[[Tensor], Tensor], wanted: Tensor) -> Tensor:
    """The x with `times(x) == wanted`, by conjugate gradients."""
    found, left, direction = torch.zeros_like(wanted), wanted, wanted
    for _ in range(200):
        if (size := left.square().sum()) <= 1e-8 * wanted.square().sum():
            break
        image = times(direction)
        step = size / (direction * image).sum()
        found, left = found + step * direction, left - step * image
        direction = left + left.square().sum() / size * direction
    return found
