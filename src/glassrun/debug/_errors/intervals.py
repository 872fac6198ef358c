"""Intervals that hold the true mean 95 times in 100."""

from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

Z = NormalDist().inv_cdf(0.975)


def are_hits(values: NDArray[Any]) -> bool:
    """Whether each is right or wrong, or the difference of two such."""
    return bool(np.isin(values, (-1, 0, 1)).all())


def of_share(hits: float, count: int) -> tuple[float, float]:
    """Wilson's."""
    middle = (hits + Z**2 / 2) / (count + Z**2)
    reach = Z * (hits * (count - hits) / count + Z**2 / 4) ** 0.5 / (count + Z**2)
    return max(0.0, middle - reach), min(1.0, middle + reach)


def of_mean(values: NDArray[Any]) -> tuple[float, float]:
    """Student's, with his quantile from its series in the degrees of freedom."""
    if (freedom := len(values) - 1) < 1:
        return -np.inf, np.inf
    t = Z + (Z**3 + Z) / (4 * freedom) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * freedom**2)
    reach = t * values.std(ddof=1) / len(values) ** 0.5
    return float(values.mean() - reach), float(values.mean() + reach)


def of_error(errors: NDArray[Any]) -> tuple[float, float]:
    if are_hits(errors):
        return of_share(float(errors.sum()), len(errors))
    low, high = of_mean(errors)
    return max(0.0, low), high


def of_difference(differences: NDArray[Any]) -> tuple[float, float]:
    """Of pairs. Rights and wrongs get one more pair of each kind, as Bonett and Price advise."""
    if not are_hits(differences):
        return of_mean(differences)
    padded = np.append(differences, [-1, 1])
    reach = Z * padded.std() / len(padded) ** 0.5
    return max(-1.0, float(padded.mean() - reach)), min(1.0, float(padded.mean() + reach))
