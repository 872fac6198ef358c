"""TFRecord files as one dataset with a length and random access."""

import copy
import itertools
import operator
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from glassrun._util.errors import GlassrunError, unknown_name
from glassrun._util.order import ExampleOrder
from glassrun._util.redaction import redacted
from glassrun.records._ahead import announced
from glassrun.records._column import HEADER, Array, Ints, MalformedError, starts_of
from glassrun.records._decode import ABSENT, Decoded, MismatchError, decode
from glassrun.records._feature import Feature
from glassrun.records._files import Options, Source, find_files, is_url
from glassrun.records._index import open_index
from glassrun.records._kernel import kernel
from glassrun.records._sequential import NOT_AN_EXAMPLE
from glassrun.records._storage import Storage
from glassrun.records._stream import MAX_RECORD_BYTES, Fault
from glassrun.records._survey import Place, Survey

_SWEEP_BYTES = 1 << 20
_PROBES = 4


class Records:
    """The examples in a file, folder, glob, `name@N` pattern, URL, or list of those.

        records = Records("data/train-*")
        len(records), records[7], records.features
        for batch in records.batches(256, seed=0): ...

    Without `features`, they are inferred from every record. It is a map-style dataset for
    `torch.utils.data.DataLoader`, and may be pickled, forked and shared between threads.
    `skip_bad` leaves out damaged records, and `skipped` counts them. `checksum` changes when
    any record does.
    """

    def __init__(
        self,
        source: Source,
        features: Mapping[str, Feature] | None = None,
        *,
        skip_bad: bool = False,
        max_record_bytes: int = MAX_RECORD_BYTES,
        max_inflated_bytes: int | None = None,
        storage_options: Options = None,
    ) -> None:
        for name, feature in (features or {}).items():
            if not isinstance(feature, Feature):
                raise GlassrunError(
                    f'Describe {name!r} with a Feature, such as Feature("int64", (None,)). '
                    f"Found {feature!r}."
                )
        self._declared = None if features is None else dict(features)
        files = find_files(source, storage_options)
        record_limit = min(max_record_bytes, 2**31 - 2**16)  # protobuf's, and one read's
        indexes = [open_index(file, skip_bad, record_limit, max_inflated_bytes) for file in files]
        self.paths = [file.path for file in files]
        self.skipped = sum(index.skipped.count for index in indexes)
        self.checksum = zlib.crc32(np.array([index.checksum for index in indexes], "<u4").data)
        self._survey = Survey()
        for shard, index in enumerate(indexes):
            index.skipped.announce(self.paths[shard])
            self._survey.add(index.survey, shard)
        self._firsts = starts_of(np.array([len(index.sizes) for index in indexes], np.int64))
        self._offsets = np.concatenate([index.offsets for index in indexes])
        self._sizes = np.concatenate([index.sizes for index in indexes])
        self._storage = Storage([index.plain for index in indexes])

    def __len__(self) -> int:
        return len(self._offsets)

    def __repr__(self) -> str:
        more = f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else ""
        return f"<Records: {len(self):,} in {redacted(self.paths[0])}{more}>"

    @cached_property
    def features(self) -> dict[str, Feature]:
        if self._declared is not None:
            return self._declared
        if self._survey.obstacle:
            raise self._error_at(*self._survey.obstacle)
        usages = self._survey.usages()
        for name, usage in usages.items():
            if len(usage.kinds) > 1:
                first, second, *_ = sorted(usage.kinds, key=lambda kind: list(usage.kinds[kind]))
                raise self._error_at(
                    usage.kinds[second],
                    f"feature {name!r} is {second} here, and {first} before. Pass `features` "
                    "without it, or use read_examples, which gives each record as stored.",
                )
        return {name: usage.feature(len(self)) for name, usage in usages.items()}

    def __getitem__(self, index: int) -> dict[str, Any]:
        """One example, with no padding."""
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: ArrayLike) -> list[dict[str, Any]]:
        """Several examples from one read. DataLoader calls this."""
        numbers = self._numbers(indices)
        examples: list[dict[str, Any]] = [{} for _ in numbers]
        for name, decoded in self._decode(numbers, self.features).items():
            for example, value in zip(examples, decoded.rows(), strict=True):
                example[name] = value
        return examples

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for numbers in self._sweep(64):
            yield from self.__getitems__(numbers)

    def batch(self, indices: ArrayLike) -> dict[str, Array]:
        """{name: [len(indices), ...]}. A variable feature x comes padded, with x_length."""
        batch, features = {}, self.features
        for name, (values, *sizes) in self._decode(self._numbers(indices), features).items():
            batch[name] = values
            if sizes[0] is not None:
                for key, size in zip((f"{name}_length", f"{name}_width"), sizes, strict=True):
                    if size is not None:
                        batch[f"{key}_" if key in features else key] = size
        return batch

    def batches(
        self,
        batch_size: int,
        *,
        seed: int | None = 0,
        epochs: int | None = 1,
        shuffle_block: int | None = None,
        start: int = 0,
    ) -> Iterator[dict[str, Array]]:
        """Batches in a new order each epoch, from batch number `start` on.

        `seed=None` keeps the stored order, and `epochs=None` never ends. `shuffle_block` shuffles
        runs of that many neighbours, and within each run, for storage that is slow to seek.
        """
        if batch_size < 1 or start < 0 or (shuffle_block is not None and shuffle_block < 1):
            raise GlassrunError(
                "batch_size and shuffle_block must be positive, and start not negative. "
                f"Found {batch_size=}, {shuffle_block=}, {start=}."
            )
        order = ExampleOrder(len(self), seed or 0, shuffle=seed is not None, block=shuffle_block)
        end = np.iinfo(np.int64).max if epochs is None and len(self) else (epochs or 0) * len(self)
        stride = batch_size * max(1, 16384 // batch_size)  # The order is cheaper in bulk.

        def in_order() -> Iterator[Ints]:
            for first in range(start * batch_size, end, stride):
                numbers, _ = order.at(np.arange(first, min(first + stride, end)))
                for at in range(0, len(numbers), batch_size):
                    yield numbers[at : at + batch_size]

        batches = in_order()
        if seed is not None:  # In the stored order, the system reads ahead by itself.
            batches = announced(
                batches, batch_size, lambda some: self.read_ahead(np.concatenate(some))
            )
        yield from map(self.batch, batches)

    def read_ahead(self, indices: ArrayLike) -> None:
        """Start fetching these records from a local disk, unless they seem to be cached."""
        if self._storage.was_just_cached():
            return
        numbers = self._numbers(indices)
        sample = numbers[:: max(1, len(numbers) // _PROBES)]
        if len(sample) and self._storage.lacks(*self._pieces(sample)):
            self._storage.read_ahead(*self._pieces(numbers))

    def raw(self, index: int) -> bytes:
        """The bytes of a record of any kind."""
        data, _ = self._read(self._numbers([operator.index(index)]))
        return bytes(data[HEADER:-4])

    def lengths(self, name: str) -> Ints:
        """The length of a feature's first axis in every record."""
        if name not in self.features:
            raise unknown_name("feature", name, self.features)
        feature = self.features[name]
        lengths = np.full(len(self), (*feature.shape, 1)[0] or 0, np.int64)
        if feature.shape[:1] == (None,):
            for numbers in self._sweep(1024):
                found = self._decode(numbers, {name: feature})[name].lengths
                assert found is not None
                lengths[numbers] = found
        return lengths

    def locate(self, index: int) -> tuple[str, int]:
        """The file that holds a record, and its number there."""
        shard, record, _ = self._place(self._numbers([index])[0])
        return self.paths[shard], record

    def _numbers(self, indices: ArrayLike) -> Ints:
        numbers = np.asarray(indices)
        if numbers.ndim != 1 or (numbers.dtype.kind not in "iu" and len(numbers)):
            raise TypeError(f"Indices are a flat list of integers. Found {indices!r:.60}.")
        if not len(numbers):
            return numbers.astype(np.int64)
        least, greatest = int(numbers.min()), int(numbers.max())
        if least < -len(self) or greatest >= len(self):
            outside = greatest if greatest >= len(self) else least
            raise IndexError(f"There is no record {outside} in {self!r}.")
        numbers = numbers.astype(np.int64, copy=False)
        return numbers % len(self) if least < 0 else numbers

    def _sweep(self, most: int) -> Iterator[Ints]:
        """All record numbers, in runs that are small in memory."""
        step = int(np.clip(_SWEEP_BYTES // int(self._sizes.max(initial=1)), 1, most))
        return (np.arange(at, min(at + step, len(self))) for at in range(0, len(self), step))

    def _pieces(self, numbers: Ints) -> tuple[Ints, Ints, Ints]:
        shards = self._firsts[1:].searchsorted(numbers, "right")
        return shards, self._offsets[numbers], self._sizes[numbers].astype(np.int64)

    def _read(self, numbers: Ints) -> tuple[memoryview, Ints]:
        data, bounds = self._storage.read(*self._pieces(numbers))
        if (row := kernel.first_damaged(data, bounds)) >= 0:
            cause = "it fails its checksum: the file was cut or changed after it was opened."
            raise self._error_at(self._place(numbers[row]), cause)
        return data, bounds

    def _decode(self, numbers: Ints, features: dict[str, Feature]) -> dict[str, Decoded]:
        try:
            context, lists = kernel.parse(*self._read(numbers), self._stored_names)
        except MalformedError as error:
            raise self._error_at(self._place(numbers[error.args[0]]), NOT_AN_EXAMPLE) from None
        for name, column in lists.items():
            renamed = f"{name}_list"
            if name in self._survey.features and renamed not in self._survey.lists:
                name = renamed
            context.setdefault(name, column)
        decoded = {}
        for name, feature in features.items():
            try:
                decoded[name] = decode(context.get(name, ABSENT), feature, len(numbers))
            except MismatchError as error:
                row, cause = error.args
                if numbers.size and name not in self._survey.usages() and name not in context:
                    cause += f" {unknown_name('feature', name, self._survey.usages())}"
                place = self._place(numbers[row])
                raise self._error_at(place, f"feature {name!r} {cause}") from None
        return decoded

    @cached_property
    def _stored_names(self) -> tuple[bytes, ...]:
        names = itertools.chain(self.features, (n.removesuffix("_list") for n in self.features))
        return tuple(name.encode() for name in dict.fromkeys(names))

    def _place(self, number: Any) -> Place:
        shard = int(self._firsts[1:].searchsorted(number, "right"))
        return shard, int(number - self._firsts[shard]), int(self._offsets[number])

    def _error_at(self, place: Place, cause: str) -> GlassrunError:
        shard, record, offset = place
        return Fault(record, offset, cause).error(self.paths[shard])


def end_to_end(parts: Sequence[Records]) -> Records | None:
    """For reading batches only. None unless a record decodes the same among those of any part."""

    def form(part: Records) -> list[Any]:
        usages = [
            each.get(name.decode())
            for each in (part._survey.features, part._survey.lists)
            for name in part._stored_names
        ]
        kinds = [usage and set(usage.kinds) for usage in usages]
        return [*part.features.items(), *kinds, is_url(part.paths[0])]

    if any(part._survey.obstacle or form(part) != form(parts[0]) for part in parts):
        return None
    whole = copy.copy(parts[0])
    whole.paths = [path for part in parts for path in part.paths]
    whole._storage = Storage.of_all([part._storage for part in parts])
    whole._firsts = starts_of(np.concatenate([np.diff(part._firsts) for part in parts]))
    whole._offsets = np.concatenate([part._offsets for part in parts])
    whole._sizes = np.concatenate([part._sizes for part in parts])
    ends = itertools.accumulate(map(len, parts))
    for part, end in zip(parts, ends, strict=True):  # So that the index is not held twice
        own = slice(end - len(part), end)
        part._offsets, part._sizes = whole._offsets[own], whole._sizes[own]
    return whole
