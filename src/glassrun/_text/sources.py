"""Text records as sources of batches.

A batch holds `tokens`, which the model reads, and `targets`, the token after each of them or
`IGNORED`. Both are `[batch, time]`. Pairs also bring `inputs` and `inputs_length`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from glassrun._datasets.kinds import Batch
from glassrun._text.kinds import LanguageModelling, TextToText
from glassrun._text.vocabulary import Vocabulary
from glassrun._util.order import Indices
from glassrun.records import Records

IGNORED = -100


def token_stream(records: Records, vocabulary: Vocabulary) -> Indices:
    """Every record's `targets` end to end, after one EOS, in the narrowest type that fits."""
    kind, dtype = LanguageModelling(), np.min_scalar_type(len(vocabulary))
    pieces = [np.array([vocabulary.eos_id], dtype)]
    for indices in kind._chunks(records):
        batch = kind._read(records, indices, len(vocabulary))
        pieces.append(batch["targets"][_real(batch)].astype(dtype))
    return np.concatenate(pieces)


def stored_rows(records: Records, name: str) -> Iterator[list[int]]:
    return (records[index][name].tolist() for index in range(len(records)))


@dataclass(frozen=True)
class Windows:
    """Pieces of a stream. Row `i` of `bounds` reads `start:end` and is scored on `scored:end`.

    A window that runs past the stream's end goes on from its start.
    """

    stream: Indices
    bounds: Indices

    def __len__(self) -> int:
        return len(self.bounds)

    def batch(self, indices: Indices) -> Batch:
        start, scored, end = self.bounds[indices].T[..., None]
        positions = start + np.arange((end - start).max())
        wrapped = positions % (len(self.stream) - 1)
        tokens, targets = (self.stream[wrapped + ahead].astype(np.int64) for ahead in (0, 1))
        counted = (scored <= positions) & (positions < end)
        return {"tokens": tokens, "targets": np.where(counted, targets, IGNORED)}


class Pairs:
    """Sources and targets. The decoder reads EOS, then each target but the last."""

    def __init__(self, records: Records, vocabulary: Vocabulary) -> None:
        self.records, self.size, self.eos_id = records, len(vocabulary), vocabulary.eos_id
        self.features = {name: records.features[name] for name in TextToText().feature_names()}
        self.lengths, self.locate = records.lengths, records.locate

    def __len__(self) -> int:
        return len(self.records)

    def batch(self, indices: Indices) -> Batch:
        batch = TextToText()._read(self.records, indices, self.size)
        tokens = np.roll(batch["targets"], 1, axis=1)
        tokens[:, 0] = self.eos_id
        return batch | {
            "tokens": tokens,
            "targets": np.where(_real(batch), batch["targets"], IGNORED),
        }


def _real(batch: Batch) -> NDArray[np.bool_]:
    real: NDArray[np.bool_] = (
        np.arange(batch["targets"].shape[1]) < batch["targets_length"][:, None]
    )
    return real
