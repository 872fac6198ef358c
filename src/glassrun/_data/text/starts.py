"""How a model of several text-to-text problems is told which is meant: by its first token.

The decoder of the first problem starts from EOS, as that of a single problem does. The others
start from the ids that targets are least likely to hold: UNK, and then the vocabulary's last. So
neither the vocabulary nor the model grows when a run is given another problem.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from glassrun._data.text.vocabulary import Vocabulary
from glassrun._util.errors import which_problem
from glassrun._util.order import Indices

_ATTRIBUTE = "_glassrun_start"


def start_ids(vocabulary: Vocabulary) -> Indices:
    """By the problem's number."""
    first = [one for one in (vocabulary.eos_id, vocabulary.unk_id) if one is not None]
    return np.append(first, np.delete(np.arange(len(vocabulary), dtype=np.int64), first)[::-1])


def give_start(model: object, start: int | Sequence[str]) -> None:
    """`start` is the chosen problem's id, or else the names to choose from."""
    vars(model)[_ATTRIBUTE] = start


@contextmanager
def starting_from(model: object, start: int) -> Iterator[None]:
    before = vars(model).get(_ATTRIBUTE)
    give_start(model, start)
    try:
        yield
    finally:
        del vars(model)[_ATTRIBUTE]
        if before is not None:
            give_start(model, before)


def start_of(model: object, eos_id: int) -> int:
    start = getattr(model, _ATTRIBUTE, eos_id)
    if not isinstance(start, int):
        raise which_problem(start)
    return start
