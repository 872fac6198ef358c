"""Logistic or ridge regression, which few examples often suit better than a network does."""

from collections.abc import Callable, Iterable, Iterator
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
        rows, places = terms.weights.nonzero(as_tuple=True)
        used, columns = terms.ids[rows, places].unique(return_inverse=True)
        design = torch.cat([terms.dense, terms.dense.new_zeros(len(terms.dense), len(used))], 1)
        design[rows, len(self.dense) + columns] = terms.weights[rows, places]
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

    def take_share(self, share: float) -> None:
        for one in (self.dense, self.looked_up, self.bias, self.share):
            one *= share
