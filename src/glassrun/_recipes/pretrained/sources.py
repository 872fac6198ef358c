"""Sources of batches for the model `pretrained`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun import Feature
from glassrun._recipes.tables.hashing import ngram_ids
from glassrun.records import Records


class Unread:
    """Batches without what only a frozen encoder would read: no tokens, and no pictures."""

    def __init__(self, records: Records, kind: Any) -> None:
        names = kind.feature_names() if kind.texts else [kind.label]
        self._records = Records(records.paths, {name: records.features[name] for name in names})
        self._kind, self.locate = kind, records.locate
        self.read_ahead = self._records.read_ahead

    def __len__(self) -> int:
        return len(self._records)

    def batch(self, indices: NDArray[np.int64]) -> dict[str, Any]:
        stored, kind = self._records.batch(indices), self._kind
        batch = {kind.label: kind.model_target(stored)}
        if kind.texts:
            batch |= {
                "inputs": kind.model_input(stored),
                "model:ngrams": ngram_ids(stored, kind.texts),
            }
        return stored | batch


class Measured:
    """A source with each example's number of tokens, by which a reader can batch it."""

    features: Mapping[str, Feature] = {"tokens": Feature("int64", (None,))}

    def __init__(self, source: Any, lengths: NDArray[np.int64]) -> None:
        self.batch, self.locate, self._lengths = source.batch, source.locate, lengths
        self.read_ahead = getattr(source, "read_ahead", None)

    def __len__(self) -> int:
        return len(self._lengths)

    def lengths(self, name: str) -> NDArray[np.int64]:
        return self._lengths
