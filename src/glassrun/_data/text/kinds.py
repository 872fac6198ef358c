"""The kinds of text problem.

Their features are variable-length int64 ids that end in EOS, named as tensor2tensor names them.
The problem saves its `Vocabulary` into its assets.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from glassrun._data.kinds import Batch, Kind
from glassrun._data.text.stream import TokenStream
from glassrun._data.text.vocabulary import FILE_NAME, Vocabulary
from glassrun._util.errors import GlassrunError, warn
from glassrun._util.order import Indices
from glassrun.records import Feature, Records

_CHUNK_TOKENS = 1 << 20


@dataclass(frozen=True)
class TextKind(Kind):
    def check(self, features: Mapping[str, Feature]) -> None:
        super().check(features)
        for name in self.feature_names():
            feature = features[name]
            if feature.dtype not in ("int64", "int32") or tuple(feature.shape) != (None,):
                raise GlassrunError(
                    f"The feature {name!r} is {feature.dtype} of shape {list(feature.shape)}, "
                    'and text needs token ids: Feature("int64", (None,)).'
                )

    def _check_records(self, split: str, records: Records, assets: Path) -> None:
        """Read a whole split, and refuse what its vocabulary cannot have written."""
        if not (assets / FILE_NAME).is_file():
            raise GlassrunError(
                "A text problem needs a vocabulary. In prepare(self, assets), call "
                "Vocabulary.build(lines).save(assets)."
            )
        vocabulary, odd = Vocabulary.load(assets), list[int]()
        for indices in self._chunks(records):
            batch = self._read(records, indices, len(vocabulary))
            odd += indices[_not_one_line(batch, vocabulary)].tolist()
        if odd:
            path, number = records.locate(odd[0])
            warn(
                f"{len(odd):,} of {len(records):,} records have targets that hold padding, or "
                "whose first EOS is not their last id. They are used as they are. "
                f"First: {path}, record {number}."
            )

    def _chunks(self, records: Records) -> list[Indices]:
        """All record numbers in order, in groups that are small even when padded."""
        longest = max(int(records.lengths(name).max(initial=1)) for name in self.feature_names())
        step = max(1, _CHUNK_TOKENS // longest)
        return np.split(np.arange(len(records)), range(step, len(records), step))

    def _read(self, records: Records, indices: Indices, vocabulary_size: int) -> Batch:
        """A padded batch of ids, each of them inside the vocabulary."""
        stored = records.batch(indices)
        batch: Batch = {}
        for name in self.feature_names():
            ids, lengths = stored[name].astype(np.int64, copy=False), stored[f"{name}_length"]
            outside = (ids < 0) | (ids >= vocabulary_size)
            for row in np.flatnonzero(outside.any(axis=1) | (lengths == 0))[:1]:
                path, number = records.locate(int(indices[row]))
                place = f"{path}, record {number}: the feature {name!r}"
                if lengths[row] == 0:
                    raise GlassrunError(f"{place} is empty. It needs at least the id of EOS.")
                raise GlassrunError(
                    f"{place} holds the id {ids[row][outside[row]][0]}, and the vocabulary's ids "
                    f"run from 0 to {vocabulary_size - 1}. Use the vocabulary that wrote the file."
                )
            batch |= {name: ids, f"{name}_length": lengths}
        return batch


def real_targets(batch: Batch) -> NDArray[np.bool_]:
    return np.asarray(np.arange(batch["targets"].shape[1]) < batch["targets_length"][:, None])


def _not_one_line(batch: Batch, vocabulary: Vocabulary) -> NDArray[np.bool_]:
    ids, last = batch["targets"], batch["targets_length"][:, None] - 1
    places = np.arange(ids.shape[1])
    wrong = ((ids == vocabulary.eos_id) != (places == last)) | (ids == vocabulary.pad_id)
    if vocabulary.unit == "pretrained":  # Its text may spell EOS out, as a chat's does.
        wrong &= places == last
    return np.asarray((wrong & (places <= last)).any(axis=1))


@dataclass(frozen=True)
class LanguageModelling(TextKind):
    """Predict each token of `targets` from those before it. Records join into one stream."""

    _is_one_stream = True

    def feature_names(self) -> tuple[str, ...]:
        return ("targets",)

    def _prepare_reading(self, records: Records, assets: Path) -> None:
        self._stream(records, Vocabulary.load(assets))

    def _stream(self, records: Records, vocabulary: Vocabulary) -> TokenStream:
        def pieces() -> Iterator[Indices]:
            for indices in self._chunks(records):
                batch = self._read(records, indices, len(vocabulary))
                yield batch["targets"][real_targets(batch)]

        return TokenStream(records.paths, vocabulary, pieces())


@dataclass(frozen=True)
class TextToText(TextKind):
    """Write `targets`, given `inputs`. The two share one vocabulary."""

    def feature_names(self) -> tuple[str, ...]:
        return ("inputs", "targets")
