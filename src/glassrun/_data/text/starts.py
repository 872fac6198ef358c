"""How a model of several text-to-text problems is told which is meant: by its first token.

The decoder of the first problem starts from EOS, as that of a single problem does. The others
start from the ids that targets are least likely to hold: UNK, and then the vocabulary's last. So
neither the vocabulary nor the model grows when a run is given another problem.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from glassrun._data.info import DataInfo
from glassrun._data.text.kinds import TextToText
from glassrun._data.text.vocabulary import Vocabulary
from glassrun._util.errors import which_problem
from glassrun._util.order import Indices

_ATTRIBUTE = "_glassrun_start"


def start_ids(vocabulary: Vocabulary) -> Indices:
    """By the problem's number."""
    first = [one for one in (vocabulary.eos_id, vocabulary.unk_id) if one is not None]
    return np.append(first, np.delete(np.arange(len(vocabulary), dtype=np.int64), first)[::-1])


def tell_problem(model: object, data: DataInfo) -> None:
    """Give a run's model the start of the chosen problem, or else the names to choose from."""
    if isinstance(data.kind, TextToText) and len(data.problems) > 1:
        starts, chosen = start_ids(Vocabulary.load(data.assets)), data.chosen_problem
        vars(model)[_ATTRIBUTE] = (
            int(starts[data.problems.index(chosen)]) if chosen else data.problems
        )


@contextmanager
def starting_from(model: object, start: int) -> Iterator[None]:
    before = vars(model).get(_ATTRIBUTE)
    vars(model)[_ATTRIBUTE] = start
    try:
        yield
    finally:
        del vars(model)[_ATTRIBUTE]
        if before is not None:
            vars(model)[_ATTRIBUTE] = before


def start_of(model: object, eos_id: int) -> int:
    start = getattr(model, _ATTRIBUTE, eos_id)
    if not isinstance(start, int):
        raise which_problem(start)
    return start
