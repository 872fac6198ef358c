"""Evaluates each of a run's problems by itself."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import nn

from glassrun._core.metrics import Mean, Metric, computed
from glassrun._torch.distributed.processes import Processes
from glassrun._training.evaluation.evaluator import Evaluator, Results


@dataclass(eq=False, kw_only=True)
class ProblemsEvaluator(Evaluator):
    """Gives `PROBLEM/METRIC` for `each`, and under the plain name their mean, or a count's sum.

    `data` holds them all, for the tools that look at held-out examples.
    """

    each: Mapping[str, Iterable[Any]]

    def _score(
        self, model: nn.Module, processes: Processes, is_interrupted: Callable[[], bool] = bool
    ) -> tuple[Results, dict[str, Metric]]:
        found: list[Results] = []
        named: Results = {}
        metrics: dict[str, Metric] = {}
        for name, data in self.each.items():
            one = Evaluator(self.loss, data, max_batches=self.max_batches, precision=self.precision)
            results, own = one._score(model, processes, is_interrupted)
            found.append(results)
            named |= {f"{name}/{key}": value for key, value in results.items()}
            metrics |= {
                f"{name}/{tag}": _OfProblem(name, tag, metric) for tag, metric in own.items()
            }
        overall: Results = {}
        for key in (key for key in found[0] if all(key in results for results in found)):
            overall[key] = sum(results[key] for results in found)
            if isinstance(overall[key], float):
                metrics[key] = Mean(overall[key], len(found))
                overall[key] /= len(found)
        marks = {"partial": True} if any("partial" in results for results in found) else {}
        return overall | named | marks, metrics


@dataclass(frozen=True)
class _OfProblem(Metric):
    problem: str
    tag: str
    metric: Metric

    def merge(self, other: Self) -> Self:
        return type(self)(self.problem, self.tag, self.metric.merge(other.metric))

    def compute(self) -> Mapping[str, float]:
        return {f"{self.problem}/{k}": v for k, v in computed({self.tag: self.metric}).items()}

    def picture(self) -> NDArray[np.uint8] | None:
        return self.metric.picture()
