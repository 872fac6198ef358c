"""Which of a run's several problems new input belongs to."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from glassrun._data.kinds import Batch
from glassrun._data.split_records import problem_key
from glassrun._util.errors import which_problem
from glassrun.records import Feature


class ProblemChoice(NamedTuple):
    """The problems of a run that has several, and the one that it was opened for, if any."""

    names: Sequence[str] = ()
    chosen: str | None = None

    def added_to(self, stored: Batch, features: Mapping[str, Feature]) -> Batch:
        """New input, with the entry by which training batches tell each row's problem."""
        if not self.names:
            return stored
        key, rows = problem_key(features), len(next(iter(stored.values())))
        if self.chosen is None:
            return _Untold(stored, key, self.names)
        return stored | {key: np.full(rows, self.names.index(self.chosen), np.int64)}


class _Untold(dict[str, Any]):
    """Only a model that asks for the problem needs to be told it."""

    def __init__(self, stored: Batch, key: str, problems: Sequence[str]) -> None:
        super().__init__(stored)
        self._key, self._problems = key, problems

    def __missing__(self, name: str) -> Any:
        raise which_problem(self._problems) if name == self._key else KeyError(name)
