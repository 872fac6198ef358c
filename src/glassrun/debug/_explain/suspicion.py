"""Picks the examples that are out of the ordinary even for the weights from before a spike."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from glassrun._core.batch import Batch
from glassrun._core.program import Program
from glassrun.debug._measure import Figures, batch_figures, row_figures

_MOST_ORDINARY_ROWS = 256
_ODD_GRADIENT = 4.0
# Something this much less extreme than the worst is a hard example, not a part of the cause.
_SHARE_OF_WORST = 0.2


class OddBatch(NamedTuple):
    batch: Batch
    loss: float
    usual_loss: float
    rows: list[int]  # The worst first
    figures: Figures
    usual_figures: Figures


def odd_batches(
    calm: Program, ordinary: list[Batch], doubtful: Mapping[int, Batch], margin: float
) -> dict[int, OddBatch]:
    """By step. `margin` is how far above its level a loss must be, to count as a spike."""
    usual_loss, usual_norm = np.median([batch_figures(calm, s) for s in ordinary] or [(0, 0)], 0)
    found = {step: batch_figures(calm, batch) for step, batch in doubtful.items()}

    def oddness(loss: float, norm: float) -> float:
        if not np.isfinite(loss + norm):
            return np.inf
        by_gradient = norm / (_ODD_GRADIENT * usual_norm) if usual_norm else 0
        return float(max(2 * (loss - usual_loss) / margin, by_gradient)) if ordinary else 0

    odd = {step: oddness(*figures) for step, figures in found.items()}
    least = max(1, _SHARE_OF_WORST * max(odd.values(), default=0))
    if not (steps := [step for step in odd if odd[step] >= least]):
        return {}
    usual = np.zeros((0, 2))
    for batch in ordinary:
        if len(usual) < _MOST_ORDINARY_ROWS:
            usual = np.concatenate([usual, row_figures(calm, batch)])
    batches = {}
    for step in steps:
        figures = row_figures(calm, doubtful[step])
        rows = _odd_rows(figures, usual)
        middle = np.median(usual, 0) if len(usual) else np.full(2, np.nan)
        batches[step] = OddBatch(doubtful[step], found[step][0], usual_loss, rows, figures, middle)
    return batches


def _odd_rows(figures: Figures, usual: Figures) -> list[int]:
    losses, norms = figures.T
    odd = np.isinf(figures).any(1)
    if len(usual) and odd.any():  # Those rows hold all the excess, so the others have no scale.
        odd |= norms > _ODD_GRADIENT * usual[:, 1].max()
    elif len(usual):
        middle, high, most = np.quantile(usual[:, 0], [0.5, 0.9, 1])
        excess = np.sort(np.maximum(losses - middle, 0))
        # Half of the batch's excess comes from rows that have at least this much of it.
        typical = excess[np.searchsorted(np.cumsum(excess), excess.sum() / 2)]
        unheard_of = max(most + (most - middle) / 2, middle + 0.02 * typical)
        odd |= losses > min(unheard_of, max(high, middle + 0.45 * typical))
        odd |= norms > _ODD_GRADIENT * usual[:, 1].max()
    return sorted(np.flatnonzero(odd).tolist(), key=lambda row: -losses[row])
