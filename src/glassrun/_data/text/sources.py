"""Text records as sources of batches.

A batch holds `tokens`, which the model reads, and `targets`, the token after each of them or
`IGNORED`. Both are `[batch, time]`. Pairs also bring `inputs` and `inputs_length`.
"""

import functools
from collections.abc import Iterator

import numpy as np

from glassrun._data.kinds import Batch
from glassrun._data.split_records import problem_column
from glassrun._data.text.kinds import LanguageModelling, TextToText, real_targets
from glassrun._data.text.starts import start_ids
from glassrun._data.text.vocabulary import Vocabulary
from glassrun._util.errors import GlassrunError
from glassrun._util.order import Indices
from glassrun.records import Records

IGNORED = -100


def stored_rows(records: Records, name: str) -> Iterator[list[int]]:
    return (records[index][name].tolist() for index in range(len(records)))


class Windows:
    """Pieces of the stream of one problem's records. Nothing here grows with the corpus.

    For training they start `context` apart and are twice that long, going on from the stream's
    start if it ends. For evaluation they overlap as `decoding.context.windows` has it.
    """

    def __init__(
        self, records: Records, vocabulary: Vocabulary, context: int, training: bool
    ) -> None:
        self.records, self.context, self.training = records, context, training
        self.stream = LanguageModelling()._stream(records, vocabulary)
        self.stride = context if training else (context + 1) // 2
        self._problem, self._prefix = problem_column(records, [0]), vocabulary.prefix_ids

    def __len__(self) -> int:
        return 1 + -(-max(0, len(self.stream) - 1 - self.context) // self.stride)

    def __getitem__(self, index: int) -> Batch:
        batch = self.batch(np.array([range(len(self))[index]]))
        return {name: values[0] for name, values in batch.items()}

    def batch(self, indices: Indices) -> Batch:
        starts = indices * self.stride
        if self.training:
            tokens, targets = self.stream.read(starts, 2 * self.context)
        else:
            widths = np.minimum(self.context, len(self.stream) - 1 - starts)[:, None]
            tokens, targets = self.stream.read(starts, int(widths.max()))
            scored_before = np.where(indices, self.context - self.stride, 0)[:, None]
            places = np.arange(tokens.shape[1])
            targets = np.where((scored_before <= places) & (places < widths), targets, IGNORED)
            tokens[:, :1] = self._prefix[:1] or tokens[:, :1]  # As `context.in_view` has it
        targets = np.where(np.isin(targets, self._prefix), IGNORED, targets)
        problem = {name: one.repeat(len(indices)) for name, one in self._problem.items()}
        return {"tokens": tokens, "targets": targets, **problem}

    def first_record(self, index: int) -> tuple[str, int]:
        """The file and the record in which a window starts."""
        return self.records.locate(int(self._ends.searchsorted(index * self.stride, "right")))

    @functools.cached_property
    def _ends(self) -> Indices:
        return np.cumsum(self.records.lengths("targets"))


class Pairs:
    """Sources and targets. The decoder reads its start, then each target but the last."""

    def __init__(self, records: Records, vocabulary: Vocabulary) -> None:
        self.records, self.size, self.starts = records, len(vocabulary), start_ids(vocabulary)
        self.features = {name: records.features[name] for name in TextToText().feature_names()}
        self.lengths, self.locate = records.lengths, records.locate
        self.read_ahead = records.read_ahead
        if any(last >= self.size for last in problem_column(records, [-1]).values()):
            raise GlassrunError(
                f"A vocabulary of {self.size} tokens can tell at most that many problems apart."
            )

    def __len__(self) -> int:
        return len(self.records)

    def batch(self, indices: Indices) -> Batch:
        batch = TextToText()._read(self.records, indices, self.size)
        problem = problem_column(self.records, indices)
        tokens = np.roll(batch["targets"], 1, axis=1)
        tokens[:, 0] = self.starts[next(iter(problem.values()), 0)]
        targets = np.where(real_targets(batch), batch["targets"], IGNORED)
        return batch | {"tokens": tokens, "targets": targets, **problem}
